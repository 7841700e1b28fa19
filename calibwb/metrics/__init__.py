"""Mergeable accumulators, output errors, task metrics and confidence intervals."""
