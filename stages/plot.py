"""Draw the plots that both MLflow and the report show."""

from pathlib import Path

from calibrant.config import Params
from calibrant.pipeline import draw_figures, read_json, run_stage


def main(params: Params, evaluation: Path, figures: Path) -> None:
    """Write a PNG for each plot."""
    draw_figures(read_json(evaluation), figures)


if __name__ == "__main__":
    run_stage(main)
