"""Layer 3: fitting, evaluating, monitoring and deciding, as functions of rows and settings."""
