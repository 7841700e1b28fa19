"""Stream CSV, Parquet, JSON and xlsx files, and infer the roles of their columns."""
