"""`estimate`: how many random labels 200 chosen ones are worth, and its intervals' coverage."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

import calibrant
from calibrant.core.numerics import Array

from .common import data_folder, is_standard, logit_sets, print_table

LABELS, DRAWS, MOST_ROWS = 200, 200, 4000
FIGURES = "accuracy", "event_rate", "accepted_error", "recall", "precision", "cost"
COSTS = {"miss": 5, "false_alarm": 1}


def truth(bundle: calibrant.Bundle, logits: Array, labels: Array) -> dict[str, float]:
    """The figures from all the labels."""
    answer = bundle.predict(logits)
    is_wrong = answer.label != labels
    figures = {"accuracy": ~is_wrong, "accepted_error": is_wrong[answer.accept]}
    if bundle.actions:
        is_event, is_flagged = labels == 1, answer.action == 1
        costs = COSTS["miss"] * (is_event & ~is_flagged) + (~is_event & is_flagged)
        figures |= {"event_rate": is_event, "cost": costs}
        figures |= {"recall": is_flagged[is_event], "precision": is_event[is_flagged]}
    return {name: float(values.mean()) for name, values in figures.items() if len(values)}


def shifts(logits: Array, labels: Array) -> Iterator[tuple[str, Array, Array]]:
    """The rows as they are, and three ways in which they may change."""
    random = np.random.default_rng(0)
    yield "none", logits, labels
    chances = random.dirichlet(np.ones(logits.shape[1]))[labels]
    rows = random.choice(len(labels), len(labels), p=chances / chances.sum())
    yield "label shift", logits[rows], labels[rows]
    yield "noisy scores", logits + random.normal(0, logits.std(), logits.shape), labels
    is_changed = random.random(len(labels)) < 0.1
    yield "10% of labels change", logits, np.where(is_changed, random.permutation(labels), labels)


def draws(bundle: calibrant.Bundle, logits: Array, labels: Array) -> Iterator[calibrant.Estimate]:
    """An estimate from each of many samples."""
    for seed in range(DRAWS):
        chosen = calibrant.sample(bundle, logits, LABELS, seed=seed)
        yield calibrant.estimate(bundle, logits, chosen | {"label": labels[chosen["id"]]})


def covered(results: list[calibrant.Estimate], true: dict[str, float]) -> dict[str, list[bool]]:
    """For each figure, whether each interval that was given holds its true value."""
    return {
        name: [one[name]["low"] <= value <= one[name]["high"] for one in results if one[name]]
        for name, value in true.items()
    }


def with_labels(folder: Path) -> None:
    """Print each set's matching number of random labels, and the coverage under each shift."""
    worth, coverage = [], dict[tuple[str, str], list[float]]()
    for name, data in logit_sets(folder).items():
        if not is_standard(data):
            continue
        costs = {"costs": COSTS} if data.fit_logits.shape[1] == 2 else {}
        bundle = calibrant.fit(data.fit_logits, data.fit_labels, max_error=0.05, **costs)
        rows = np.random.default_rng(0).permutation(len(data.test_labels))[:MOST_ROWS]
        for shift, logits, labels in shifts(data.test_logits[rows], data.test_labels[rows]):
            true, results = truth(bundle, logits, labels), list(draws(bundle, logits, labels))
            for figure, hits in covered(results, true).items():
                coverage.setdefault((shift, figure), []).extend([float(np.mean(hits))] * bool(hits))
            if shift == "none":
                accuracy, found = true["accuracy"], [one["accuracy"] for one in results]
                error = np.mean([(one["value"] - accuracy) ** 2 for one in found])
                matched = 1 / (error / (accuracy * (1 - accuracy)) + 1 / len(labels))
                width = np.mean([one["high"] - one["low"] for one in found])
                worth.append([name, f"{accuracy:.1%}", f"{width:.1%}", round(matched)])
    mean = ["Geometric mean", "", "", round(np.exp(np.mean([np.log(row[-1]) for row in worth])))]
    header = ["Set", "Accuracy", "Width of the interval", "Random labels to match"]
    print_table(f"From {LABELS} chosen labels", header, [*worth, mean])
    table = [
        [shift, *(_range(coverage.get((shift, figure))) for figure in FIGURES)]
        for shift in dict.fromkeys(shift for shift, _ in coverage)
    ]
    print_table("Coverage: the mean, and the worst set's", ["Shift", *FIGURES], table)


def _range(shares: list[float] | None) -> str:
    return f"{np.mean(shares):.1%}, {min(shares):.1%}" if shares else "-"


def without_labels(folder: Path) -> Iterator[list[object]]:
    """Over fresh splits of every set: how often figures are reliable, and those intervals hold."""
    given, hits = dict[str, list[bool]](), dict[str, list[bool]]()
    for data in filter(is_standard, logit_sets(folder).values()):
        costs = {"costs": COSTS} if data.fit_logits.shape[1] == 2 else {}
        logits, labels = np.concatenate(data[::2]), np.concatenate(data[1::2])
        for seed in range(5):
            order = np.random.default_rng(seed).permutation(len(labels))[: 4 * MOST_ROWS]
            fit, new = np.array_split(order, 2)
            bundle = calibrant.fit(logits[fit], labels[fit], max_error=0.05, **costs)
            for shift, *rows in shifts(logits[new], labels[new]):
                result = calibrant.estimate(bundle, rows[0])
                given.setdefault(shift, []).append(result.reliable)
                for found in covered([result] * result.reliable, truth(bundle, *rows)).values():
                    hits.setdefault(shift, []).extend(found)
    for shift, found in hits.items():
        yield [shift, f"{np.mean(given[shift]):.0%}", f"{np.mean(found):.0%}" if found else "-"]


if __name__ == "__main__":
    data = data_folder(__doc__)
    with_labels(data)
    print_table(
        "Without labels", ["Shift", "Called reliable", "Coverage of those"], without_labels(data)
    )
