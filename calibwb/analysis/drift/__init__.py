"""Compare new samples with those that a study was calibrated and scored on."""
