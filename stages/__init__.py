"""One module per stage of `dvc.yaml`: read, call the library, write."""

import importlib.util
import sys

if importlib.util.find_spec("calibrant") is None:
    sys.exit(f"Calibrant is not installed for {sys.executable}. Activate the environment it is in.")
