"""A project's folder: its scaffold, fingerprints, intake, registration and status."""
