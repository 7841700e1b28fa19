"""Vendors' public toolchains, each in an isolated environment in the user's cache."""
