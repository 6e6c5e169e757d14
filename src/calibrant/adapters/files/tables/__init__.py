"""Reading CSV, JSON, Parquet and NumPy files as one kind of table, in batches of Arrow columns."""
