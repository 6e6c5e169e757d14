"""The settings in `params.yaml`, and their validation."""
