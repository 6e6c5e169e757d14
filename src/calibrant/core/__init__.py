"""What every layer builds on: checked arrays, arithmetic, errors, hashes, names and files."""
