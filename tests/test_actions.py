"""Rare events: the figures for two classes, actions from costs, recall and precision."""

import json

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import expit, softmax
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import average_precision_score, roc_auc_score
from typer.testing import CliRunner

import calibrant
from calibrant import CalibrantWarning, ConfigError, metrics
from calibrant.cli import app
from calibrant.model.promises.actions import Actions
from tests.synthetic import CLASSES, overconfident, rare_events

pytestmark = pytest.mark.filterwarnings("ignore::calibrant.CalibrantWarning")

LOANS = {"classes": ["repaid", "default"], "methods": ["identity", "platt"]}
COSTS = {"miss": 20, "false_alarm": 1}


def fit_loans(rows=20_000, **settings):
    scores, labels, _ = rare_events(rows)
    return calibrant.fit(scores, labels, **LOANS, **settings)


def test_the_cost_is_within_3_percent_of_the_least_possible():
    scores, _, chance = rare_events(100_000, seed=1)
    declined = fit_loans(costs=COSTS).predict(scores).action == "default"
    least = np.minimum(20 * chance, 1 - chance).mean()
    assert np.where(declined, 1 - chance, 20 * chance).mean() < 1.03 * least


def test_recall_flags_at_most_two_fifths_more_than_the_fewest():
    scores, _, chance = rare_events(100_000, seed=1)
    flagged = fit_loans(min_recall=0.9).predict(scores).action == "default"
    fewest = np.mean(np.cumsum(np.sort(chance)[::-1]) < 0.9 * chance.sum())
    assert fewest <= flagged.mean() < 1.4 * fewest


def test_review_takes_the_band_where_it_is_cheapest_and_the_figures_add_up():
    bundle = fit_loans(costs=COSTS | {"review": 0.4})
    scores, labels, _ = rare_events(20_000, seed=1)
    answer = bundle.predict(scores)
    chance = answer.probabilities[:, 1]
    by_hand = np.select([chance < 0.4 / 20, chance > 1 - 0.4], ["repaid", "default"], "review")
    assert answer.action.tolist() == by_hand.tolist()

    result = calibrant.evaluate(bundle, scores, labels)
    paid = np.select([by_hand == "repaid", by_hand == "default"], [20 * labels, 1 - labels], 0.4)
    assert result["costs"]["bundle"] == pytest.approx(paid.mean())
    assert result["costs"]["nothing"] == pytest.approx(20 * labels.mean())
    assert result["costs"]["uncalibrated"] > 1.5 * paid.mean()
    assert [band["action"] for band in result["bands"]] == ["repaid", "review", "default"]
    for band in result["bands"]:
        inside = by_hand == band["action"]
        expected = inside.mean(), labels[inside].mean()
        assert (band["share"], band["event_rate"]) == pytest.approx(expected)


def test_a_rule_that_is_prepared_again_uses_its_new_costs():
    rule, row = Actions(costs={"spam": {"ham": 9}}), np.array([[0.2, 0.5, 0.3]])
    assert rule.prepare(CLASSES, None, np.ones(3) / 3).cheapest(row).tolist() == [2]
    rule.set_params(costs={"review": 0.1})
    assert rule.prepare(CLASSES, None, np.ones(3) / 3).cheapest(row).tolist() == [3]


def test_a_cost_matrix_is_read_as_truth_then_action():
    rule = Actions(costs={"spam": {"ham": 9}}).prepare(CLASSES, None, np.ones(3) / 3)
    # Calling it spam costs 0.8, ham 0.2 * 9 + 0.3, and eggs 0.7.
    assert rule.cheapest(np.array([[0.2, 0.5, 0.3]])).tolist() == [2]


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.integers(0, 999), st.sets(st.integers(0, 2)), st.sets(st.integers(0, 2)), st.booleans())
def test_no_cost_or_other_promise_overrides_a_threshold(seed, recall, precision, has_costs):
    random = np.random.default_rng(seed)
    costs = {a: {b: random.uniform(0, 9) for b in CLASSES if b != a} for a in CLASSES}
    rule = Actions(
        costs=costs | {"review": random.uniform(0, 9)} if has_costs else None,
        min_recall={CLASSES[k]: 0.9 for k in recall} or None,
        min_precision={CLASSES[k]: 0.9 for k in precision} or None,
    ).prepare(CLASSES, None, np.ones(3) / 3)
    rule.recall_thresholds_ = {k: random.random() for k in recall}
    rule.precision_thresholds_ = {k: random.random() for k in precision}
    probabilities = random.dirichlet(np.ones(3), 200)
    scores = dict(enumerate(probabilities.T))
    actions = rule.choose(rule.expected_costs(probabilities, {}), probabilities, scores, scores)
    for k, threshold in rule.recall_thresholds_.items():
        assert set(actions[scores[k] >= threshold]) <= {k, 3}
    for k, threshold in rule.precision_thresholds_.items():
        assert k not in actions[scores[k] < threshold]


def test_a_named_class_among_many_gets_its_promises():
    bundle = calibrant.fit(
        *overconfident(8000, 3),
        classes=CLASSES,
        methods=["temperature"],
        min_recall={"ham": 0.95},
        min_precision={"spam": 0.9},
    )
    logits, labels = overconfident(20_000, 3, seed=1)
    action = bundle.predict(logits).action
    assert 0.94 < np.isin(action[labels == 1], ["ham", "review"]).mean() < 0.98
    assert 0.89 < np.mean(labels[action == "spam"] == 0) < 0.97


def test_recall_out_of_reach_flags_every_row_and_says_what_it_would_take():
    with pytest.warns(CalibrantWarning, match=r"takes 22 independent rows.*about [\d,]+ labels"):
        bundle = fit_loans(500, min_recall=0.9)
    assert set(bundle.predict(rare_events(100)[0]).action) == {"default"}


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ({"costs": COSTS}, "suit two classes"),
        ({"costs": {"spam": {"hma": 2}}}, "hma.*ham"),
        ({"costs": {name: {"approve": 2} for name in CLASSES}}, "each class is an action too"),
        ({"min_recall": 0.9}, "must name its class"),
        ({"min_precision": 90}, "min_precision"),
    ],
)
def test_settings_that_cannot_be_met_are_named(setting, message):
    with pytest.raises(ConfigError, match=message):
        calibrant.fit(*overconfident(2000, 3), classes=CLASSES, methods=["identity"], **setting)


def test_the_command_and_the_saved_bundle_give_the_same_actions(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    scores, labels, _ = rare_events(8000)
    names = np.where(labels, "default", "repaid")
    pd.DataFrame({"prob_default": expit(scores), "label": names}).to_csv("loans.csv", index=False)
    fit = "fit loans.csv -o bundle --method platt --costs miss=20,false_alarm=1 --min-recall 0.9"
    for command in (fit, "predict loans.csv -o answers.csv --model bundle"):
        assert (done := CliRunner().invoke(app, command)).exit_code == 0, done.output
    action = pd.read_csv("answers.csv")["action"]
    assert list(action) == list(
        calibrant.load("bundle").predict(probabilities=expit(scores)).action
    )
    assert np.mean(action[labels == 1] == "default") > 0.9
    done = CliRunner().invoke(app, "evaluate loans.csv --json")
    assert json.loads(done.stdout)["event_rate"] == pytest.approx(labels.mean())


def test_the_figures_for_two_classes_agree_with_scikit_learn():
    scores, labels, _ = rare_events(5000)
    scores, weights = scores.round(1), np.random.default_rng(0).uniform(1, 3, 5000)
    chance = expit(scores)
    assert metrics.average_precision(chance, labels, sample_weight=weights) == pytest.approx(
        average_precision_score(labels, chance, sample_weight=weights)
    )
    line = LogisticRegression(C=1e12, tol=1e-10).fit(scores[:, None], labels)
    assert metrics.calibration_line(chance, labels).slope.estimate == pytest.approx(
        line.coef_[0, 0], 1e-3
    )
    intercept = metrics.calibration_line(chance, labels).intercept.estimate
    assert intercept == pytest.approx(line.intercept_[0], 1e-3)


def test_four_positives_give_an_interval():
    chance, labels = np.linspace(0.01, 0.99, 500), np.isin(np.arange(500), [200, 400, 450, 490])
    interval = metrics.interval(metrics.auc, chance, labels.astype(int))
    assert 0 < interval.low < roc_auc_score(labels, chance) < interval.high <= 1


def test_huge_logits_and_level_curves_keep_their_ranking():
    scores, labels, _ = rare_events(6000)
    bundle = calibrant.fit(100 * scores, labels, methods=["identity"])
    result = calibrant.evaluate(bundle, 100 * scores, labels)
    assert result.uncalibrated["auc"] == pytest.approx(roc_auc_score(labels, scores), abs=1e-4)

    logits, labels = overconfident(5100, 2)
    spline = calibrant.make_calibrator("spline").fit(logits[:100], labels[:100])
    before, after = softmax(logits, axis=1)[100:, 1], spline.predict_proba(logits)[100:, 1]
    assert roc_auc_score(labels[100:], after) > roc_auc_score(labels[100:], before) - 0.001


def test_an_action_can_be_compared_with_the_label_as_it_was_given():
    scores, labels, _ = rare_events(8000)
    action = calibrant.fit(scores, labels, methods=["platt"], costs=COSTS).predict(scores).action
    flagged = np.array(action.tolist()) == "1"
    assert flagged.any() and (action == 1).tolist() == (action != 0).tolist() == flagged.tolist()
    assert np.mean(action == labels) == np.mean(flagged == labels)


def test_of_two_common_classes_the_positive_must_be_named():
    logits, labels = overconfident(2000, 2)
    usual = {"classes": ["stay", "churn"], "methods": ["identity"], "costs": COSTS}
    with pytest.raises(ConfigError, match="neither 'stay' nor 'churn' is rare"):
        calibrant.fit(logits, labels, **usual)
    action = calibrant.fit(logits, labels, positive="stay", **usual).predict(logits).action
    assert np.mean(action == "stay") > 0.6


def test_recall_follows_the_calibrator_when_the_scores_run_backwards():
    scores, labels, _ = rare_events(20_000)
    bundle = calibrant.fit(-scores, labels, methods=["platt"], min_recall=0.8)
    assert np.mean(bundle.predict(-scores).action == 1) < 0.5


def test_a_precision_out_of_reach_is_in_the_verdict():
    figures = fit_loans(costs=COSTS, min_precision=0.95).evaluation
    assert figures["verdict"]["trust"] == "in part"
    assert "out of reach, so no row is flagged" in figures["findings"][0]["text"]
    assert fit_loans(costs=COSTS, min_precision=0.05).evaluation["verdict"]["trust"] == "yes"


def test_probabilities_that_were_rounded_to_zero_are_queried():
    _, labels, chance = rare_events(20_000)
    with pytest.warns(CalibrantWarning, match="a probability of 0, yet"):
        calibrant.fit(chance.round(2), labels, "probabilities", methods=["platt"])


def test_a_class_too_rare_for_its_own_threshold_does_not_sink_the_coverage_of_all():
    scores, labels, _ = rare_events(4000)
    new_scores, new_labels, _ = rare_events(50_000, seed=1)
    fit, new = (np.column_stack([0 * s, (s - 2) / 0.8]) for s in (scores, new_scores))
    sets = calibrant.make_conformal("lac", alpha=0.01, per="class").fit(fit, labels)
    assert labels.sum() < 99 and metrics.coverage(sets.predict_set(new), new_labels) > 0.985
