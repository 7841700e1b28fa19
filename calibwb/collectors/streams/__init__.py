"""Collect the frames and recurrent states of a streaming model."""
