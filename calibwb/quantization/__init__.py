"""Number formats, range estimators, the quantization plan, the simulator and the Q/DQ export."""
