"""Estimates with no labels or few, the choice of rows to label, and fits on those."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from sklearn import metrics

import calibrant
from calibrant import InputError
from calibrant.core.statistics.two_sample import skewed_mean_test
from calibrant.engine.estimates import population
from calibrant.engine.estimates.sampling import _inclusion
from calibrant.engine.loop.step import decide
from tests.synthetic import (
    CLASSES,
    as_rows,
    make_bundle,
    make_params,
    overconfident,
    predictions_table,
    production_of,
)

LOGITS, LABELS = overconfident(2000, 3, seed=5)


def fraud(rows, rate, seed):
    """A model's log-odds and the labels, where only the event's rate varies."""
    random = np.random.default_rng(seed)
    labels = (random.random(rows) < rate).astype(int)
    return random.normal(3 * labels - 4, 1), labels


@pytest.fixture(scope="module")
def bundle():
    return make_bundle(8000)


@pytest.fixture(scope="module")
def rare():
    costs = {"miss": 20, "false_alarm": 1}
    return calibrant.fit(*fraud(40_000, 0.005, 0), methods=["platt"], costs=costs)


def truth(bundle, scores, labels):
    answer = bundle.predict(scores)
    flagged = np.asarray(answer.action == 1)
    return {
        "accuracy": metrics.accuracy_score(labels, answer.label),
        "event_rate": labels.mean(),
        "accepted_error": (answer.label != labels)[answer.accept].mean(),
        "recall": metrics.recall_score(labels, flagged),
        "precision": metrics.precision_score(labels, flagged),
        "cost": (20 * (labels & ~flagged) + (flagged & ~labels)).mean(),
    }


def holds(figure, value):
    return figure["low"] <= value <= figure["high"]


def labelled(bundle, scores, labels, count=200, seed=0):
    chosen = calibrant.sample(bundle, scores, count, seed=seed)
    return chosen | {"label": labels[chosen["id"]]}


@pytest.mark.parametrize("rate", [0.005, 0.05])
def test_without_labels_every_figure_is_right_even_after_label_shift(rare, rate):
    scores, labels = fraud(20_000, rate, 1)
    result = calibrant.estimate(rare, scores)
    assert result.reliable and ("label shift" in result.reason) == (rate == 0.05)
    for name, value in truth(rare, scores, labels).items():
        assert holds(result[name], value), name
    assert result["event_rate"]["value"] == pytest.approx(rate, rel=0.25)


def weak(rows, mean, seed):
    """Calibrated log-odds of classes that overlap widely, and the labels."""
    random = np.random.default_rng(seed)
    scores = random.normal(mean, 1, rows)
    return scores, (random.logistic(size=rows) < scores).astype(int)


@pytest.mark.parametrize("method", ["platt", "isotonic"])
def test_scores_that_cannot_tell_covariate_from_label_shift_get_intervals_for_both(method):
    fitted = calibrant.fit(*weak(8000, -1.5, 1), methods=[method])
    scores, labels = weak(4000, -1, 2)
    result = calibrant.estimate(fitted, scores)
    assert result.reliable and "cannot tell covariate shift from label shift" in result.reason
    assert result["event_rate"]["value"] == pytest.approx(labels.mean(), abs=0.03)
    assert holds(result["event_rate"], labels.mean())
    assert holds(result["accuracy"], (fitted.predict(scores).label == labels).mean())

    scores, labels = weak(12_000, -1.5, 3)
    kept = (labels == 1) | (np.arange(12_000) % 4 == 0)
    result = calibrant.estimate(fitted, scores[kept])
    assert result.reliable and holds(result["event_rate"], labels[kept].mean())

    result = calibrant.estimate(fitted, scores)
    assert result["event_rate"]["high"] - result["event_rate"]["low"] < 0.05


def test_label_shift_between_balanced_classes_that_are_far_apart_is_corrected_for():
    fitted = calibrant.fit(*fraud(20_000, 0.5, 0), methods=["platt"])
    result = calibrant.estimate(fitted, fraud(10_000, 0.9, 1)[0])
    assert result.reliable and "corrected for label shift" in result.reason
    assert holds(result["event_rate"], 0.9) and result["event_rate"]["low"] > 0.88


def test_a_tenfold_rise_in_a_rare_event_is_a_shift_that_names_its_rate(rare):
    assert calibrant.monitor(rare, fraud(20_000, 0.005, 1)[0]).shift is False
    check = calibrant.monitor(rare, fraud(20_000, 0.05, 1)[0])
    assert {"forecast_event_rate", "action_share"} <= {signal.name for signal in check.alarms}
    assert "event rate" in repr(check) and "Estimated without labels" in repr(check)


def test_the_relative_signals_keep_to_their_level_on_rare_events():
    random = np.random.default_rng(0)
    draws = (random.random(2300) ** 400 for _ in range(2000))
    p_values = np.array([skewed_mean_test(one[:2000], one[2000:]) for one in draws])
    assert (p_values < 0.05).mean() <= 0.05 and (p_values < 0.002).mean() <= 0.002


def test_with_every_label_the_figures_are_exact(rare):
    scores, labels = fraud(3000, 0.05, 2)
    result = calibrant.estimate(rare, scores, labelled(rare, scores, labels, 3000))
    for name, value in truth(rare, scores, labels).items():
        assert_allclose(list(result[name].values()), value, atol=1e-5, err_msg=name)


@pytest.mark.parametrize("changed", [0, 0.1, 1])
def test_200_labels_give_unbiased_figures_whose_intervals_cover_under_any_shift(bundle, changed):
    random = np.random.default_rng(0)
    labels = np.where(random.random(2000) < changed, random.permutation(LABELS), LABELS)
    accuracy = (bundle.predict(LOGITS).label == labels).mean()
    found = [
        calibrant.estimate(bundle, LOGITS, labelled(bundle, LOGITS, labels, seed=seed))["accuracy"]
        for seed in range(40)
    ]
    assert sum(holds(one, accuracy) for one in found) >= 36
    assert np.mean([one["value"] for one in found]) == pytest.approx(accuracy, abs=0.015)
    assert max(one["high"] - one["low"] for one in found) < 0.2


@given(st.lists(st.floats(0.001, 1000), min_size=1, max_size=30), st.integers(1, 30))
def test_chances_sum_to_the_count_and_follow_the_sizes(sizes, count):
    chances = _inclusion(np.array(sizes), count)
    assert chances.sum() == pytest.approx(min(count, len(sizes))) and chances.max() <= 1
    if (free := chances < 1).any():
        assert_allclose((ratios := chances[free] / np.array(sizes)[free]), ratios[0])


def test_rows_are_drawn_as_often_as_they_say_and_whatever_their_order(bundle):
    drawn, stated = np.zeros(40), np.zeros(40)
    for seed in range(400):
        chosen = calibrant.sample(bundle, LOGITS[:40], 10, seed=seed)
        assert len(chosen["id"]) == 10
        drawn[chosen["id"]] += 1 / 400
        stated[chosen["id"]] = chosen["inclusion"]
    assert_allclose(drawn, stated, atol=0.075)
    confidence = bundle.predict(LOGITS[:40]).confidence
    doubt = np.sqrt(confidence * (1 - confidence))
    assert_allclose(stated, 10 * (0.2 / 40 + 0.8 * doubt / doubt.sum()), rtol=1e-4)
    ids = np.arange(2000)
    one, other = (calibrant.sample(bundle, LOGITS[o], ids=o)["id"] for o in (ids, ids[::-1]))
    assert set(one) == set(other)


def test_figures_are_withheld_with_a_reason_unless_there_is_a_sample(bundle):
    for fitted, scores, reason in (
        (bundle, LOGITS - 20, "have drifted"),
        (replace(bundle, baseline=None), LOGITS, "Fit it again"),
    ):
        result = calibrant.estimate(fitted, scores)
        assert not result.reliable and result["accuracy"] is None and reason in repr(result)
        assert calibrant.estimate(fitted, scores, labelled(fitted, scores, LABELS)).reliable


def test_a_bundle_that_was_off_on_its_own_labels_is_unreliable():
    uncalibrated = make_bundle(fit={"methods": {"identity": {}}})
    result = calibrant.estimate(uncalibrated, LOGITS)
    assert not result.reliable and "own labels" in result.reason


def test_rows_of_no_weight_are_neither_drawn_nor_counted(bundle):
    weights = np.arange(2000) % 2 * np.arange(2000)
    scores = np.where(weights[:, None] > 0, LOGITS, LOGITS - 20)
    chosen = calibrant.sample(bundle, scores, sample_weight=weights)
    accuracy = np.average(bundle.predict(LOGITS).label == LABELS, weights=weights)
    for sample in (None, chosen | {"label": LABELS[chosen["id"]]}):
        result = calibrant.estimate(bundle, scores, sample, sample_weight=weights)
        assert result.reliable and holds(result["accuracy"], accuracy)


def test_a_figure_on_which_the_sample_has_no_row_is_unknown(bundle):
    is_accepted = bundle.predict(LOGITS).accept
    rows = np.append(np.flatnonzero(~is_accepted), np.flatnonzero(is_accepted)[0])
    sample = {"id": np.arange(0, len(rows) - 1, 4), "inclusion": 0.25}
    sample = pd.DataFrame(sample).assign(label=lambda one: LABELS[rows[one["id"]]])
    result = calibrant.estimate(bundle, LOGITS[rows], sample)
    assert result["accuracy"] and result["accepted_error"] is None


def test_labels_that_seem_to_be_other_rows_are_warned_of(bundle):
    with pytest.warns(calibrant.CalibrantWarning, match="beside its own row's id"):
        calibrant.estimate(bundle, LOGITS, labelled(bundle, LOGITS, (LABELS + 1) % 3))


def test_harder_rows_get_figures_that_are_marked_unreliable(bundle):
    logits, labels = overconfident(4000, 3, spread=1, seed=1)
    result = calibrant.estimate(bundle, logits)
    assert not result.reliable and "Unreliable" in repr(result) and "far off" in result.reason
    assert holds(result["accuracy"], (logits.argmax(axis=1) == labels).mean())


def test_a_few_missing_labels_widen_the_interval_and_bad_samples_are_refused(bundle):
    sample = pd.DataFrame(labelled(bundle, LOGITS, LABELS))
    whole = calibrant.estimate(bundle, LOGITS, sample)["accuracy"]
    is_wrong = bundle.predict(LOGITS[sample["id"]]).label != sample["label"]
    hidden = sample.assign(label=sample["label"].mask(is_wrong & (is_wrong.cumsum() <= 15)))
    partial = calibrant.estimate(bundle, LOGITS, hidden)["accuracy"]
    assert partial["low"] <= whole["low"] + 0.001 and partial["high"] > whole["high"]
    for bad, message in (
        (sample.assign(label=sample["label"].mask(sample.index > 99)), "100 of its 200"),
        (sample[~is_wrong], "stands for only"),
        (sample.assign(id=1999 - sample["id"]), "drawn from other rows"),
        (sample.assign(id=sample["id"] + 1000), "ids that the scores lack"),
        (sample.assign(inclusion=200 * sample["inclusion"]), "at most 1"),
        (pd.concat([sample, sample]), "an id twice"),
        (sample.drop(columns="label"), "a `label`"),
    ):
        with pytest.raises(InputError, match=message):
            calibrant.estimate(bundle, LOGITS, bad)


def test_a_file_too_large_for_memory_has_wider_intervals_that_still_hold(bundle, monkeypatch):
    sample = labelled(bundle, LOGITS, LABELS, 2000)
    monkeypatch.setattr(population, "_MOST_ROWS", 300)
    result = calibrant.estimate(bundle, LOGITS, sample)
    assert result.rows == 2000 and result["accuracy"]["low"] < result["accuracy"]["high"] - 0.01
    assert holds(result["accuracy"], (bundle.predict(LOGITS).label == LABELS).mean())


def test_the_commands_sample_estimate_and_fit(run, bundle):
    bundle.save("bundle")
    table = predictions_table(8000, seed=3, temperature=7, prefix="=")
    table.drop(columns="label").to_csv("new.csv", index=False)
    assert run("estimate", "new.csv", "--model", "bundle", "--json")["reliable"] is False
    run("sample", "new.csv", "--model", "bundle", "-n", 1500, "-o", "chosen.csv")
    assert "exists" in run(
        "sample", "new.csv", "--model", "bundle", "-o", "chosen.csv", exit_code=2
    )
    chosen, estimate = pd.read_csv("chosen.csv"), ("estimate", "new.csv", "--model", "bundle")
    assert list(chosen) == ["id", "inclusion"] and len(chosen) == 1500
    assert "a `label`" in run(*estimate, "--sample", "chosen.csv", exit_code=2)
    chosen["label"] = table.set_index("id")["label"][chosen["id"].str[1:]].to_numpy()
    chosen.to_csv("chosen.csv", index=False)
    result = run(*estimate, "--sample", "chosen.csv", "--json")
    predicted = np.array(CLASSES)[table.filter(like="logit").to_numpy().argmax(axis=1)]
    assert result["reliable"] and holds(result["accuracy"], (predicted == table["label"]).mean())

    run("fit", "new.csv", "--sample", "chosen.csv", "-o", "refit", "--method", "temperature")
    refit = calibrant.load("refit")
    figures = calibrant.evaluate(refit, table, "label")
    assert refit.schema.weight_kind == "sampling" and figures.calibrated["ece"] < 0.03


def test_the_loop_weights_a_sample_and_would_not_use_the_same_labels_unweighted(bundle):
    logits, labels = overconfident(20_000, 3, seed=8)
    chosen, inclusion = calibrant.sample(bundle, logits, 2000), np.zeros(20_000)
    inclusion[chosen["id"]] = chosen["inclusion"]
    rows = as_rows(logits, np.where(inclusion > 0, labels, -1), inclusion=inclusion)
    params = make_params(recalibrate={"steer": True})
    decision = decide(bundle, production_of([rows]), params)
    assert decision.findings.check.labels == "sample" and decision.update
    coverage = decision.findings.check.promises[0]["observed"]
    assert coverage == pytest.approx(
        bundle.predict(logits).sets[range(20_000), labels].mean(), abs=0.015
    )
    unweighted = decide(bundle, production_of([replace(rows, inclusion=None)]), params)
    assert unweighted.findings.check.labels == "unfair" and not unweighted.update
    wrong = as_rows(logits[:3000], labels[3000:6000], "yesterday")
    assert decide(bundle, production_of([wrong, rows], new=2), params).findings.check.broken
