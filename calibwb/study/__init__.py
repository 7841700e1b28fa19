"""A study on disk: its paths, records, format migrations and cache."""
