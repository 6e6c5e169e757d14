"""Promises are one type, and every part of the product tests all of them in every scope."""

import copy
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import betabinom, binomtest

import calibrant
from calibrant.engine.gate.gate import Champion, judge
from calibrant.model.promises import significance
from calibrant.model.promises.accepted_error import AcceptedError
from calibrant.model.promises.action_promises import Recall
from calibrant.model.promises.base import PromiseTest, Scope, State, Tally
from calibrant.model.promises.controller import ControllerState
from calibrant.model.promises.coverage import Coverage
from tests.synthetic import CLASSES, as_rows, make_params, overconfident

SETTINGS = {"methods": ["temperature"], "score": "lac", "max_error": 0.15, "classes": CLASSES}


def sites(rows):
    return np.where(np.arange(rows) % 20 == 0, "small", "large")


@pytest.fixture(scope="module")
def bundle():
    return calibrant.fit(
        *overconfident(20_000, 3), segments=sites(20_000), per="site", alpha=[0.1, 0.05], **SETTINGS
    )


def result_of(promise, failures, rows):
    everyone = np.ones(rows, bool)
    return PromiseTest.of(promise, Tally(everyone, np.arange(rows) < failures, everyone), everyone)


def test_a_bundle_lists_each_promise_in_each_scope(bundle):
    scopes = ["all rows", "site large", "site small"]
    assert [(one.name, one.limit, str(one.scope)) for one in bundle.promises] == [
        *(("coverage", alpha, scope) for alpha in (0.1, 0.05) for scope in scopes),
        ("accepted_error", 0.15, "all rows"),
        ("false_alarm_rate", 0.01, "all rows"),
    ]


@pytest.mark.filterwarnings("ignore::calibrant.CalibrantWarning")
def test_no_promise_is_listed_that_has_no_threshold_behind_it():
    logits, labels = overconfident(1000, 3, bias=np.array([0, 0, 0]))
    rare = (labels != 2) | (np.arange(1000) < 30)
    fitted = calibrant.fit(
        calibrant.core.numerics.softmax(logits[rare]),
        labels[rare],
        "probabilities",
        per="class",
        **SETTINGS,
    )
    assert [one.scope.name for one in fitted.promises] == ["", "spam", "ham", ""]


def test_p_values_and_intervals_match_scipy():
    expected = binomtest(31, 1000, 0.02, alternative="greater")
    result = result_of(AcceptedError(0.02), 31, 1000)
    assert result.p_value == pytest.approx(expected.pvalue)
    assert result.rate[1:] == pytest.approx(tuple(binomtest(31, 1000).proportion_ci()))
    # The threshold is the 90th of 99 scores, so the share that it misses is Beta(10, 90).
    sets = result_of(Coverage(0.1, Scope(), held_rows=99, own_rows=99), 150, 1000)
    assert sets.p_value == pytest.approx(betabinom(1000, 10, 90).sf(149))
    record = sets.as_data()
    assert record["low"] < record["observed"] == 0.85 < record["high"] < record["target"] == 0.9


@pytest.mark.parametrize(
    ("failures", "rows", "state"),
    [
        (20, 1000, "kept"),
        (40, 1000, "broken"),
        (31, 1000, "unknown"),
        (0, 50, "unknown"),
        (0, 0, "unknown"),
    ],
)
def test_kept_takes_evidence_as_broken_does(failures, rows, state):
    assert result_of(AcceptedError(0.02), failures, rows).state == state


@given(st.integers(0, 60), st.integers(1, 20), st.sampled_from([0.025, 0.005, 0.002, 0.00001]))
def test_a_test_is_broken_just_when_scipy_finds_it_significant_at_its_level(
    failures, scopes, level
):
    test = replace(result_of(AcceptedError(0.02), failures, 1000), scopes=scopes).at_level(level)
    expected = binomtest(failures, 1000, 0.02, alternative="greater").pvalue < level / scopes
    assert test.is_broken == (test.state is State.BROKEN) == expected
    assert test.as_data()["state"] == test.state


def test_the_gate_refuses_at_exactly_its_level():
    one_in_a_thousand = PromiseTest(AcceptedError(0.001), 1, 1, p_value=0.001, price=1)
    assert one_in_a_thousand.at_level(significance.GATE).is_broken
    assert not one_in_a_thousand.at_level(0.001).is_broken


def test_a_shortfall_need_not_break_a_promise_that_few_rows_certified():
    sets = result_of(Coverage(0.1, held_rows=99, own_rows=99), 150, 1000)
    expected = binomtest(150, 1000, 0.1, alternative="greater").pvalue
    assert sets.against_limit().p_value == pytest.approx(expected)
    assert sets.against_limit().is_broken and not sets.is_broken


def test_the_online_result_counts_every_batch():
    promise = AcceptedError(0.02)
    state = ControllerState().after(20, 500, 0.02).after(20, 500, 0.02)
    result = promise.online_result({promise.title: state})
    assert (result.failures, result.at_risk, result.state) == (40, 1000, "broken")
    assert promise.online_result({}) is None
    assert promise.online_result({promise.title: ControllerState()}) is None


def test_titles_are_the_keys_that_saved_bundles_hold():
    promises = Coverage(0.05, Scope("site", "")), AcceptedError(0.02), Recall(0.1, subject="ham")
    assert [promise.title for promise in promises] == [
        "coverage 0.05 site (blank)",
        "accepted_error 0.02 all rows",
        "recall 0.1 ham all rows",
    ]


@pytest.mark.parametrize("fits", [4, pytest.param(40, marks=pytest.mark.release)])
def test_sound_bundles_are_seldom_called_broken_and_mostly_called_kept(fits):
    states = []
    for seed in range(fits):
        fitted = calibrant.fit(*overconfident(4000, 3, seed=seed), per="class", **SETTINGS)
        states += [
            one["state"] for one in fitted.evaluation["promises"] if one["name"] == "coverage"
        ]
    assert states.count(State.BROKEN) <= fits // 20
    assert states[::4].count(State.KEPT) >= 7 * fits // 8


def test_a_violation_in_one_small_scope_is_seen_by_the_report_and_the_monitor(bundle, tmp_path):
    logits, labels = overconfident(6000, 3, seed=1)
    site = sites(6000)
    assert calibrant.monitor(bundle, logits, labels, segments=site).shift is False
    labels = np.where((site == "small") & (np.arange(6000) % 3 == 0), (labels + 1) % 3, labels)
    result = calibrant.evaluate(bundle, logits, labels, segments=site)
    assert {one["scope"] for one in result.promises if one["state"] == "broken"} == {"site small"}
    assert "A promise is broken. In site small" in str(result)
    assert "<b>Broken.</b> <bdi>In site small" in result.write_report(
        tmp_path / "r.html"
    ).read_text("utf-8")
    check = calibrant.monitor(bundle, logits, labels, segments=site)
    assert check.broken and all(
        "in site small" in signal.message.lower() for signal in check.alarms
    )


def test_the_gate_guards_every_scope_and_the_accepted_error(bundle):
    test = replace(as_rows(*overconfident(6000, 3, seed=2)), segments={"site": sites(6000)})

    def verdict(challenger, champion=None):
        baseline = champion and Champion(champion, np.zeros(1, np.uint64))
        passed, reasons, *_ = judge(challenger, baseline, lambda: [test], make_params())
        return passed, reasons[0]

    narrow, careless, idle = (copy.deepcopy(bundle) for _ in range(3))
    narrow.sets.group_thresholds_[1]["small"] *= 0.6
    careless.escalation.threshold_, idle.escalation.threshold_ = 0, np.inf
    assert verdict(bundle)[0]
    assert not verdict(narrow)[0] and "breaks a promise. In site small" in verdict(narrow)[1]
    assert not verdict(careless)[0] and "100.0% of rows are accepted" in verdict(careless)[1]
    assert verdict(bundle, careless)[0] and "restores" in verdict(bundle, careless)[1]
    assert not verdict(idle, careless)[0]  # accepting nothing restores nothing
