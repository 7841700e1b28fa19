"""Rewrites that make a model compile without changing its FP32 outputs.

A pass returns the graph object that it was given if nothing matches.
"""
