"""One file for each tuning pass, listed in tuning/pipeline.py."""
