"""Read ground truth, and number its classes."""
