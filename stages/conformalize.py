"""Tune the score on the fit rows, set thresholds on the conformal rows, and write the bundle."""

from pathlib import Path

import calibrant
from calibrant.config import Params
from calibrant.pipeline import conformalize, load_clusters, read_sample, run_stage, say


def main(params: Params, parts: Path, calibrator: Path, clusters: Path, bundle: Path) -> None:
    """Save the bundle."""
    fit, held = (read_sample(parts / f"{part}.parquet", params) for part in ("fit", "conformal"))
    made = conformalize(calibrant.load(calibrator), load_clusters(clusters), fit, held, params)
    calibrant.save(made, bundle)
    say(f"Prediction sets use the score {made.sets.recipe()}.", *made.sets.notes_)


if __name__ == "__main__":
    run_stage(main)
