import copy
import re
from dataclasses import replace

import numpy as np
import pytest

from calibrant.core.hashing import hash_text
from calibrant.lifecycle.judging import Champion, judge
from tests.synthetic import as_rows, make_bundle, make_params, overconfident

TEST = as_rows(*overconfident(3000, 3, seed=9))
NOTHING = np.zeros(1, np.uint64)


@pytest.fixture(scope="module")
def good():
    return make_bundle(seed=1)


@pytest.fixture(scope="module")
def stale():
    return make_bundle(seed=2, temperature=1)


def verdict(challenger, champion, learned=NOTHING, same_model=True):
    rival = champion and Champion(champion, learned, same_model)
    passed, reasons = judge(challenger, rival, lambda: [TEST], make_params())
    return passed, reasons[0]


def with_short_sets(bundle):
    broken = copy.deepcopy(bundle)
    broken.sets.thresholds_[0] *= 0.7
    return broken


def test_only_a_clearly_better_challenger_passes(good, stale):
    assert verdict(good, stale) == (True, "It beat the champion before it.")
    idle = make_bundle(seed=1, fit={"methods": {"identity": {}}})
    assert verdict(idle, good) == (False, "It is worse than the champion.")
    assert verdict(good, good) == (False, "It is not clearly better than the champion.")


def test_short_coverage_stops_a_challenger_and_mending_it_is_enough(good, stale):
    for champion in (stale, None):
        passed, reason = verdict(with_short_sets(good), champion)
        assert not passed and reason.startswith("It breaks a promise. Sets hold")
    passed, reason = verdict(good, with_short_sets(good))
    assert passed and "mends" in reason
    assert not verdict(stale, with_short_sets(good))[0]


def test_cheaper_actions_or_a_promise_within_reach_are_enough():
    costed = make_bundle(
        seed=1, decisions={"costs": {"spam": {"ham": 9}}, "min_recall": {"eggs": 0.8}}
    )
    wasteful, helpless = copy.deepcopy(costed), copy.deepcopy(costed)
    wasteful.actions.recall_thresholds_[2] -= 5
    helpless.actions.recall_thresholds_[2] = -np.inf
    assert verdict(costed, wasteful)[1].startswith("It is no worse, and its actions cost")
    assert "reaches a recall" in verdict(costed, helpless)[1]
    assert not verdict(wasteful, costed)[0]


def test_the_gate_takes_copies_of_a_row_for_one(good):
    rival = replace(good, prior_shift=np.array([0.25, 0, 0]))
    group = np.arange(100).repeat(100)
    copies = replace(TEST[group], ids=np.arange(10_000).astype(str))
    reasons = [
        judge(good, Champion(rival, NOTHING, True), lambda rows=rows: [rows], make_params())[1][1]
        for rows in (copies, replace(copies, groups=group.astype(str)))
    ]
    ends = [np.array(re.findall(r"[+-]\d\.\d+", text), float) for text in reasons]
    assert np.ptp(ends[1]) == pytest.approx(10 * np.ptp(ends[0]), rel=0.1)


def test_lost_accuracy_stops_a_challenger_with_a_better_score(good, stale):
    skewed = replace(copy.deepcopy(good), prior_shift=np.array([1.2, 0, 0]))
    skewed.sets.thresholds_[0] = 0.95
    passed, reason = verdict(skewed, stale)
    assert not passed and "accuracy" in reason


def test_a_new_model_or_new_guarantees_pass_unless_they_do_harm(good):
    assert verdict(good, good, same_model=False) == (True, "The base model has changed.")
    passed, reason = verdict(make_bundle(seed=1, conformal={"alpha": 0.05}), good)
    assert passed and "alpha from [0.1] to [0.05]" in reason
    harmful = make_bundle(seed=3, temperature=0.4)
    assert verdict(harmful, None) == (False, "It is worse than the uncalibrated model.")


def test_rows_that_the_champion_learned_from_are_not_used(good, stale):
    passed, reason = verdict(good, stale, np.sort(hash_text(TEST.ids[10:])))
    assert not passed and reason.startswith("Only 10 test rows")
