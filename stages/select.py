"""Choose among the calibrators on their cross-validated losses."""

from pathlib import Path

import calibrant
from calibrant.config import Params
from calibrant.pipeline import Trial, choose, run_stage, say


def main(params: Params, trials: Path, calibrator: Path) -> None:
    """Save the choice. Trials are read by name, since a dropped method leaves its folder."""
    chosen = choose((Trial.load(trials / method) for method in params.fit.methods), params)
    calibrant.save(chosen, calibrator)
    say(f"Chose {chosen.chosen}.", *chosen.selection_["reasons"])


if __name__ == "__main__":
    run_stage(main)
