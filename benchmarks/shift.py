"""The loop on real streams, and the correction for label shift."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from calibrant import adapt_to_prior, make_calibrator, metrics
from calibrant.adapters.files.predictions.reader import read_predictions
from calibrant.config import Params
from calibrant.core.rows import Rows
from calibrant.engine.loop.replay import Backtest, labelling, replay

from .common import data_folder, is_standard, logit_sets, print_table

INITIAL, WINDOW, MEMORY = 3000, 250, 2000


def always_refitting(rows: Rows) -> float:
    """The NLL of Platt, refitted before every window on the rows just before it."""
    predicted = []
    for start in range(INITIAL, len(rows), WINDOW):
        past = rows[start - MEMORY : start]
        fitted = make_calibrator("platt").fit(past.logits, past.labels)
        predicted.append(fitted.predict_proba(rows.logits[start : start + WINDOW]))
    return metrics.nll(np.concatenate(predicted), rows.labels[INITIAL:])


def backtest(
    rows: Rows, steer: bool = True, max_error: float = 0.1, late: int = 0, guard: bool = False
) -> dict[str, Any]:
    """What `calibrant replay` gives, with the lowest coverage of any 1,000 consecutive rows."""
    decisions = {"max_error": max_error, "guard": guard}
    params = Params(decisions=decisions, recalibrate={"steer": steer})  # type: ignore[arg-type]
    steps = list(replay(rows, INITIAL, WINDOW, params, labelling(late)))
    covered = np.concatenate([step.policy.outcomes.covered for step in steps])
    worst = np.convolve(covered, np.ones(1000) / 1000, "valid").min()
    return Backtest.of(steps, INITIAL).as_data() | {"worst": worst}


def streams(folder: Path) -> Iterator[list[Any]]:
    """Each stream in its own order, and shuffled so that nothing shifts."""
    keys = "frozen_nll policy_nll coverage worst accepted accepted_error refits".split()
    for path in sorted(folder.glob("streams/*.parquet")):
        rows = read_predictions(path)
        shuffled = rows[np.random.default_rng(0).permutation(len(rows))]
        runs = {
            "online": partial(backtest, rows),
            "refits only": partial(backtest, rows, steer=False),
            "labels 1,000 rows late": partial(backtest, rows, late=1000 // WINDOW),
            "a limit of 5%": partial(backtest, rows, max_error=0.05),
            "shuffled": partial(backtest, shuffled),
        }
        for name, run in runs.items():
            result = run()
            yield [path.stem, name, *("-" if result[key] is None else result[key] for key in keys)]
        yield [path.stem, "always refit", "", always_refitting(rows), *[""] * 5]


def label_shift(folder: Path) -> Iterator[list[Any]]:
    """`vector`, before and after `adapt_to_prior`, where the test rows have other priors."""
    for name, data in logit_sets(folder).items():
        if not is_standard(data) and (counts := np.bincount(data.fit_labels)).all():
            fitted = make_calibrator("vector").fit(data.fit_logits, data.fit_labels)
            before = fitted.predict_proba(data.test_logits)
            old, new = (
                metrics.nll(p, data.test_labels) for p in (before, adapt_to_prior(before, counts))
            )
            yield [name, old, new, f"{new / old - 1:+.1%}"]


if __name__ == "__main__":
    data = data_folder(__doc__)
    header = "Stream, Run, Frozen NLL, NLL, Coverage, Worst, Accepted, Wrong, Refits"
    print_table("Streams", header.split(", "), streams(data))
    print_table("Label shift", ["Set", "NLL", "Adapted", "Change"], label_shift(data))
