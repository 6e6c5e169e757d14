"""Log the run to MLflow, register the bundle, and apply the promotion gate."""

from pathlib import Path

from calibrant.config import Params
from calibrant.pipeline import describe_status, read_json, run_stage, say, write_json
from calibrant.pipeline.registering import register


def main(
    params: Params, bundle: Path, parts: Path, evaluation: Path, figures: Path, status: Path
) -> None:
    """Write the version's status. A bundle that is registered already gains no version."""
    outcome = register(bundle, parts, read_json(evaluation), figures, params)
    write_json(status, outcome)
    say(describe_status(outcome))


if __name__ == "__main__":
    run_stage(main)
