"""One file for each group of gates, evaluated in evaluation.py."""
