"""Score the model and the bundle on the test rows."""

from pathlib import Path

import calibrant
from calibrant import pipeline
from calibrant.config import Params


def main(params: Params, bundle: Path, test_rows: Path, reports: Path) -> None:
    """Write the metrics, the points for `dvc plots`, and all the detail for the report."""
    evaluation = pipeline.evaluate(
        calibrant.load(bundle),
        pipeline.stream_rows(test_rows),
        params.evaluate.bins,
        pipeline.out_of_distribution(params),
    )
    pipeline.write_json(reports / "metrics.json", pipeline.headline(evaluation))
    pipeline.write_json(reports / "evaluation.json", evaluation)
    pipeline.write_plot_data(evaluation, reports / "plots")
    pipeline.say(*pipeline.describe_figures(evaluation))


if __name__ == "__main__":
    pipeline.run_stage(main)
