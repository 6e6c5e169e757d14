"""The process's environment: the terminal, secrets, installed packages and Dask."""
