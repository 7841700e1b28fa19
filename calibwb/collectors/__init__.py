"""Convert data to model inputs: sources, preprocessing, labels, sampling and validation."""
