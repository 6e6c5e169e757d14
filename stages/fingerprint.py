"""Check the settings, and hash the library by layer so that an edit reruns what it affects."""

from pathlib import Path

from calibrant.config import Params
from calibrant.pipeline import fingerprints, run_stage, write_text


def main(params: Params, folder: Path) -> None:
    """Write one hash for each layer."""
    for layer, fingerprint in fingerprints(params).items():
        write_text(folder / layer, f"{fingerprint}\n")


if __name__ == "__main__":
    run_stage(main)
