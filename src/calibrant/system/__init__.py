"""The process and its surroundings: the terminal, optional packages, telemetry and Dask."""
