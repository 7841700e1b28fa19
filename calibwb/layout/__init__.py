"""Derive the shape and element order in which a compiler expects its samples."""
