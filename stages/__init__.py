"""One module per stage of `dvc.yaml`: read, call the library, write."""

import atexit
import gc
import importlib.util
import sys

if importlib.util.find_spec("calibrant") is None:
    sys.exit(f"Calibrant is not installed for {sys.executable}. Activate the environment it is in.")

# A stage is mostly imports, whose objects the collector would scan again and again, and at exit.
gc.set_threshold(20_000)
atexit.register(gc.freeze)
