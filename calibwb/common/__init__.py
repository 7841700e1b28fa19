"""Errors, findings, records, file writes and progress, which every other package uses."""
