"""Read time series from tables, and cut them into windows."""
