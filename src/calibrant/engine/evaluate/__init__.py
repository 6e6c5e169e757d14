"""What happened on each row, and the figures that sum that up."""
