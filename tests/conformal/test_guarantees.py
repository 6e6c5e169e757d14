"""Simulations over many splits. Few rows set each threshold, so that one rank shows."""

import numpy as np
import pytest
from scipy.special import softmax

from calibrant import make_conformal
from calibrant.model.conformal import thresholds
from calibrant.model.conformal.scores import SCORES
from tests.synthetic import overconfident

ALPHA = 0.2
LOGITS, LABELS = overconfident(20_000, 5, spread=1.0)
GROUPS = softmax(LOGITS, axis=1)[np.arange(20_000), LABELS] > 0.3  # the easier rows


def hits(options, rows, splits):
    """For each split, whether each of some new rows is covered, with their numbers."""
    random = np.random.default_rng(0)
    for seed in range(splits):
        old, new = np.split(random.integers(len(LABELS), size=rows + 300), [rows])
        groups = (GROUPS[old], GROUPS[new]) if options.get("by") == "group" else (None, None)
        fitted = make_conformal(alpha=ALPHA, seed=seed, **options).fit(
            LOGITS[old], LABELS[old], groups[0]
        )
        yield fitted.predict_set(LOGITS[new], groups=groups[1])[np.arange(300), LABELS[new]], new


def error_in_deviations(options, rows, splits):
    """How far mean coverage is from `1 - α`, which is exact when 5 divides n + 1."""
    coverages = [covered.mean() for covered, _ in hits(options, rows, splits)]
    return (np.mean(coverages) - (1 - ALPHA)) / (np.std(coverages) / np.sqrt(splits))


OPTIONS = [{}, {"energy": True}, {"entropy": True}, {"randomized": False}, {"allow_empty": False}]
UNTUNED = [({"score": score, **options}, 9, 200) for score in SCORES for options in OPTIONS]
TUNED = [  # 12 rows leave 9 for the threshold
    *(({"score": score, "tune": True, "energy": True}, 12, 100) for score in SCORES),
    ({"score": "lac", "tune": True, "entropy": True}, 12, 100),
    ({"score": "aps", "tune": True, "goal": "stratified"}, 12, 100),
    ({"score": "auto"}, 12, 100),
]
QUICK = [*UNTUNED[:: len(OPTIONS) + 1], TUNED[0]]  # each score once, with a different option


@pytest.mark.parametrize(
    ("options", "rows", "splits"),
    [
        pytest.param(*case, marks=() if case in QUICK else pytest.mark.release)
        for case in UNTUNED + TUNED
    ],
    ids=str,
)
def test_coverage_is_exactly_its_target(options, rows, splits):
    deviations = error_in_deviations(options, rows, splits)
    assert deviations > -3
    assert deviations < 3 or options.get("allow_empty") is False


@pytest.mark.parametrize(("options", "rows", "splits"), [UNTUNED[0], UNTUNED[6], TUNED[0]], ids=str)
def test_a_threshold_one_rank_too_low_is_caught(options, rows, splits, monkeypatch):
    right = thresholds.threshold_rank
    monkeypatch.setattr(thresholds, "threshold_rank", lambda *given: right(*given) - 1)
    assert error_in_deviations(options, rows, splits) < -3


def lowest_coverage(options, keys):
    covered, rows = map(np.concatenate, zip(*hits(options, 250, 100), strict=True))
    return min(covered[keys[rows] == key].mean() for key in np.unique(keys))


def test_coverage_holds_in_each_group_only_when_asked():
    assert lowest_coverage({"score": "lac", "by": "group"}, GROUPS) > 0.79
    assert lowest_coverage({"score": "lac", "by": "group", "tune": True}, GROUPS) > 0.79
    assert lowest_coverage({"score": "lac"}, GROUPS) < 0.78


def test_coverage_holds_in_each_class_only_when_asked(monkeypatch):
    monkeypatch.setitem(globals(), "LOGITS", LOGITS - [4, 0, 0, 0, 0])
    assert lowest_coverage({"score": "aps", "by": "class"}, LABELS) > 0.785
    assert lowest_coverage({"score": "aps"}, LABELS) < 0.7
