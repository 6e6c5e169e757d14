import copy
import re
from dataclasses import replace

import numpy as np
import pytest

from calibrant.core.hashing import hash_text
from calibrant.core.rows import concatenate
from calibrant.engine.fit.bundling import fit_bundle
from calibrant.engine.gate.candidates import Regression
from calibrant.engine.gate.gate import Champion, GateVerdict, judge
from calibrant.engine.loop.replay import replay
from calibrant.engine.loop.step import decide
from tests.synthetic import as_rows, make_bundle, make_params, overconfident, production_of

TEST = as_rows(*overconfident(3000, 3, seed=9))
NOTHING = np.zeros(1, np.uint64)


@pytest.fixture(scope="module")
def good():
    return make_bundle(seed=1)


@pytest.fixture(scope="module")
def stale():
    return make_bundle(seed=2, temperature=1)


def verdict(challenger, champion, learned=NOTHING, same_model=True):
    baseline = champion and Champion(champion, learned, same_model)
    passed, reasons, *_ = judge(challenger, baseline, lambda: [TEST], make_params())
    return passed, reasons[0]


def with_short_sets(bundle):
    broken = copy.deepcopy(bundle)
    broken.sets.thresholds_[0] *= 0.7
    return broken


@pytest.mark.parametrize(
    ("passed", "blocks", "automatic", "manual"),
    [
        (True, False, "passed", "awaiting approval"),
        (True, True, "awaiting approval", "awaiting approval"),
        (False, False, "refused", "refused"),
        (False, True, "refused", "refused"),
    ],
)
def test_a_verdict_says_what_becomes_of_the_challenger(passed, blocks, automatic, manual):
    found = GateVerdict(passed, ()).despite([Regression("It is slower.", waits=blocks)])
    assert (found.outcome(), found.outcome(manual_approval=True)) == (automatic, manual)


def test_only_a_clearly_better_challenger_passes(good, stale):
    assert verdict(good, stale) == (True, "It beat the champion before it.")
    idle = make_bundle(seed=1, fit={"methods": {"identity": {}}})
    assert verdict(idle, good) == (False, "It is worse than the champion.")
    assert verdict(good, good) == (False, "It is not clearly better than the champion.")


def test_short_coverage_stops_a_challenger_and_restoring_it_is_enough(good, stale):
    for champion in (stale, None):
        passed, reason = verdict(with_short_sets(good), champion)
        assert not passed and reason.startswith("It breaks a promise. Sets hold")
    passed, reason = verdict(good, with_short_sets(good))
    assert passed and "restores" in reason
    assert not verdict(stale, with_short_sets(good))[0]


def test_cheaper_actions_or_a_promise_within_reach_are_enough():
    costed = make_bundle(
        seed=1, decisions={"costs": {"spam": {"ham": 9}}, "min_recall": {"eggs": 0.8}}
    )
    wasteful, helpless = copy.deepcopy(costed), copy.deepcopy(costed)
    wasteful.actions.recall_thresholds_[2] -= 5
    helpless.actions.recall_thresholds_[2] = -np.inf
    assert verdict(costed, wasteful)[1].startswith("It is no worse, and its actions cost")
    assert "reaches a promise of recall" in verdict(costed, helpless)[1]
    assert not verdict(wasteful, costed)[0]


def test_the_gate_takes_copies_of_a_row_for_one(good):
    baseline = replace(good, prior_shift=np.array([0.25, 0, 0]))
    group = np.arange(100).repeat(100)
    copies = replace(TEST[group], ids=np.arange(10_000).astype(str))
    reasons = [
        judged(good, baseline, test=rows).reasons[1]
        for rows in (copies, replace(copies, groups=group.astype(str)))
    ]
    ends = [np.array(re.findall(r"[+-]\d\.\d+", text), float) for text in reasons]
    assert np.ptp(ends[1]) == pytest.approx(10 * np.ptp(ends[0]), rel=0.1)


def test_lost_accuracy_stops_a_challenger_with_a_better_score(good, stale):
    skewed = replace(copy.deepcopy(good), prior_shift=np.array([1.2, 0, 0]))
    skewed.sets.thresholds_[0] = 0.95
    passed, reason = verdict(skewed, stale)
    assert not passed and "accuracy" in reason


def test_a_new_model_or_new_guarantees_pass_unless_worse_than_the_model(good):
    assert verdict(good, good, same_model=False) == (True, "The base model has changed.")
    passed, reason = verdict(make_bundle(seed=1, conformal={"alpha": 0.05}), good)
    assert passed and "alpha from [0.1] to [0.05]" in reason
    worse = make_bundle(seed=3, temperature=0.4)
    assert verdict(worse, None) == (False, "It is worse than the uncalibrated model.")


def test_rows_that_the_champion_learned_from_are_not_used(good, stale):
    passed, reason = verdict(good, stale, np.sort(hash_text(TEST.ids[10:])))
    assert not passed and reason.startswith("Only 10 test rows")


def judged(challenger, champion, same_model=True, test=TEST):
    return judge(challenger, Champion(champion, NOTHING, same_model), lambda: [test], make_params())


def test_a_better_challenger_waits_if_it_is_far_less_efficient(good):
    blunt = replace(good, prior_shift=np.array([0.4, 0, 0]))
    assert judged(good, blunt)[::3] == (True, False)
    timid, wide = copy.deepcopy(good), copy.deepcopy(good)
    timid.escalation.move(0.99, 0.03)
    wide.sets.thresholds_[0] = 0.99
    for costly, measure in ((timid, "accepted goes from 0.6"), (wide, "mean size goes from 1.")):
        found = judged(costly, blunt)
        assert found.passed and found.waits and measure in found.reasons[0]


def test_efficiency_lost_to_restore_a_promise_warns_and_waits_only_if_needless(good):
    reckless = make_bundle(seed=2, temperature=1)
    reckless.escalation.move(0, 1)
    sound = judged(good, reckless)
    assert sound.passed and not sound.waits and "accepted goes from 1.00" in sound.warnings[0]
    idle = copy.deepcopy(good)
    idle.escalation.move(np.inf, 0)
    assert judged(idle, reckless).waits

    hard = as_rows(*overconfident(3000, 3, seed=9, spread=0.3))  # where no row could be accepted
    found = judged(idle, reckless, test=hard)
    assert found.passed and not found.waits and "to 0.00" in found.warnings[-1]


def test_far_costlier_actions_wait():
    costed = make_bundle(seed=1, decisions={"costs": {"spam": {"ham": 9}}})
    wasteful = copy.deepcopy(costed)
    wasteful.actions.recall_thresholds_[2] = -4.0
    found = judged(wasteful, replace(costed, prior_shift=np.array([0.4, 0, 0])))
    assert found.waits and found.reasons[0].startswith("Its actions cost")


@pytest.mark.parametrize(
    ("spread", "waits"), [(2.0, False), (2.5, False), (1.3, True), (0.01, True)]
)
def test_a_retrained_model_waits_if_it_is_clearly_worse(good, spread, waits):
    rows = as_rows(*overconfident(7000, 3, seed=5, spread=spread))
    retrained = fit_bundle(rows[:2000], rows[2000:4000], make_params())
    found = judged(retrained, good, same_model=False, test=rows[4000:])
    assert (found.passed, found.waits) == (True, waits)


@pytest.mark.parametrize("seeds", [1, pytest.param(10, marks=pytest.mark.release)])
def test_a_refit_on_few_labels_keeps_accepting_or_waits(seeds):
    """After a mild shift, 2% errors allow about half of the rows."""
    params, shares = make_params(decisions={"max_error": 0.02}), []
    after = {"classes": 3, "spread": 4.2, "temperature": 4}
    truth = as_rows(*overconfident(20_000, seed=99, **after))
    for seed in range(seeds):
        before = as_rows(*overconfident(8000, 3, seed=seed, spread=5), prefix="old")
        new = as_rows(*overconfident(2000, seed=50 + seed, **after))
        rows = concatenate([before, new, truth.with_id_prefix("later")])
        first, *rest = replay(rows[:12_000], 8000, 2000, params)
        if first.promoted:
            shares.append(rest[0].policy.outcomes.accept.mean())
    assert len(shares) >= 0.7 * seeds and min(shares) > 0.3


def test_a_refit_takes_every_label_since_the_shift_began(good):
    days = [
        as_rows(*overconfident(1000, 3, 2.5 if day < 5 else 4, seed=day), prefix=f"{day}-")
        for day in range(11)
    ]
    window = decide(good, production_of(days), make_params()).findings.window
    assert {name.split("-")[0] for name in window.ids} == {"5", "6", "7", "8", "9", "10"}
