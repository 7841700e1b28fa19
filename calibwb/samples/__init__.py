"""The on-disk sample store, and the comparison of calibration with held-out samples."""
