"""The bundle: its input contract, its forward pass, its predictions and its files."""
