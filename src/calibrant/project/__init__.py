"""A project's folder: its scaffold, fingerprints, ledger, registration and watch."""
