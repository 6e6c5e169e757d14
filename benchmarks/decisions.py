"""What decisions cost with rare events, and the acceptance rate from a few hundred labels."""

from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
from scipy.special import expit
from scipy.stats import binom

import calibrant
from calibrant.core.numerics import Array, class_log_odds

from .common import data_folder, logit_sets, print_table

MISS, RECALL, LIMIT, LABELS, DRAWS = 20, 0.9, 0.05, 300, 20
DISTORTIONS: dict[str, Callable[[Array], Array]] = {
    "trained on balanced classes": lambda odds: odds + 3.9,
    "overconfident": lambda odds: 2 * odds + 1,
    "bent": lambda odds: odds + 0.08 * np.maximum(odds + 5, 0) ** 2,
}


def true_log_odds(rows: int, random: np.random.Generator) -> Array:
    """The log-odds of an event that happens to 2% of rows."""
    return random.normal(-5.15, 1.7, rows)


def rare_events(rows: int) -> Iterator[list[object]]:
    """Each rule against an oracle that knows every row's true probability."""
    odds = true_log_odds(200_000, np.random.default_rng(0))
    chance = expit(odds)
    least_cost = np.minimum(MISS * chance, 1 - chance).mean()
    fewest = np.mean(np.cumsum(np.sort(chance)[::-1]) < RECALL * chance.sum())
    for name, distort in DISTORTIONS.items():
        costs, flags, recalls = [], [], []
        for seed in range(1, DRAWS + 1):
            random = np.random.default_rng(seed)
            seen = true_log_odds(rows, random)
            data = distort(seen), (random.random(rows) < expit(seen)).astype(int)
            costed = calibrant.fit(*data, costs={"miss": MISS, "false_alarm": 1})
            flagged = costed.predict(distort(odds)).action == 1
            costs.append(np.where(flagged, 1 - chance, MISS * chance).mean() / least_cost)
            flagged = calibrant.fit(*data, min_recall=RECALL).predict(distort(odds)).action == 1
            flags.append(flagged.mean() / fewest)
            recalls.append(chance[flagged].sum() / chance.sum())
        kept = np.mean(np.array(recalls) >= RECALL)
        yield [name, f"{rows:,}", np.mean(costs), max(costs), np.mean(flags), max(flags), kept]


def exact_tests(confidence: Array, wrong: Array) -> float:
    """The last threshold that passes fixed-sequence binomial tests, starting at the 45th row."""
    order = np.argsort(-confidence)
    rows, errors = np.arange(1, len(order) + 1)[44:], np.cumsum(wrong[order])[44:]
    passed = np.cumprod(binom.cdf(errors, rows, LIMIT) <= 0.1).sum()
    return confidence[order][43 + passed] if passed else np.inf


def any_test(confidence: Array, wrong: Array) -> float:
    """The lowest threshold that passes, with no multiple-testing correction. It is not valid."""
    order = np.argsort(-confidence)
    passes = binom.cdf(np.cumsum(wrong[order]), np.arange(1, len(order) + 1), LIMIT) <= 0.1
    return confidence[order][passes].min(initial=np.inf)


def few_labels(folder: Path) -> Iterator[list[object]]:
    """The share of test rows that is accepted, and how often their error is within the limit."""
    for name, data in logit_sets(folder).items():
        if not name.startswith("cifar10_"):
            continue
        own = [class_log_odds(z, z.argmax(axis=1)) for z in (data.fit_logits, data.test_logits)]
        draws = []
        for seed in range(DRAWS):
            rows = np.random.default_rng(seed).choice(len(own[0]), LABELS, replace=False)
            logits, labels = data.fit_logits[rows], data.fit_labels[rows]
            answers = calibrant.fit(logits, labels, max_error=LIMIT).predict(data.test_logits)
            errors = (answers.label != data.test_labels)[answers.accept].sum()
            sample = own[0][rows], logits.argmax(axis=1) != labels
            others = [np.mean(own[1] >= rule(*sample)) for rule in (exact_tests, any_test)]
            draws.append([answers.accept.mean(), *others, errors <= LIMIT * answers.accept.sum()])
        yield [name, *np.mean(draws, axis=0)]


if __name__ == "__main__":
    folder = data_folder(__doc__)
    print_table(
        f"Rows accepted at a {LIMIT:.0%} limit, from {LABELS} labels",
        ["Set", "Calibrant", "Exact tests in sequence", "Any test that passes", "Limit kept"],
        few_labels(folder),
    )
    print_table(
        f"2% positives: cost and rows flagged, over the least possible, in {DRAWS} draws",
        ["Model", "Labels", "Cost", "At worst", "Flagged", "At worst", "Recall kept"],
        rare_events(20_000),
    )
