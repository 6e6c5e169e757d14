"""Assign each labelled row to fit, conformal or test."""

from pathlib import Path

from calibrant.config import Params
from calibrant.pipeline import run_stage, say, split_rows, stream_rows, write_parts


def main(params: Params, rows: Path, parts: Path) -> None:
    """Write one file for each part."""
    counts = write_parts(split_rows(lambda: stream_rows(rows), params, params.data.path), parts)
    say("Split into " + ", ".join(f"{count:,} {part}" for part, count in counts.items()) + " rows.")


if __name__ == "__main__":
    run_stage(main)
