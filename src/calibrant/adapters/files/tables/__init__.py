"""A user's table in any format, as batches of cells that know where they came from."""
