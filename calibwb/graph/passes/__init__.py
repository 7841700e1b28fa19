"""Graph transformations that keep the FP32 outputs."""
