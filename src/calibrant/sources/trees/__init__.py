"""Boosted trees from XGBoost and LightGBM."""
