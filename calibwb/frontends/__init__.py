"""PyTorch import and capture."""
