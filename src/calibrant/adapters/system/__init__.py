"""The process and its surroundings: the terminal, secrets, optional packages and Dask."""
