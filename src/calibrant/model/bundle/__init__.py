"""The bundle: its input contract, its answers, and its files."""
