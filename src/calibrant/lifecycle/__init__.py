"""Keeping a bundle true: the monitor, the policy, the gate, and the loop that joins them."""
