"""Write the report, which says among other things whether the bundle was promoted."""

from pathlib import Path

from calibrant.config import Params
from calibrant.pipeline import read_json, render_report, run_stage, say, write_text


def main(params: Params, evaluation: Path, figures: Path, status: Path, report: Path) -> None:
    """Write one HTML file."""
    write_text(report, render_report(read_json(evaluation), figures, params, read_json(status)))
    say(f"Report: {report}")


if __name__ == "__main__":
    run_stage(main)
