"""A simulated year of the loop, for each problem, kind of shift and way of labelling.

Every figure is on all of the year's rows, whichever labels the loop was shown.
"""

import argparse
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from calibrant import Bundle
from calibrant.config import Params
from calibrant.core.hashing import hash_text, uniform
from calibrant.core.numerics import Array
from calibrant.core.rows import Rows, Schema, concatenate
from calibrant.engine.evaluate.outcomes import Outcomes
from calibrant.engine.loop.replay import Backtest, Labelling, labelling, replay

from .common import print_table

WEEK, FIRST_DAY = 7 * 86_400, 1.7e9
LATE_WEEKS = 4


class Problem(NamedTuple):
    """Each class raises its own Gaussian signal by `separation`. The model is overconfident."""

    priors: Array
    later_priors: Array
    separation: float
    max_error: float
    rows: int
    """In a week."""


PROBLEMS = {
    "balanced": Problem(np.array([0.5, 0.5]), np.array([0.75, 0.25]), 1.6, 0.05, 1500),
    "rare": Problem(np.array([0.98, 0.02]), np.array([0.95, 0.05]), 1.3, 0.01, 4000),
    "ten classes": Problem(np.full(10, 0.1), 1 / np.arange(1, 11) ** 1.2, 2.6, 0.05, 1500),
}
SHIFTS = ("none", "gradual", "abrupt", "label shift", "one segment")


def _at_random(rows: Rows, outcomes: Outcomes, bundle: Bundle) -> Array:
    return np.where(uniform(hash_text(rows.ids), 99) < 0.25, 0, np.inf)


def _positives_first(rows: Rows, outcomes: Outcomes, bundle: Bundle) -> Array:
    is_early = (rows.labels == 1) | (uniform(hash_text(rows.ids), 99) < 0.3)
    return np.where(is_early, 0, LATE_WEEKS)


def _positives_last(rows: Rows, outcomes: Outcomes, bundle: Bundle) -> Array:
    return np.where(rows.labels == 1, LATE_WEEKS, 0)


def _by_score(rows: Rows, outcomes: Outcomes, bundle: Bundle) -> Array:
    return np.where(outcomes.accept, _at_random(rows, outcomes, bundle), 0)


class Way(NamedTuple):
    """A labelling process, and the settings by which the user declares it."""

    delays: Labelling
    are_usable: bool
    monitor: dict[str, Any] | None = None
    audit_rate: float | None = None


WAYS = {
    "all": Way(labelling(), True),
    "random": Way(_at_random, True),
    "escalated": Way(labelling(only_escalated=True), False),
    "audit": Way(labelling(only_escalated=True), True, {"labels": "audit"}, 0.1),
    "by score": Way(_by_score, True, {"labels": "by_score"}),
    "positives last": Way(_positives_last, False),
    "positives first": Way(_positives_first, False),
    "matured": Way(_positives_first, True, {"mature_after": f"{LATE_WEEKS}w"}),
}


@dataclass(frozen=True)
class Cell:
    """One year. Any sudden shift comes a quarter of the way through it."""

    problem: str
    shift: str
    way: str
    weeks: int = 52
    seed: int = 0

    def run(self, **settings: Any) -> Backtest:
        """Fit on four weeks' rows, and then let the loop run."""
        problem, way, random = (
            PROBLEMS[self.problem],
            WAYS[self.way],
            np.random.default_rng(self.seed),
        )
        rows = concatenate(self.week(week, random) for week in range(-4, self.weeks))
        params = Params(
            decisions={"max_error": problem.max_error, "audit_rate": way.audit_rate},  # type: ignore[arg-type]
            monitor=way.monitor or {},  # type: ignore[arg-type]
            recalibrate={"steer": True},  # type: ignore[arg-type]
            **settings,
        )
        initial = 4 * problem.rows
        return Backtest.of(list(replay(rows, initial, problem.rows, params, way.delays)), initial)

    def faults(self, result: Backtest) -> list[str]:
        """The ways in which the loop is clearly worse than the frozen bundle, or fails to help."""
        frozen, policy, limit = result.frozen, result.policy, PROBLEMS[self.problem].max_error
        before, after = (side.observed["accepted_error"] or 0 for side in (frozen, policy))
        covered, covers = (side.observed["coverage"] or 0 for side in (frozen, policy))
        should_help = self.shift != "none" and WAYS[self.way].are_usable
        accepts_less = policy.prices["accepted"] < 0.8 * frozen.prices["accepted"]
        found = {
            "NLL": policy.nll > 1.005 * frozen.nll,
            "coverage": covers < min(covered, 0.9) - 0.005,
            "accepted error": after > 1.05 * max(before, limit),
            "accepted": accepts_less and before <= limit,
            "set size": policy.prices["mean_size"] > 1.05 * frozen.prices["mean_size"]
            and covered >= 0.9,
            "no gain": should_help and policy.nll >= frozen.nll,
        }
        return [name for name, is_found in found.items() if is_found]

    def week(self, week: int, random: np.random.Generator) -> Rows:
        """One week's rows. Those before week 0 have not shifted."""
        problem, has_shifted = PROBLEMS[self.problem], week >= self.weeks // 4
        count, classes = problem.rows, len(problem.priors)
        priors = (
            problem.later_priors if has_shifted and self.shift == "label shift" else problem.priors
        )
        labels, site = (
            random.choice(classes, count, p=priors / priors.sum()),
            random.integers(4, size=count),
        )
        kept = {
            "gradual": 1 - 0.4 * max(week, 0) / self.weeks,
            "abrupt": 1 - 0.35 * has_shifted,
            "one segment": 1 - 0.8 * has_shifted * (site == 0),
        }.get(self.shift, 1.0)
        signal = random.normal(size=(count, classes))
        signal[np.arange(count), labels] += kept * problem.separation
        logits = 1.6 * (problem.separation * signal + np.log(problem.priors))
        return Rows(
            Schema(tuple(map(str, range(classes)))),
            np.strings.add(f"{week}:", np.arange(count).astype("U5")),
            logits.astype(np.float32),
            labels,
            times=np.full(count, FIRST_DAY + week * WEEK),
            segments={"site": site.astype("U1")},
        )


def _line(cell: Cell) -> list[Any]:
    result = cell.run()
    sides = [{**one.observed, **one.prices} for one in (result.frozen, result.policy)]
    pairs = (
        " → ".join(f"{100 * (side[name] or 0):.1f}" for side in sides)
        for name in ("coverage", "accepted", "accepted_error")
    )
    change = f"{result.policy.nll / result.frozen.nll - 1:+.1%}"
    counts = f"{result.steps} / {result.refits} / {result.promotions}"
    return [
        cell.problem,
        cell.shift,
        cell.way,
        change,
        *pairs,
        counts,
        ", ".join(cell.faults(result)),
    ]


def lines(problems: list[str], seed: int) -> Iterator[list[Any]]:
    """Every cell's figures, frozen and then with the loop."""
    with ProcessPoolExecutor(2) as pool:
        yield from pool.map(
            _line, [Cell(*key, seed=seed) for key in product(problems, SHIFTS, WAYS)]
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--problem", action="append", choices=PROBLEMS)
    parser.add_argument("--seed", type=int, default=0)
    given = parser.parse_args()
    header = "Problem, Shift, Labels, NLL, Coverage, Accepted, Wrong, Steps / refits / won, Faults"
    print_table("A year", header.split(", "), lines(given.problem or list(PROBLEMS), given.seed))
