"""Online recalibration between refits, and a short year of the whole loop."""

import re
from dataclasses import replace
from itertools import product

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.linear_model import LogisticRegression

import calibrant
from benchmarks.year import WAYS, Cell
from calibrant.adapters.files.predictions.reader import read_predictions
from calibrant.config import Params
from calibrant.core.rows import concatenate
from calibrant.engine.evaluate.outcomes import Outcomes
from calibrant.engine.fit.bundling import fit_bundle
from calibrant.engine.loop.replay import Backtest, labelling, replay
from calibrant.engine.loop.step import decide
from calibrant.engine.online import Observed, stopped, update_blend
from calibrant.model.bundle.online_state import bounded
from calibrant.model.promises.controller import MAX_EXCESS, ControllerState
from tests.synthetic import (
    REAL_DATA,
    as_rows,
    make_bundle,
    make_params,
    needs_real_data,
    overconfident,
    production_of,
)

NO_REFITS = {"steer": True, "min_labels": 10**9}
BINARY_PROMISES = {"decisions": {"max_error": 0.1, "min_recall": 0.9, "min_precision": 0.8}}


def at_release(*values):
    return pytest.param(*values, marks=pytest.mark.release)


def day(seed, rows=1000, classes=3, **shift):
    return as_rows(*overconfident(rows, classes, seed=seed, **shift), prefix=f"{seed}-")


def steered(bundle, *days):
    for count in range(1, len(days) + 1):
        step = decide(
            bundle, production_of(days[:count]), make_params(recalibrate=NO_REFITS)
        ).update
        bundle = step.bundle if step else bundle
    return bundle


def served(days, late=0, **sections):
    """The frozen and the updated outcomes on the second half of the days after the first."""
    params = make_params(recalibrate=NO_REFITS, **sections)
    steps = list(replay(concatenate(days), len(days[0]), len(days[1]), params, labelling(late)))
    steps = steps[len(steps) // 2 :]
    sides = ([step.frozen for step in steps], [step.policy for step in steps])
    return [Outcomes.join(one.outcomes for one in side).audits(side[-1].promises) for side in sides]


def excess(tests):
    """The worst rate of failure among the promises that labels test, as a share of its limit."""
    return max(a.failures / a.at_risk / a.promise.limit for a in tests if a.promise.needs_labels)


def test_a_correction_of_two_classes_is_platts():
    logits, labels = overconfident(50_000, 2, temperature=2, bias=np.array([0, 0.5]))
    rows = Observed(bounded(logits), labels, np.ones(50_000), np.zeros(50_000))
    everyone = np.ones(50_000, bool)
    scale, first, second = update_blend(
        rows, everyone, np.arange(50_000) % 2 == 0, None, False
    ).correction
    platt = LogisticRegression(C=1e9).fit(np.diff(logits), labels)
    assert_allclose(
        [1 + scale, second - first], [platt.coef_[0, 0], platt.intercept_[0]], atol=0.005
    )


@given(st.lists(st.floats(0, 1), min_size=1, max_size=300), st.sampled_from([0.01, 0.1, 0.3]))
def test_whatever_the_rows_do_misses_exceed_the_limit_by_a_bounded_count(rates, limit):
    """An adversary picks each batch's rate of misses, but a full set cannot miss."""
    state, rows = ControllerState(), 250
    for rate in rates:
        state = state.after(rate * rows * (state.target_factor(False) > 0), rows, limit)
    assert state.failures <= limit * state.at_risk + MAX_EXCESS + rows


def test_at_the_maximum_excess_every_set_is_full():
    champion, rows = make_bundle(), day(1, 600)
    hostile = replace(rows, labels=rows.logits.argmin(axis=1))
    assert steered(champion, hostile).predict(day(2).logits).sets.all()


@pytest.mark.parametrize(
    ("count", "classes", "late", "sections"),
    [
        (10, 2, 0, BINARY_PROMISES),
        at_release(24, 2, 0, BINARY_PROMISES),
        at_release(24, 3, 0, {"conformal": {"score": "aps", "per": "class", "alpha": [0.1, 0.05]}}),
        at_release(24, 3, 4, {"decisions": {"max_error": 0.15, "min_recall": {"eggs": 0.9}}}),
        at_release(24, 30, 0, {"conformal": {"score": "raps"}, "decisions": {"max_error": 0.3}}),
    ],
)
def test_every_promise_holds_again_after_a_shift_with_no_refit(count, classes, late, sections):
    bias = np.linspace(0, 1, classes)
    days = [
        day(0, 8000, classes, spread=3),
        *(day(n, 1000, classes, temperature=5, bias=bias) for n in range(1, count + 1)),
    ]
    frozen, policy = served(days, late, **sections)
    assert excess(frozen) > 1.3 and excess(policy) < 1.1


@pytest.mark.parametrize("count", [14, at_release(30)])
def test_each_segment_has_its_own_controller(count):
    def with_site(rows, degraded):
        sites = np.where(np.arange(len(rows)) % 10, "main", "isle")
        noisy = (sites == "isle") & (np.arange(len(rows)) % 30 == 0) & degraded
        return replace(rows, labels=np.where(noisy, 0, rows.labels), segments={"site": sites})

    days = [with_site(day(0, 8000), False), *(with_site(day(n), True) for n in range(1, count + 1))]
    sections = {"conformal": {"score": "lac", "per": "site"}, "data": {"segments": ["site"]}}
    frozen, policy = (
        {str(a.promise.scope): a.failures / a.at_risk for a in side if a.promise.name == "coverage"}
        for side in served(days, **sections)
    )
    assert frozen["site isle"] > 0.2 and policy["site isle"] < 0.125
    assert policy["site main"] == pytest.approx(0.1, abs=0.01)


def test_accepting_stops_when_labels_show_it_broken_and_comes_back():
    champion, calm = make_bundle(), [day(n) for n in range(2, 12)]
    burst = replace(rows := day(1), labels=np.where(np.arange(1000) % 3, rows.labels, 0))
    halted, later = steered(champion, burst), steered(champion, burst, *calm)
    assert [promise.name for promise in stopped(halted)] == ["accepted_error"]
    assert not halted.predict(calm[0].logits).accept.any()
    shares = [one.predict(calm[0].logits).accept.mean() for one in (later, champion)]
    assert not stopped(later) and shares[0] > 0.8 * shares[1]


def test_each_label_is_learned_once_and_a_few_wait_for_more():
    params, days = make_params(recalibrate=NO_REFITS), [day(1), day(2, 60), day(3, 60)]
    once = steered(make_bundle(), days[0])
    assert decide(once, production_of(days[:2]), params).update is None
    assert decide(once, production_of(days), params).update.batch.is_new.sum() == 120


def test_the_order_of_a_files_rows_changes_nothing():
    champion, rows = make_bundle(), day(1, 3000, temperature=4)
    one, other = (steered(champion, rows[order]) for order in (slice(None), rows.labels.argsort()))
    assert_allclose(one.steering.correction, other.steering.correction, atol=1e-4)


def test_an_updated_bundle_is_saved_whole_and_leaves_its_parent_alone(tmp_path):
    champion, logits = make_bundle(), day(9).logits
    logits[0, 1] = -np.inf
    before = champion.predict(logits)
    (bundle := steered(champion, day(1, temperature=5))).save(tmp_path)
    loaded = calibrant.load(tmp_path)
    for one, other in (
        (loaded, bundle.predict(logits)),
        (loaded.as_fitted(), before),
        (champion, before),
    ):
        for name in ("probabilities", "sets", "accept"):
            assert_array_equal(getattr(one.predict(logits), name), getattr(other, name))
    assert loaded.predict(logits).probabilities[0, 1] == 0
    assert re.search(r"Since .* began, coverage is [\d.]+% on 1,000 labels", str(loaded))
    assert calibrant.evaluate(loaded, logits, day(9).labels).write_report(tmp_path / "page.html")


def test_an_update_keeps_the_prediction_if_the_fit_had_to():
    rows = day(1, 3000, bias=np.array([2.0, 0, 0]))
    for keep in (True, False):
        bundle = steered(make_bundle(select={"keep_prediction": keep}), rows)
        assert (bundle.predict(rows.logits).label == rows.logits.argmax(axis=1)).all() == keep


def test_a_threshold_from_more_labels_than_the_controller_has_is_kept():
    few = day(0, 400, spread=5)
    champion = calibrant.fit(few.logits, few.labels, max_error=0.05, methods=["temperature"])
    rows = replace(day(1, 100, spread=5), schema=champion.schema)
    before, after = (
        one.predict(few.logits).accept.mean() for one in (champion, steered(champion, rows))
    )
    assert after >= before > 0.5


def test_flagging_comes_back_after_a_burst_of_wrong_labels():
    days = [day(n, 2000, classes=2) for n in range(9)]
    days[2] = replace(days[2], labels=1 - days[2].labels)
    params = make_params(recalibrate=NO_REFITS, decisions={"max_error": 0.1, "min_precision": 0.9})
    steps = list(replay(concatenate(days), 4000, 2000, params))
    flagged = [(step.policy.outcomes.action == 1).mean() for step in steps]
    assert flagged[1] == 0 and flagged[-1] > flagged[0] / 3


def test_the_overall_excess_fills_the_sets_of_every_class():
    """No single class reaches the maximum excess here."""
    rows = day(0, 8000, classes=20)
    params = make_params(conformal={"score": "lac", "per": "class"})
    champion, new = fit_bundle(rows[:4000], rows[4000:], params), day(1, 600, classes=20)
    hostile = replace(new, labels=np.arange(600) % 20, logits=new.logits * 20)
    assert steered(champion, hostile).predict(rows.logits[:100]).sets.all()


def test_slow_degradation_in_a_small_segment_is_still_seen_between_updates():
    def with_site(rows, degraded):
        sites = np.where(np.arange(len(rows)) % 50, "main", "isle")
        noisy = (np.arange(len(rows)) % 150 == 0) & degraded
        return replace(rows, labels=np.where(noisy, 0, rows.labels), segments={"site": sites})

    days = [with_site(day(0, 40_000), False), *(with_site(day(n), True) for n in range(1, 20))]
    steps = list(replay(concatenate(days), 40_000, 1000, make_params(recalibrate=NO_REFITS)))
    assert (steps[0].action, steps[-1].action) == ("keep", "alert")


def test_labels_count_once_though_an_audit_stands_in_for_a_day():
    champion = make_bundle(decisions={"max_error": 0.15, "audit_rate": 0.3})
    days = [day(1), day(2)]
    answer = champion.predict(days[1].logits, ids=days[1].ids)
    early = replace(days[1], labels=np.where(answer.audit | ~answer.accept, days[1].labels, -1))
    bundle = steered(champion, days[0], early)
    step = decide(bundle, production_of(days), make_params(recalibrate=NO_REFITS)).update
    assert step.bundle.steering.controllers["coverage 0.1 all rows"].at_risk == 2000


def test_late_labels_for_old_rows_do_not_outweigh_newer_ones():
    old, today = day(1, 6000, temperature=6), day(2, 3000)
    bundle = steered(make_bundle(), replace(old, labels=old.labels * 0 - 1), today)
    step = decide(
        bundle, production_of([old, today], new=2), make_params(recalibrate=NO_REFITS)
    ).update
    assert step.batch.is_new.sum() == 6000 and abs(step.bundle.steering.correction[0]) < 0.08


SHORT_YEAR = [
    *product(["balanced"], ["none", "abrupt"], WAYS),
    ("rare", "none", "positives first"),
    ("rare", "label shift", "audit"),
    ("rare", "gradual", "all"),
    ("ten classes", "one segment", "random"),
    ("ten classes", "label shift", "escalated"),
]


@pytest.mark.parametrize(
    ("problem", "shift", "way", "weeks"),
    [("balanced", "abrupt", "audit", 6), *(at_release(*cell, 16) for cell in SHORT_YEAR)],
)
def test_the_loop_is_never_worse_than_leaving_the_bundle_alone(problem, shift, way, weeks):
    cell = Cell(problem, shift, way, weeks=weeks)
    result = cell.run(fit={"methods": {"vector": {}}}, conformal={"score": "lac"})
    assert cell.faults(result) == []
    assert bool(result.steps) == WAYS[way].are_usable


def test_the_year_would_catch_a_loop_that_trusted_biased_labels(monkeypatch):
    monkeypatch.setitem(
        WAYS, "gullible", WAYS["positives first"]._replace(monitor={"labels": "fair"})
    )
    cell = Cell("rare", "none", "gullible", weeks=4)
    assert "NLL" in cell.faults(cell.run(fit={"methods": {"platt": {}}}))


@needs_real_data
@pytest.mark.parametrize(
    ("name", "nll", "accepted"), [("electricity", 0.54, 0.12), ("bank", 0.362, 0.55)]
)
@pytest.mark.release
def test_the_promises_hold_on_a_real_stream(name, nll, accepted):
    rows = read_predictions(REAL_DATA / "streams" / f"{name}.parquet")
    params = Params(decisions={"max_error": 0.1}, recalibrate={"steer": True})
    result = Backtest.of(list(replay(rows, 3000, 250, params)), 3000).as_data()
    coverage = [window["coverage"] for window in result["windows"]]
    assert result["policy_nll"] <= nll and result["coverage"] >= 0.895
    assert np.convolve(coverage, np.ones(4) / 4, "valid").min() >= 0.82
    assert result["accepted"] >= accepted and result["accepted_error"] <= 0.105
