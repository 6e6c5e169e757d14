"""Log the run to MLflow, register the bundle, and apply the promotion gate."""

from pathlib import Path

from calibrant.config import Params
from calibrant.pipeline import describe_standing, read_json, run_stage, say, write_json
from calibrant.pipeline.registering import register


def main(
    params: Params, bundle: Path, parts: Path, evaluation: Path, figures: Path, standing: Path
) -> None:
    """Write where the bundle then stands. One that is registered already gains no version."""
    outcome = register(bundle, parts, read_json(evaluation), figures, params)
    write_json(standing, outcome)
    say(describe_standing(outcome))


if __name__ == "__main__":
    run_stage(main)
