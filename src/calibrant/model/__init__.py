"""Layer 2: what a bundle is made of. Loading one and predicting need NumPy alone."""
