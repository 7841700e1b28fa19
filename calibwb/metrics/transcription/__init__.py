"""Decode the outputs of speech recognition models to text, and count its errors."""
