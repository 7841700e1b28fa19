"""One backend for each compiler, registered in backends/registry.py."""
