"""Each calibrator against the baselines, and quality against the number of fit rows."""

import time
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np

from calibrant import UnsuitableError, make_calibrator, metrics
from calibrant.model.calibrators import CALIBRATORS

from .common import (
    LogitSet,
    baselines,
    data_folder,
    geometric_mean,
    is_standard,
    logit_sets,
    print_table,
)

DRAWS = {50: 20, 200: 6, 1000: 2, 5000: 1}
CURVES: dict[str, tuple[str, dict[str, Any]]] = {
    **{name: (name, {}) for name in ("temperature", "classwise", "pts", "spline", "smart", "auto")},
    "smart, plain": ("smart", {"plain": True}),
}
SCORES = (metrics.brier, metrics.nll, metrics.ece)

Sets = dict[str, LogitSet]


def scores_on_test(data: LogitSet, name: str, rows: Any = slice(None), **options: Any) -> Any:
    """Brier, NLL and ECE on the test rows, after a fit on some of the fit rows."""
    fitted = make_calibrator(name, **options).fit(data.fit_logits[rows], data.fit_labels[rows])
    probabilities = fitted.predict_proba(data.test_logits)
    return np.array([score(probabilities, data.test_labels) for score in SCORES])


def auto_by_set(sets: Sets, known: dict[str, dict[str, float]]) -> Iterator[list[Any]]:
    """`auto` against probmetrics, where its figures are known, and against temperature scaling."""
    ratios = []
    for name, data in sets.items():
        ours, temperature = scores_on_test(data, "auto"), scores_on_test(data, "temperature")
        theirs = [known.get(name, {}).get(f"probmetrics_{key}", np.nan) for key in ("brier", "nll")]
        row = [*(ours[:2] / theirs), *(ours / temperature)]
        ratios += [row] * bool(is_standard(data))
        yield [name + " *" * (not is_standard(data)), *row]
    yield ["geometric mean, without *", *geometric_mean(ratios)]


def each_method(sets: Sets) -> Iterator[list[Any]]:
    """Each method against temperature scaling, on the sets that it suits."""
    temperature = {name: scores_on_test(data, "temperature") for name, data in sets.items()}
    for method in [*(name for name in CALIBRATORS if name != "auto"), "dirichlet+margin"]:
        ratios, start = [], time.perf_counter()
        for name, data in sets.items():
            with suppress(UnsuitableError):
                ratios.append(scores_on_test(data, method) / temperature[name])
        if len(ratios) == len(sets):
            seconds = f"{(time.perf_counter() - start) / len(sets):.2f}"
            yield [method, *geometric_mean(ratios), np.max(ratios, axis=0)[1], seconds]


def by_size(sets: Sets) -> Iterator[list[Any]]:
    """NLL and ECE, averaged over draws, against a temperature fitted on all rows."""
    full = [scores_on_test(data, "temperature") for data in sets.values()]
    for title, (method, options) in CURVES.items():
        cells = []
        for size, draws in DRAWS.items():
            if options and size > 200:  # the paper's claim is about few rows, and this is slow
                cells.append("")
                continue
            means = [
                np.mean(
                    [
                        scores_on_test(data, method, rows, **options)
                        for rows in _draws(data, size, draws)
                    ],
                    0,
                )
                for data in sets.values()
            ]
            _, nll, ece = geometric_mean(np.divide(means, full))
            cells.append(f"{nll:.3f} / {ece:.2f}")
        yield [title, *cells]


def _draws(data: LogitSet, size: int, draws: int) -> list[Any]:
    return [np.random.default_rng(n).permutation(len(data.fit_labels))[:size] for n in range(draws)]


def main() -> None:
    """Print the three tables."""
    folder = data_folder(__doc__)
    sets = logit_sets(folder)
    standard = {name: data for name, data in sets.items() if is_standard(data)}
    against = ["Brier / probmetrics", "NLL / probmetrics", "Brier / T", "NLL / T", "ECE / T"]
    print_table("auto", ["Set", *against], auto_by_set(sets, baselines(folder)))
    header = ["Method", "Brier", "NLL", "ECE", "Worst NLL", "Seconds"]
    print_table("Against a temperature", header, each_method(standard))
    print_table("NLL / ECE by fit rows", ["Method", *DRAWS], by_size(standard))


if __name__ == "__main__":
    main()
