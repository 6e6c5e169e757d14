"""Calibrators and conformal scores side by side, over several seeded splits."""
