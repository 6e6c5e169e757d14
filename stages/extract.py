"""Run the model, or read a predictions file, into Parquet."""

from pathlib import Path

from calibrant.config import Params
from calibrant.pipeline import current_window, extract, run_stage, say, stream_rows, write_rows


def main(params: Params, rows: Path, scratch: Path) -> None:
    """Write each example's id, label, logits and features."""
    if window := current_window(params):
        count = write_rows(rows, stream_rows(window))
        say(f"Took {count:,} production rows from {window}, in place of {params.data.path}.")
        return
    done = extract(params.data, params.model, params.compute, rows, scratch)
    say(f"Extracted {done.rows:,} rows" + (f" on {done.device}." if done.device else "."))
    if done.unlabelled:
        say(f"{done.unlabelled:,} of them have no label, and are left out.")


if __name__ == "__main__":
    run_stage(main)
