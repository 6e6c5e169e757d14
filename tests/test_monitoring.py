from dataclasses import replace

import numpy as np
import pytest
from scipy.stats import chi2_contingency, ks_2samp

from calibrant.config import Params
from calibrant.core.rows import concatenate
from calibrant.evaluation.outcomes import observe
from calibrant.io.predictions.reader import read_predictions
from calibrant.lifecycle import statistics
from calibrant.lifecycle.backtest import replay
from calibrant.lifecycle.backtest_results import Backtest
from calibrant.lifecycle.class_mix import corrected_for_mix
from calibrant.lifecycle.monitor import Monitor
from calibrant.lifecycle.policy import Action, decide
from tests.synthetic import (
    REAL_DATA,
    as_rows,
    make_bundle,
    make_params,
    needs_real_data,
    overconfident,
)

MONITOR = Monitor(Params().monitor)


@pytest.fixture(scope="module")
def bundle():
    return make_bundle(8000)


def fresh(rows, seed=1, **shift):
    return as_rows(*overconfident(rows, 3, seed=seed, **shift), prefix=f"fresh{seed}-")


def summarise(steps, initial):
    return Backtest.of(steps, initial).as_data()


def unlabelled(rows):
    return replace(rows, labels=np.full(len(rows), -1))


def alarms(bundle, rows):
    return {signal.name for signal in MONITOR.check(bundle, observe(bundle, rows)).alarms}


def test_statistics_match_scipy():
    old, new = np.random.default_rng(0).normal([[0], [0.2]], 1, (2, 3000)).round(1)
    distance, p_value = statistics.distributions_differ(old, new[:1000])
    assert distance == pytest.approx(ks_2samp(old, new[:1000]).statistic)
    assert 1 <= p_value / ks_2samp(old, new[:1000]).pvalue < 2
    counts = np.array([[50, 30, 20], [35, 35, 30]])
    expected = chi2_contingency(counts, lambda_="log-likelihood").pvalue
    assert statistics.shares_differ(*counts) == pytest.approx((0.15, expected))


def lives_with_a_false_alarm(monitor, lives):
    """Each life is a new bundle and ten checks of rows that have not shifted."""
    count = 0
    for life in range(lives):
        bundle = make_bundle(
            1000, seed=life, fit={"methods": {"temperature": {}}}, decisions={"max_error": 0.4}
        )
        outcomes = observe(bundle, fresh(3000, seed=1000 + life))
        count += any(monitor.check(bundle, outcomes[check::10]).alarms for check in range(10))
    return count


def test_false_alarms_over_repeated_checks_stay_within_the_stated_rate():
    """With no least effect, significance alone has to hold the rate."""
    strict = {"false_alarm_rate": 0.1, "checks": 10, "min_shift": 0, "min_harm": 0}
    lax = strict | {"false_alarm_rate": 0.9, "checks": 1}
    assert lives_with_a_false_alarm(Monitor(Params().monitor.model_copy(update=strict)), 100) <= 10
    assert lives_with_a_false_alarm(Monitor(Params().monitor.model_copy(update=lax)), 10) > 5


def test_a_trifling_shift_does_not_alarm_however_many_rows_show_it(bundle):
    check = MONITOR.check(bundle, observe(bundle, fresh(1_000_000, temperature=2.7)))
    assert any(signal.p_value < check.level for signal in check.drift)
    assert check.status == "no shift"


def test_too_few_rows_are_not_enough_data(bundle):
    check = MONITOR.check(bundle, observe(bundle, fresh(50, spread=0.3)))
    assert (check.status, check.as_data()["shift"]) == ("not enough data", None)
    assert decide(check, 10_000, 500) is Action.WAIT


def test_harder_rows_are_seen_without_labels(bundle):
    seen = alarms(bundle, unlabelled(fresh(1000, spread=1)))
    assert seen == {"confidence", "logit_gap", "energy", "set_size", "estimated_accuracy"}


def test_wrong_labels_break_every_promise_and_move_nothing_else(bundle):
    rows = fresh(1000)
    rows = replace(rows, labels=np.where(np.arange(1000) % 3, rows.labels, 0))
    assert alarms(bundle, rows) == {"calibration", "coverage", "accepted_error"}
    assert alarms(bundle, unlabelled(rows)) == set()


def test_the_policy_refits_only_on_labels_from_after_the_shift(bundle):
    old, shifted = (observe(bundle, fresh(1000, spread=spread)) for spread in (2, 1))
    assert decide(MONITOR.check(bundle, old), 1000, 500) is Action.KEEP
    assert decide(MONITOR.check(bundle, shifted), 1000, 500) is Action.REFIT
    assert decide(MONITOR.check(bundle, shifted), 499, 500) is Action.ALERT
    assert decide(MONITOR.check(bundle, shifted, labelled=old), 1000, 500) is Action.ALERT


def test_only_a_shift_in_the_class_mix_is_corrected_without_labels(bundle):
    rows = fresh(6000)
    skewed = rows[(rows.labels == 0) | (np.arange(6000) % 5 == 0)]
    assert "class_mix" in alarms(bundle, unlabelled(skewed))
    corrected = corrected_for_mix(bundle, unlabelled(skewed), Params())
    assert corrected.class_prior == pytest.approx([5 / 7, 1 / 7, 1 / 7], abs=0.04)
    before, after = (observe(b, skewed) for b in (bundle, corrected))
    assert after.nll.mean() < 0.85 * before.nll.mean()
    assert "need new labels" in corrected.notes[-1]
    assert alarms(corrected, skewed) == set()

    blurred = fresh(6000, spread=0.8, bias=np.array([-0.7, 0, 0]))
    assert corrected_for_mix(bundle, unlabelled(blurred), Params()) is None


def test_the_backtest_refits_after_a_shift_and_never_looks_ahead():
    steady = fresh(5000, seed=1)
    rows = concatenate([steady, fresh(4000, seed=2, temperature=7, spread=1)])
    steps = list(replay(rows, 2000, 1000, make_params()))
    result = summarise(steps, 2000)
    assert [step.action for step in steps[:4]] == [Action.KEEP] * 3 + [Action.REFIT]
    assert result["windows"][3]["policy_nll"] == result["windows"][3]["frozen_nll"]
    assert result["windows"][-1]["policy_nll"] < 0.8 * result["windows"][-1]["frozen_nll"]
    assert (
        summarise(list(replay(steady, 2000, 1000, make_params())), 2000)["windows"]
        == result["windows"][:3]
    )


@needs_real_data
def test_a_real_stream():
    rows = read_predictions(REAL_DATA / "streams" / "bank.parquet")
    result = summarise(list(replay(rows, 3000, 1000, Params())), 3000)
    assert result["policy_nll"] < 0.504 - 0.85 * (0.504 - 0.369)  # frozen, and refitted always
    assert result["coverage"] >= 0.88
