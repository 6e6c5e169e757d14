"""What happened on each row, and the figures and audits that sum that up."""
