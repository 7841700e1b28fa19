"""The search for a model and recipe with less quantization error."""
