"""Cluster the fit rows' features."""

from pathlib import Path

import calibrant
from calibrant.config import Params
from calibrant.pipeline import fit_clusters, read_sample, run_stage, say, write_text


def main(params: Params, fit_rows: Path, clusters: Path) -> None:
    """Save the centres, or a note that there are none."""
    if clustering := fit_clusters(read_sample(fit_rows, params), params):
        calibrant.save(clustering, clusters)
        say(f"Found {len(clustering.centres_)} clusters.")
    else:
        note = "The rows have no features, so clustering is skipped."
        write_text(clusters / "skipped.txt", f"{note}\n")
        say(note)


if __name__ == "__main__":
    run_stage(main)
