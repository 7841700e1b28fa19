"""Load and normalize ONNX models, fuse their nodes into layers, and partition them between host and device."""
