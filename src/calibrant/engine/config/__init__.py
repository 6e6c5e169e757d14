"""The settings of `params.yaml`, and their validation."""
