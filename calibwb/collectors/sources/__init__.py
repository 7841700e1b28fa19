"""One reader for each kind of data source, chosen in registry.py."""
