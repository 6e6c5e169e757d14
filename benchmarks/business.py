"""Costs from amounts, a review capacity, a cascade, and a biased model with few labels."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import expit
from scipy.stats import binom
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.linear_model import LogisticRegression

import calibrant
from calibrant.adapters.files.predictions.reader import read_predictions
from calibrant.core.numerics import Array
from calibrant.engine.config.params import Params
from calibrant.engine.loop.replay import Backtest, replay

from .common import data_folder, logit_sets, print_table

CAPACITY, TOTAL_ERROR = 0.05, 0.21
COSTS: dict[str, Any] = {"miss": "0.3*amount", "false_alarm": 20, "review": 5}
CREDIT: dict[str, Any] = {"miss": "0.3*amount", "false_alarm": 3000, "review": 1500}
Row = list[object]


def costs_of(chance: Array, amount: Array, costs: dict[str, Any]) -> Array:
    """The cost of passing, flagging and reviewing each row, given its chance of being positive."""
    review = np.full(len(chance), costs["review"])
    return np.column_stack([0.3 * amount * chance, costs["false_alarm"] * (1 - chance), review])


def paid(action: Array, each: Array) -> float:
    """The mean cost of some actions, by their names."""
    return float(np.select([action == "0", action == "1"], each.T[:2], each[:, 2]).mean())


def payments(rows: int, seed: int) -> tuple[Array, Array, Array, Array]:
    """A distorted model's log-odds, the labels, log-normal amounts, and the true chances."""
    random = np.random.default_rng(seed)
    chance = expit(odds := random.normal(-3.5, 1.8, rows))
    return (
        1.6 * odds + 2,
        1 * (random.random(rows) < chance),
        random.lognormal(5, 1.5, rows),
        chance,
    )


def simulated() -> Iterator[Row]:
    """Against an oracle that knows every row's true chance, over ten fits on 20,000 rows."""
    odds, _, amount, chance = payments(200_000, 99)
    each = costs_of(chance, amount, COSTS)
    for capacity in (None, CAPACITY):
        saving = np.sort(each[:, :2].min(axis=1) - each[:, 2])[::-1].clip(0)
        least = each[:, :2].min(axis=1).mean() - saving[
            : int((capacity or 1) * len(each))
        ].sum() / len(each)
        excess, shares = [], []
        for seed in range(10):
            scores, labels, own, _ = payments(20_000, seed)
            asked = {"costs": COSTS, "review_capacity": capacity, "extra": {"amount": own}}
            action = (
                calibrant.fit(scores, labels, **asked)
                .predict(odds, extra={"amount": amount})
                .action
            )
            excess.append(paid(action, each) / least - 1)
            shares.append(np.mean(action == "review"))
        figures = np.mean(excess), max(excess), np.mean(shares), max(shares)
        yield [capacity or "none", *(f"{figure:.1%}" for figure in figures)]


def credit(folder: Path) -> Iterator[Row]:
    """A third trains, a third fits, a third tests. The fixed thresholds are chosen on the test."""
    table = pd.read_csv(folder / "tables/default_credit_card.csv.gz", header=1)
    features, labels = table.iloc[:, 1:-1].to_numpy(), table.iloc[:, -1].to_numpy()
    amount, found = table["BILL_AMT1"].to_numpy(float), []
    for seed in range(5):
        train, fit, test = np.array_split(np.random.default_rng(seed).permutation(len(table)), 3)
        model = HistGradientBoostingClassifier(random_state=0).fit(features[train], labels[train])
        odds, each = model.decision_function(features), costs_of(labels[test], amount[test], CREDIT)
        bundle = calibrant.fit(odds[fit], labels[fit], costs=CREDIT, extra={"amount": amount[fit]})
        action = bundle.predict(odds[test], extra={"amount": amount[test]}).action
        passed, flagged, reviewed = np.cumsum(each[np.argsort(odds[test])], axis=0).T
        fixed = (np.minimum.accumulate(passed - reviewed) + reviewed + flagged[-1] - flagged).min()
        found.append([fixed / len(test), paid(action, each)])
    fixed, ours = np.mean(found, axis=0)
    yield [f"{fixed:,.0f}", f"{ours:,.0f}", f"{1 - ours / fixed:.1%}"]


def streams(folder: Path) -> Iterator[Row]:
    """The share reviewed by the threshold alone, and in `replay` with no labels after the fit."""
    for name in ("bank", "electricity"):
        rows = read_predictions(folder / f"streams/{name}.parquet")
        for capacity in (0.02, CAPACITY, 0.2):
            params = Params(decisions={"review_capacity": capacity, "guard": True})
            steps = list(replay(rows, 4000, 500, params, lambda new, *_: np.full(len(new), np.inf)))
            bundle = calibrant.fit(rows.logits[:4000], rows.labels[:4000], review_capacity=capacity)
            alone = calibrant.evaluate(bundle, rows.logits[4000:], rows.labels[4000:]).promises[0]
            share = Backtest.of(steps, 4000).policy.prices["reviewed"]
            yield [name, capacity, f"{alone['observed'] / capacity:.2f}", f"{share / capacity:.2f}"]


def cascade(folder: Path, splits: int = 100) -> Iterator[Row]:
    """Fits on a random half. A failure is a total error over the limit on all 50,000 rows."""
    table = pd.read_parquet(folder / "cascade/imagenet.parquet")
    first, second = (
        (table[name] == table["label"]).to_numpy() for name in ("predicted", "large_model")
    )
    confidence, kept, errors = table["confidence"].to_numpy(), [], []
    for seed in range(splits):
        fit = np.random.default_rng(seed).permutation(len(table))[: len(table) // 2]
        asked = {"fallback": second[fit], "max_total_error": TOTAL_ERROR, "methods": ["quadratic"]}
        bundle = calibrant.fit(
            confidence[fit], first[fit], "confidence", score="lac", tune=False, **asked
        )
        defer = bundle.predict(probabilities=confidence).others["defer"]
        kept.append(1 - defer.mean())
        errors.append(1 - np.where(defer, second, first).mean())
    figures = np.mean(kept), min(kept), np.mean(errors), np.mean(np.array(errors) > TOTAL_ERROR)
    yield [f"{figure:.1%}" for figure in figures]


def plain_split(odds: Array, labels: Array, new: Array, limit: float) -> float:
    """Platt scaling on a quarter, then a fixed-sequence test that allows one more error a step."""
    cut = len(labels) // 4
    platt = LogisticRegression(C=100).fit(odds[:cut, None], labels[:cut])
    scores = platt.decision_function(odds[cut:, None])
    order, threshold = np.argsort(-abs(scores)), np.inf
    wrong, sizes = np.cumsum(((scores > 0) != labels[cut:])[order]), np.arange(1, len(scores) + 1)
    allowed = binom.ppf(0.1, sizes, limit) - 1
    for at in np.flatnonzero(np.diff(allowed, prepend=-1) > 0):
        if wrong[at] > allowed[at]:
            break
        threshold = abs(scores[order[at]])
    return float(np.mean(abs(platt.decision_function(new[:, None])) >= threshold))


def few_labels(folder: Path, draws: int = 40) -> Iterator[Row]:
    """The share accepted by a model whose scores need a bias correction."""
    sst, random = logit_sets(folder)["sst2_gpt2"], np.random.default_rng(0)
    true = random.normal(0, 3.5, 100_000)
    sets = {
        "GPT-2 on SST-2": (
            np.diff(sst.test_logits.astype(float)).ravel(),
            sst.test_labels,
            200,
            0.1,
        ),
        "Simulated": (1.4 * true + 0.5, 1 * (random.random(len(true)) < expit(true)), 1600, 0.02),
        "More biased": (1.4 * true + 3, 1 * (random.random(len(true)) < expit(true)), 1600, 0.02),
    }
    for name, (odds, labels, count, limit) in sets.items():
        ours, plain, failed = [], [], 0
        for seed in range(draws):
            fit, new = np.split(np.random.default_rng(seed).permutation(len(odds)), [count])
            answer = calibrant.fit(odds[fit], labels[fit], max_error=limit).predict(odds[new])
            ours.append(answer.accept.mean())
            failed += (
                np.sum(answer.accept & (answer.label != labels[new])) > limit * answer.accept.sum()
            )
            plain.append(plain_split(odds[fit], labels[fit], odds[new], limit))
        figures = np.mean(ours), np.mean(np.array(ours) == 0), failed / draws, np.mean(plain)
        yield [name, count, f"{limit:.0%}", *(f"{figure:.0%}" for figure in figures)]


def main() -> None:
    """Print each table."""
    folder = data_folder(__doc__)
    headings = ["Capacity", "Cost over the least", "At worst", "Reviewed", "At most"]
    print_table("Simulated payments", headings, simulated())
    print_table("Credit", ["Best fixed thresholds", "Calibrant", "Saved"], credit(folder))
    print_table(
        "Reviews over capacity",
        ["Stream", "Capacity", "Threshold alone", "Served"],
        streams(folder),
    )
    print_table("Cascade", ["Kept", "At least", "Total error", "Over the limit"], cascade(folder))
    headings = [
        "Model",
        "Labels",
        "Limit",
        "Accepted",
        "None accepted",
        "Over the limit",
        "Plain split",
    ]
    print_table("Few labels", headings, few_labels(folder))


if __name__ == "__main__":
    main()
