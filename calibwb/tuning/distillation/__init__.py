"""Train the quantized model to reproduce the FP32 model's outputs."""
