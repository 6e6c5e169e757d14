"""A comparison's runs, as means and standard deviations over their seeds."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from statistics import fmean, stdev
from typing import TypedDict

import numpy as np

from ...core.errors import counted, listed
from .plan import Plan
from .runs import Measured, Run
from .splits import Dataset


class Spread(TypedDict):
    """A figure in each seed, with its mean and sample standard deviation. One seed has none."""

    mean: float
    std: float | None
    values: list[float]


class Entry(TypedDict):
    """One row of a table. It has no figures if it was `skipped` in any seed."""

    method: str
    alpha: float | None
    figures: dict[str, Spread]
    worst_class: str | None
    """The class that was the least covered in the most seeds."""
    skipped: str | None
    notes: list[str]


class Result(TypedDict):
    """The tables of one dataset, or of the mean over all of them, which lists no rows."""

    name: str
    fit_rows: list[int]
    test_rows: list[int]
    calibrators: list[Entry]
    sets: list[Entry]
    notes: list[str]


class ComparisonRecord(TypedDict):
    """What `calibrant compare --json` prints."""

    seeds: int
    bins: int
    results: list[Result]
    overall: Result | None


def summarise(datasets: Sequence[Dataset], plan: Plan, runs: Iterable[Run]) -> ComparisonRecord:
    """Gather what `run_all` yields."""
    runs = list(runs)
    results = [_result(one, plan, [r for r in runs if r.dataset == one.name]) for one in datasets]
    overall = _overall(results) if len(results) > 1 else None
    return {"seeds": plan.seeds, "bins": plan.bins, "results": results, "overall": overall}


def _result(dataset: Dataset, plan: Plan, runs: list[Run]) -> Result:
    by_entry = defaultdict[tuple[float | None, str], list[Measured]](list)
    for run in runs:
        for alpha, measured in run.measured.items():
            by_entry[alpha, run.title].append(measured)
    per_seed = runs[:: len(runs) // plan.seeds]
    test_rows, notes = [run.test_rows for run in per_seed], list(dataset.notes)
    if dataset.test is not None and (shared := len(dataset.test) - min(test_rows)):
        notes.append(
            f"A seed leaves out up to {counted(shared, 'test row')} with the id, the "
            "group or the scores of a fit row."
        )
    if dataset.test is not None and plan.seeds > 1 and plan.fit_rows in (None, len(dataset.rows)):
        notes.append(
            "Every seed has the same fit and test rows, so the deviations show only a method's "
            "own randomness."
        )
    return Result(
        name=dataset.name,
        fit_rows=[run.fit_rows for run in per_seed],
        test_rows=test_rows,
        calibrators=[_entry(m.title, None, by_entry[None, m.title]) for m in plan.methods],
        sets=[_entry(s.title, a, by_entry[a, s.title]) for a in plan.alphas for s in plan.scores],
        notes=notes,
    )


def _entry(method: str, alpha: float | None, seeds: list[Measured]) -> Entry:
    """A mean over only the seeds that suited a method could not be compared with the others."""
    if skipped := _counted([[one.skipped] if one.skipped else [] for one in seeds]):
        return _skipped(method, alpha, skipped[0])
    return Entry(
        method=method,
        alpha=alpha,
        figures={name: _spread([one.figures[name] for one in seeds]) for name in seeds[0].figures},
        worst_class=Counter(one.worst_class for one in seeds).most_common(1)[0][0],
        skipped=None,
        notes=_counted([one.notes for one in seeds]),
    )


def _skipped(method: str, alpha: float | None, why: str) -> Entry:
    return Entry(method=method, alpha=alpha, figures={}, worst_class=None, skipped=why, notes=[])


def _counted(texts_by_seed: Sequence[Sequence[str]]) -> list[str]:
    """Each text once, with its number of seeds unless it is in all.

    Of texts that differ only in their numbers, the first stands for the rest.

    >>> _counted([["2 rows are odd."], [], ["13 rows are odd."]])
    ['2 rows are odd. (This or the like in 2 of 3 seeds.)']
    """
    alike = defaultdict[str, list[tuple[int, str]]](list)
    for seed, texts in enumerate(texts_by_seed):
        for text in texts:
            alike["".join(c for c in text if not c.isdigit())].append((seed, text))
    notes, total = [], len(texts_by_seed)
    for found in alike.values():
        count, differ = len({seed for seed, _ in found}), len({text for _, text in found}) > 1
        remark = f" ({'This or the like in' if differ else 'In'} {count} of {total} seeds.)"
        notes.append(found[0][1] + remark * (differ or count < total))
    return notes


def _spread(values: list[float]) -> Spread:
    return {"mean": fmean(values), "std": stdev(values) if values[1:] else None, "values": values}


def _overall(results: list[Result]) -> Result:
    """The geometric mean, so that a ratio of two methods is the mean of their ratios."""
    names = [result["name"] for result in results]
    calibrators = zip(*(result["calibrators"] for result in results), strict=True)
    sets = zip(*(result["sets"] for result in results), strict=True)
    return Result(
        name=f"Geometric mean of the {len(results)} results",
        fit_rows=[],
        test_rows=[],
        calibrators=[_mean_entry(entries, names) for entries in calibrators],
        sets=[_mean_entry(entries, names) for entries in sets],
        notes=[],
    )


def _mean_entry(entries: Sequence[Entry], names: list[str]) -> Entry:
    method, alpha = entries[0]["method"], entries[0]["alpha"]
    if lacking := [name for name, one in zip(names, entries, strict=True) if one["skipped"]]:
        return _skipped(method, alpha, f"It has no figures for {listed(lacking, 3)}.")
    figures = {}
    for name in entries[0]["figures"]:
        if all(name in one["figures"] for one in entries):
            with np.errstate(divide="ignore"):
                logs = np.log([one["figures"][name]["values"] for one in entries])
            figures[name] = _spread(np.exp(logs.mean(axis=0)).tolist())
    noted = [name for name, one in zip(names, entries, strict=True) if one["notes"]]
    notes = [f"See the notes on {listed(noted, 3)}."] if noted else []
    return Entry(
        method=method, alpha=alpha, figures=figures, worst_class=None, skipped=None, notes=notes
    )
