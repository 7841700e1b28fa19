"""Calibrate and simulate a model, attribute its error to layers, and diagnose the causes."""
