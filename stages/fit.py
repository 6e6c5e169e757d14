"""Fit one calibrator, and keep its cross-validated predictions."""

from pathlib import Path

from calibrant.config import Params
from calibrant.pipeline import read_sample, run_stage, run_trial, say


def main(params: Params, method: str, fit_rows: Path, trials: Path) -> None:
    """Save the method's trial under its name."""
    trial = run_trial(method, read_sample(fit_rows, params), params)
    trial.save(trials / method)
    if trial.skipped:
        say(f"Skipped: {trial.skipped}")


if __name__ == "__main__":
    run_stage(main)
