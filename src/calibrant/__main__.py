"""`python -m calibrant` is the `calibrant` command."""

from .cli import main

main()
