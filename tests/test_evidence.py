"""The promises hold with groups, sampling weights and few labels, where the truth is known."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import expit, softmax

import calibrant
from calibrant import CalibrantWarning, metrics
from calibrant.core.statistics.sampling import Sampling
from calibrant.engine.fit.bundling import conformalize
from tests.synthetic import REAL_DATA, as_rows, make_params, needs_real_data, overconfident

pytestmark = pytest.mark.filterwarnings("ignore::calibrant.CalibrantWarning")

DRAWS = 80
ALLOWED = 0.1 + 2 * np.sqrt(0.1 * 0.9 / DRAWS)  # of draws, for promises with 90% confidence
UNTUNED = {"score": "lac", "tune": False}
TARGETS = {"min_recall": 0.8, "min_precision": 0.7, "max_error": 0.08}


def true_log_odds(rows, random):
    return random.normal(-2, 2.5, rows)


def scored(odds, labels, **columns):
    """An overconfident model's scores for rows with these true log-odds."""
    return as_rows(np.column_stack([0 * odds, 1.5 * odds]), labels.astype(int), **columns)


def independent(random, rows=1500):
    odds = true_log_odds(rows, random)
    return scored(odds, random.random(rows) < expit(odds))


def few(random):
    return independent(random, 200)


def near_copies(random, groups=500):
    odds = true_log_odds(groups, random)
    labels, group = random.random(groups) < expit(odds), np.arange(groups)
    group = np.repeat(group, random.integers(5, 20, groups))
    names = (group + random.integers(2**40)).astype(str)
    return scored(odds[group] + random.normal(0, 0.01, len(group)), labels[group], groups=names)


def thinned_negatives(random):
    rows = independent(random, 6000)
    rows = rows[(rows.labels == 1) | (random.random(len(rows)) < 0.1)]
    schema = replace(rows.schema, weight_kind="sampling")
    return replace(rows, schema=schema, weights=np.where(rows.labels == 1, 1.0, 10.0))


def thinned_near_copies(random):
    rows = near_copies(random, 1200)
    names, group = np.unique(rows.groups, return_inverse=True)
    rows = rows[(rows.labels == 1) | (random.random(len(names)) < 1 / 3)[group]]
    schema = replace(rows.schema, weight_kind="sampling")
    return replace(rows, schema=schema, weights=np.where(rows.labels == 1, 1.0, 3.0))


def certified(fit, held, params):
    calibrator = calibrant.make_calibrator("platt").fit(
        fit.logits, fit.labels, sample_weight=fit.counts
    )
    return conformalize(calibrator, None, fit, held, params)


def simulate(draw, count=DRAWS, **decisions):
    """Each bundle's true recall, precision, error and coverage, and its efficiency."""
    odds = true_log_odds(10_000, np.random.default_rng(0))
    chance, logits = expit(odds), scored(odds, odds > 0).logits
    params = make_params(conformal=UNTUNED, decisions=TARGETS | decisions)
    found = []
    for seed in range(1, count + 1):
        random = np.random.default_rng(seed)
        answer = certified(draw(random), draw(random), params).predict(logits)
        flagged, wrong = answer.action == "1", np.where(answer.label == 1, 1 - chance, chance)
        found.append(
            {
                "recall": chance[answer.action != "0"].sum() / chance.sum(),
                "precision": chance[flagged].mean() if flagged.any() else 1,
                "error": wrong[answer.accept].mean() if answer.accept.any() else 0,
                "coverage": np.mean(answer.sets[:, 1] * chance + answer.sets[:, 0] * (1 - chance)),
                "passed": np.mean(answer.action == "0"),
                "flagged": flagged.mean(),
                "accepted": answer.accept.mean(),
            }
        )
    return {name: np.array([one[name] for one in found]) for name in found[0]}


def violation_rates(found):
    """The share of draws in which each promise failed."""
    return (
        np.mean(found["recall"] < TARGETS["min_recall"]),
        np.mean(found["precision"] < TARGETS["min_precision"]),
        np.mean(found["error"] > TARGETS["max_error"]),
    )


@pytest.mark.parametrize(
    "draw", [independent, few, near_copies, thinned_negatives, thinned_near_copies]
)
@pytest.mark.release
def test_each_promise_holds_as_often_as_stated_and_is_efficient(draw):
    assert_valid_and_efficient(simulate(draw))


def test_each_promise_holds_in_a_short_simulation_with_groups_and_weights():
    assert_valid_and_efficient(simulate(thinned_near_copies, 12))


def assert_valid_and_efficient(found):
    assert max(violation_rates(found)) <= ALLOWED
    assert 0.895 < found["coverage"].mean() < 0.92
    assert found["passed"].mean() > 0.6 and found["accepted"].mean() > 0.5
    assert found["flagged"].mean() > 0.08


@pytest.mark.release
def test_the_promises_hold_when_they_bound_a_costed_rule():
    found = simulate(independent, costs={"miss": 1.5, "false_alarm": 1, "review": 0.6})
    assert max(violation_rates(found)) <= ALLOWED
    assert found["recall"].mean() < 0.87  # so it is the promise, and not the costs, that binds


def test_a_promise_of_recall_overrides_a_costed_rule():
    found = simulate(independent, 6, costs={"miss": 1.5, "false_alarm": 1, "review": 0.6})
    assert TARGETS["min_recall"] < found["recall"].mean() < 0.87


@pytest.mark.release
def test_counting_copies_as_rows_is_caught():
    found = simulate(lambda random: replace(near_copies(random, 200), groups=None), 50)
    assert min(violation_rates(found)) > ALLOWED


def test_ignoring_sampling_weights_is_caught():
    found = simulate(lambda random: replace(thinned_negatives(random), weights=None), 10)
    assert violation_rates(found)[1] == 1


def test_the_scale_of_sampling_weights_changes_nothing():
    rows = thinned_negatives(np.random.default_rng(0))
    one, other = (
        calibrant.fit(
            rows.logits,
            rows.labels,
            sample_weight=rows.weights * scale,
            weight_kind="sampling",
            methods=["temperature", "platt"],
            ids=rows.ids,
            **TARGETS,
        )
        for scale in (1, 50)
    )
    answers = [bundle.predict(rows.logits) for bundle in (one, other)]
    assert answers[0].probabilities == pytest.approx(answers[1].probabilities, abs=1e-6)
    for output in ("action", "accept", "sets"):
        assert np.array_equal(*(getattr(answer, output) for answer in answers))
    for name in ("event_rate_low", "slope_margin", "ece_floor"):
        figures = [bundle.evaluation["calibrated"][name] for bundle in (one, other)]
        assert figures[0] == pytest.approx(figures[1], rel=1e-3)
    assert "test rows, weighted" in str(one)


def test_weights_that_are_left_as_counts_raise_a_warning():
    rows = thinned_negatives(np.random.default_rng(0))
    with pytest.warns(CalibrantWarning, match="taken as counts.*weight_kind"):
        calibrant.fit(rows.logits, rows.labels, sample_weight=rows.weights, methods=["platt"])


@settings(derandomize=True, max_examples=40, deadline=None)
@given(st.lists(st.booleans(), min_size=1, max_size=40), st.integers(1, 9), st.floats(0.01, 100))
def test_copies_and_equal_weights_have_the_effective_size_of_the_distinct_rows(
    failures, copies, weight
):
    failed, groups = np.repeat(failures, copies), np.repeat(np.arange(len(failures)), copies)
    sampling = Sampling(np.full(len(failed), weight), groups)
    counts = sampling.counts(np.ones(len(failed), bool), failed)
    assert counts == pytest.approx((sum(failures), len(failures)))


def test_intervals_widen_for_groups_of_copies():
    logits, labels = overconfident(200, temperature=1)
    probabilities, group = np.exp(logits) / np.exp(logits).sum(1, keepdims=True), np.arange(200)
    group = group.repeat(25)
    plain = metrics.interval(metrics.accuracy, probabilities, labels)
    grouped = metrics.interval(metrics.accuracy, probabilities[group], labels[group], groups=group)
    assert grouped.high - grouped.low == pytest.approx(plain.high - plain.low, rel=0.25)


def test_folds_by_group_do_not_reward_learning_the_copies():
    logits, labels = overconfident(150, 2, temperature=1)
    group = np.arange(150).repeat(25)
    auto = calibrant.make_calibrator("auto", methods=["identity", "isotonic"])
    by_row = auto.fit(logits[group], labels[group]).predict_proba(logits)
    by_group = auto.fit(logits[group], labels[group], groups=group).predict_proba(logits)
    truth = expit(logits[:, 1] - logits[:, 0])
    assert np.abs(by_group[:, 1] - truth).mean() < np.abs(by_row[:, 1] - truth).mean() / 2


def test_few_labels_all_reach_the_bundle_and_the_figures():
    bundle = calibrant.fit(*overconfident(300), methods=["temperature"], max_error=0.2)
    figures = bundle.evaluation
    assert figures["counting"]["cross_fitted"] and figures["calibrated"]["rows"] == 300
    assert figures["bundle"]["conformal_rows"] == pytest.approx(100, abs=25)


def test_a_limit_out_of_reach_says_how_many_labels_it_would_take():
    logits, labels = overconfident(5000, 2, spread=8)
    with pytest.warns(CalibrantWarning, match=r"about [\d,]+ labels") as caught:
        calibrant.fit(logits[:150], labels[:150], methods=["temperature"], max_error=0.01)
    [text] = [str(one.message) for one in caught if " labels" in str(one.message)][:1]
    needed = int(text.split("about ")[-1].split(" labels")[0].replace(",", ""))
    assert 230 <= needed < 2000  # 0.99 ** 230 < 0.1
    enough = calibrant.fit(
        logits[:needed], labels[:needed], methods=["temperature"], max_error=0.01
    )
    assert enough.predict(logits).accept.mean() > 0.3


@needs_real_data
@pytest.mark.release
def test_300_labels_accept_nearly_what_exact_tests_on_all_of_them_do():
    from benchmarks.decisions import exact_tests

    data, ours, exact = np.load(REAL_DATA / "logits/cifar10_resnet20.npz"), [], []
    fit, test = (
        softmax(data[f"{part}_logits"] * np.float64(1), axis=1).max(axis=1)
        for part in ("fit", "test")
    )
    for rows in np.arange(3000).reshape(10, 300):
        logits, labels = data["fit_logits"][rows], data["fit_labels"][rows]
        bundle = calibrant.fit(logits, labels, methods=["temperature"], max_error=0.05)
        ours.append(bundle.predict(data["test_logits"]).accept.mean())
        exact.append(np.mean(test >= exact_tests(fit[rows], logits.argmax(1) != labels)))
    assert np.mean(ours) >= 0.9 * np.mean(exact) > 0.5


@pytest.mark.release
def test_recall_allows_for_heavy_rows_of_a_rare_class_that_were_not_drawn():
    def low_scores_thinned(random):
        odds = random.normal(-5.15, 1.7, 3000)
        weights = np.where(odds < -4.6, 20.0, 1.0)
        rows = scored(odds, random.random(3000) < expit(odds), weights=weights)
        rows = replace(rows, schema=replace(rows.schema, weight_kind="sampling"))
        return rows[random.random(3000) * weights < 1]

    odds = np.random.default_rng(0).normal(-5.15, 1.7, 5000)
    params = make_params(conformal=UNTUNED, decisions={"min_recall": 0.9})
    recalls = []
    for seed in range(40):
        random = np.random.default_rng(seed)
        bundle = certified(low_scores_thinned(random), low_scores_thinned(random), params)
        flagged = bundle.predict(scored(odds, odds > 0).logits).action == "1"
        recalls.append(np.average(flagged, weights=expit(odds)))
    assert np.mean(np.array(recalls) < 0.9) <= ALLOWED


def test_rows_of_no_sampling_weight_are_no_evidence():
    logits, labels = overconfident(5000)
    weights = 1.0 * (np.arange(5000) < 300)
    usual = {"methods": ["temperature"], "weight_kind": "sampling"}
    bundle = calibrant.fit(logits, labels, sample_weight=weights, **usual)
    assert bundle.evaluation["calibrated"]["rows"] == 300


def test_one_group_that_outweighs_the_rest_is_named():
    groups = np.where(np.arange(3000) < 1200, "unknown", (np.arange(3000) // 3).astype(str))
    with pytest.warns(CalibrantWarning, match="The largest is 'unknown', with 1,200 rows"):
        calibrant.fit(*overconfident(3000), groups=groups, methods=["temperature"])


def test_the_monitor_does_not_mistake_copies_for_drift_and_still_detects_it():
    rows = near_copies(np.random.default_rng(0), 3000)
    bundle = calibrant.fit(rows.logits, rows.labels, groups=rows.groups, methods=["platt"])
    windows = [near_copies(np.random.default_rng(seed), 80) for seed in range(1, 16)]
    checks = [calibrant.monitor(bundle, w.logits, w.labels, groups=w.groups) for w in windows]
    assert [check.shift for check in checks] == [False] * 15
    moved = near_copies(np.random.default_rng(99), 400)
    assert calibrant.monitor(bundle, moved.logits * 3, groups=moved.groups).shift


def test_with_few_labels_the_rule_on_calibrated_confidence_stays_valid_by_itself():
    logits, labels = overconfident(600, 2, spread=6)
    bundle = calibrant.fit(logits, labels, methods=["platt"], max_error=0.05)
    logits, labels = overconfident(20_000, 2, spread=6, seed=1)
    answer = bundle.predict(logits)
    for accepted in (answer.accept, bundle.escalation.accept(answer.probabilities.copy())):
        assert np.sum((answer.label != labels) & accepted) <= 0.05 * accepted.sum()
    assert answer.accept.mean() > 0.5
