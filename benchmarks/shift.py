"""The recalibration policy on real streams, and the correction for a new class mix."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from calibrant import adapt_to_prior, make_calibrator, metrics
from calibrant.config import Params
from calibrant.core.rows import Rows
from calibrant.io.predictions.reader import read_predictions
from calibrant.lifecycle.backtest import replay
from calibrant.lifecycle.backtest_results import Backtest

from .common import data_folder, is_standard, logit_sets, print_table

INITIAL, WINDOW, MEMORY = 3000, 1000, 2000


def always_refitting(rows: Rows) -> float:
    """The NLL of Platt, refitted before every window on the rows just before it."""
    predicted = []
    for start in range(INITIAL, len(rows), WINDOW):
        past = rows[start - MEMORY : start]
        fitted = make_calibrator("platt").fit(past.logits, past.labels)
        predicted.append(fitted.predict_proba(rows.logits[start : start + WINDOW]))
    return metrics.nll(np.concatenate(predicted), rows.labels[INITIAL:])


def streams(folder: Path) -> Iterator[list[Any]]:
    """Each stream in its own order, and shuffled so that nothing shifts."""
    for path in sorted(folder.glob("streams/*.parquet")):
        rows = read_predictions(path)
        ordered, shuffled = (
            Backtest.of(list(replay(stream, INITIAL, WINDOW, Params())), INITIAL).as_data()
            for stream in (rows, rows[np.random.default_rng(0).permutation(len(rows))])
        )
        frozen, policy, always = (
            ordered["frozen_nll"],
            ordered["policy_nll"],
            always_refitting(rows),
        )
        recovered = f"{(frozen - policy) / (frozen - always):.0%}"
        refits = f"{ordered['refits']} of {len(ordered['windows'])}"
        yield [
            path.stem,
            frozen,
            always,
            policy,
            recovered,
            ordered["coverage"],
            refits,
            shuffled["refits"],
        ]


def class_mixes(folder: Path) -> Iterator[list[Any]]:
    """`vector`, before and after `adapt_to_prior`, where the test rows have another mix."""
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
    header = "Stream, Frozen NLL, Always refit, Policy, Gain recovered, Coverage, Refits, Shuffled"
    print_table("Streams", header.split(", "), streams(data))
    print_table("A new class mix", ["Set", "NLL", "Adapted", "Change"], class_mixes(data))
