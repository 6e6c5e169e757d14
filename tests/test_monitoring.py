from dataclasses import replace

import numpy as np
import pytest
from scipy.stats import binom, chi2_contingency, ks_2samp

import calibrant
from calibrant.adapters.files.predictions.reader import read_predictions
from calibrant.config import Params
from calibrant.core.rows import concatenate
from calibrant.core.statistics import two_sample
from calibrant.engine.evaluate.outcomes import observe
from calibrant.engine.loop.refit import corrected_for_priors
from calibrant.engine.loop.replay import Backtest, labelling, replay
from calibrant.engine.loop.step import Action, check_once, decide
from tests.synthetic import (
    REAL_DATA,
    as_rows,
    draw,
    make_bundle,
    make_params,
    needs_real_data,
    overconfident,
    production_of,
    rare_events,
)


@pytest.fixture(scope="module")
def bundle():
    return make_bundle(8000)


def fresh(rows, seed=1, **shift):
    return as_rows(*overconfident(rows, 3, seed=seed, **shift), prefix=f"fresh{seed}-")


def summarise(steps, initial):
    return Backtest.of(steps, initial).as_data()


def unlabelled(rows):
    return replace(rows, labels=np.full(len(rows), -1))


def checked(bundle, rows, **settings):
    params = Params()
    monitor = params.monitor.model_copy(update=settings)
    params = params.model_copy(update={"monitor": monitor})
    return check_once(bundle, lambda: [rows], params, now=1.7e9)


def action(bundle, rows, **settings):
    return decide(bundle, production_of([rows]), Params(recalibrate=settings)).action


def alarms(bundle, rows):
    return {signal.name for signal in checked(bundle, rows).alarms}


def test_statistics_match_scipy():
    old, new = np.random.default_rng(0).normal([[0], [0.2]], 1, (2, 3000)).round(1)
    distance, p_value = two_sample.ks_test(old, new[:1000])
    assert distance == pytest.approx(ks_2samp(old, new[:1000]).statistic)
    assert 1 <= p_value / ks_2samp(old, new[:1000]).pvalue < 2
    counts = np.array([[50, 30, 20], [35, 35, 30]])
    expected = chi2_contingency(counts, lambda_="log-likelihood").pvalue
    assert two_sample.g_test(*counts) == pytest.approx((0.15, expected))


def lives_with_a_false_alarm(settings, lives):
    """Each life is a new bundle and ten checks of rows that have not shifted."""
    count = 0
    for life in range(lives):
        bundle = make_bundle(
            1000, seed=life, fit={"methods": {"temperature": {}}}, decisions={"max_error": 0.4}
        )
        rows = fresh(4000, seed=1000 + life)
        rows = replace(
            rows,
            labels=np.where(np.arange(4000) < 2500, rows.labels, -1),
            segments={"site": (np.arange(4000) // 10 % 4).astype(str)},
        )
        checks = (checked(bundle, rows[check::10], **settings) for check in range(10))
        count += any(check.alarms or check.labels_are_at_fault for check in checks)
    return count


@pytest.mark.parametrize(
    ("lives", "lax_lives"), [(3, 1), pytest.param(100, 10, marks=pytest.mark.release)]
)
def test_false_alarms_over_repeated_checks_stay_within_the_stated_rate(lives, lax_lives):
    """With no least effect, significance alone has to hold the rate."""
    strict = {"false_alarm_rate": 0.1, "checks": 10, "min_shift": 0, "min_harm": 0}
    lax = strict | {"false_alarm_rate": 0.9, "checks": 1}
    assert lives_with_a_false_alarm(strict, lives) <= lives / 10
    assert lives_with_a_false_alarm(lax, lax_lives) > lax_lives / 2


@pytest.mark.parametrize("rows", [30_000, pytest.param(1_000_000, marks=pytest.mark.release)])
def test_a_negligible_shift_does_not_alarm_however_many_rows_show_it(bundle, rows):
    check = checked(bundle, fresh(rows, temperature=2.7))
    assert any(signal.p_value < check.level for signal in check.drift)
    assert check.status == "no shift"


def test_too_few_rows_are_not_enough_data(bundle):
    check = checked(bundle, fresh(50, spread=0.3))
    assert (check.status, check.as_data()["shift"]) == ("not enough data", None)
    assert action(bundle, fresh(50, spread=0.3)) is Action.WAIT


def test_harder_rows_are_seen_without_labels(bundle):
    seen = alarms(bundle, unlabelled(fresh(1000, spread=1)))
    assert seen >= {"confidence", "logit_gap", "energy", "set_size", "estimated_accuracy"}
    assert "action_share" in seen and "class_mix" not in seen


def test_wrong_labels_break_every_promise_and_move_nothing_else(bundle):
    rows = fresh(1000)
    rows = replace(rows, labels=np.where(np.arange(1000) % 3, rows.labels, 0))
    assert alarms(bundle, rows) == {
        "calibration",
        "calibration_in_class",
        "coverage",
        "accepted_error",
    }
    assert alarms(bundle, unlabelled(rows)) == set()


def test_only_degradation_leads_to_a_refit(bundle):
    degraded, easier = fresh(1000, temperature=6), fresh(1000, spread=4)
    assert (action(bundle, fresh(1000)), action(bundle, degraded)) == (Action.KEEP, Action.REFIT)
    assert action(bundle, degraded, min_labels=1001) is Action.ALERT
    for rows, harm, wanted in (
        (easier, False, Action.KEEP),
        (unlabelled(easier), None, Action.ALERT),
    ):
        found = checked(bundle, rows).as_data()
        assert (found["shift"], found["harm"], action(bundle, rows)) == (True, harm, wanted)


@pytest.mark.parametrize("seeds", [[0], pytest.param([1, 2], marks=pytest.mark.release)])
def test_a_rare_event_that_doubles_alarms(seeds):
    def one_percent(rows, seed, factor=1):
        odds, _, chance = rare_events(rows, seed)
        return odds, 1 * (np.random.default_rng(seed + 99).random(rows) < factor * chance / 2)

    for seed in seeds:
        bundle = calibrant.fit(*one_percent(20_000, seed), methods=["platt"])
        assert not calibrant.monitor(bundle, *one_percent(100_000, 10 + seed)).shift
        doubled = calibrant.monitor(bundle, *one_percent(100_000, 10 + seed, factor=2))
        assert "event_rate" in {signal.name for signal in doubled.alarms}


@pytest.mark.parametrize("per", ["class", "site", None])
def test_degradation_in_two_percent_of_rows_is_named(per):
    def rows(count, seed, is_degraded):
        logits, labels = overconfident(count, 3, seed=seed)
        kept = (labels != 2) | (np.arange(count) % 25 == 0) | (per != "class")
        logits, labels = logits[kept], labels[kept]
        sites = np.where(np.arange(len(labels)) % 50, "main", "isle")
        small = labels == 2 if per == "class" else sites == "isle"
        logits[small & is_degraded] = np.roll(logits[small & is_degraded], 1, axis=1)
        return {"scores": logits, "labels": labels, "segments": {"site": sites}}

    bundle = calibrant.fit(**rows(40_000, 0, False), per=per, methods=["vector"], score="lac")
    assert not calibrant.monitor(bundle, **rows(6000, 1, False)).shift
    check = calibrant.monitor(bundle, **rows(6000, 1, True))
    wanted = {"class": "In class 2: sets", "site": "In site isle: sets", None: "in site isle"}
    assert check.broken and wanted[per] in str(check)


def test_degradation_in_a_cluster_is_named():
    logits, labels = overconfident(16_000, 3)
    features = np.eye(3)[np.arange(16_000) % 3] + np.random.default_rng(0).normal(
        0, 0.05, (16_000, 3)
    )
    bundle = calibrant.fit(
        logits[:8000], labels[:8000], features=features[:8000], clusters=3, methods=["temperature"]
    )
    labels = np.where(np.arange(16_000) % 6, labels, 0)
    [cluster] = bundle.clustering.predict(np.eye(3)[:1])
    check = calibrant.monitor(bundle, logits[8000:], labels[8000:], features=features[8000:])
    assert f"rows in cluster {cluster}," in str(check)


@pytest.mark.parametrize(("error", "alarm"), [(0.025, True), (0.0225, False)])
def test_a_promise_that_is_broken_by_little_is_still_reported(error, alarm):
    bundle = make_bundle(40_000, decisions={"max_error": 0.02})
    rows = fresh(100_000, spread=8)
    answer = bundle.predict(rows.logits)
    is_wrong = np.cumsum(answer.accept) % 400 < 400 * error
    rows = replace(rows, labels=np.where(answer.accept, (answer.label + is_wrong) % 3, rows.labels))
    check = checked(bundle, rows)
    assert ("accepted_error" in {signal.name for signal in check.alarms}) == alarm
    assert "of those are wrong (limit 2%)" in str(check)
    assert {one["name"]: one["state"] for one in check.promises}["accepted_error"] == "broken"


def test_a_check_has_one_state_for_each_promise_at_the_monitors_level():
    bundle, rows = make_bundle(decisions={"max_error": 0.1}), fresh(4000, spread=8)
    answer = bundle.predict(rows.logits)
    accepted = int(answer.accept.sum())
    errors = binom.isf(0.001, accepted, 0.1)  # significant in a report, but not among 100 checks
    is_wrong = np.cumsum(answer.accept) <= errors
    rows = replace(rows, labels=np.where(answer.accept, (answer.label + is_wrong) % 3, rows.labels))
    for checks, state in ((100, "unknown"), (1, "broken")):
        check = checked(bundle, rows, checks=checks)
        assert [test.state for test in check.audits] == [one["state"] for one in check.promises]
        assert {one["name"]: one["state"] for one in check.promises}["accepted_error"] == state


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("score", ["auto", "aps"])
def test_rounding_a_trees_few_scores_is_no_shift(seed, score):
    random = np.random.default_rng(seed)
    leaves = random.uniform(0.01, 0.95, 6)
    chances = random.choice(leaves, 12_000)
    labels = draw(np.column_stack([1 - chances, chances]), random)
    bundle = calibrant.fit(
        chances[:6000], labels[:6000], kind="probabilities", score=score, methods=["platt"]
    )
    assert calibrant.monitor(bundle, chances[6000:].round(6), labels[6000:]).status == "no shift"


@pytest.mark.parametrize(
    ("late", "days"),
    [(0, 16), *(pytest.param(late, 42, marks=pytest.mark.release) for late in (0, 2))],
)
def test_a_harmless_weekly_cycle_asks_for_nothing(late, days):
    def day(number):
        """Weekends are easier, and every promise holds on both kinds of day."""
        return fresh(500, seed=100 + number, spread=3.5 if number % 7 > 4 else 2)

    rows = concatenate([fresh(4000), *map(day, range(days))])
    steps = list(replay(rows, 4000, 500, make_params(), labelling(late)))
    assert Action.REFIT not in {step.action for step in steps}
    assert {step.action for step in steps[14:]} == {Action.KEEP}


def test_only_a_label_shift_is_corrected_without_labels(bundle):
    rows = fresh(6000)
    skewed = rows[(rows.labels == 0) | (np.arange(6000) % 5 == 0)]
    assert "class_mix" in alarms(bundle, unlabelled(skewed))
    corrected = corrected_for_priors(bundle, unlabelled(skewed), Params())
    assert corrected.class_prior == pytest.approx([5 / 7, 1 / 7, 1 / 7], abs=0.04)
    before, after = (observe(b, skewed) for b in (bundle, corrected))
    assert after.nll.mean() < 0.85 * before.nll.mean()
    assert "need new labels" in corrected.notes[-1]
    assert alarms(corrected, skewed) == set()

    blurred = fresh(6000, spread=0.8, bias=np.array([-0.7, 0, 0]))
    assert corrected_for_priors(bundle, unlabelled(blurred), Params()) is None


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
@pytest.mark.release
def test_a_real_stream():
    rows = read_predictions(REAL_DATA / "streams" / "bank.parquet")
    result = summarise(list(replay(rows, 3000, 1000, Params())), 3000)
    assert result["policy_nll"] < 0.504 - 0.85 * (0.504 - 0.369)  # frozen, and refitted always
    assert result["coverage"] >= 0.88
