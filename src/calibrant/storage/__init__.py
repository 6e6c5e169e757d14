"""Reading the files that users have, and keeping rows in Parquet."""
