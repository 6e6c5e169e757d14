import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import softmax

from calibrant import CalibrantWarning, Escalation, InputError, Novelty, adapt_to_prior, metrics
from calibrant.model.label_shift import estimate_prior
from calibrant.model.promises import risk_control
from tests.synthetic import overconfident


def violations_and_traffic(trials):
    """Confidence is calibrated and uniform on [0.5, 1], so threshold t has error (1 - t) / 2."""
    random, thresholds = np.random.default_rng(0), []
    for seed in range(trials):
        confidence = random.uniform(0.5, 1, 2000)
        rule = Escalation(max_error=0.1, confidence=0.9, seed=seed)
        thresholds.append(rule.fit(confidence, random.random(2000) < confidence).threshold_)
    thresholds = np.minimum(thresholds, 1)
    return np.mean((1 - thresholds) / 2 > 0.1), np.mean(2 * (1 - thresholds))


@pytest.mark.filterwarnings("ignore::calibrant.CalibrantWarning")
@pytest.mark.parametrize("trials", [50, pytest.param(400, marks=pytest.mark.release)])
def test_the_error_bound_fails_no_more_often_than_stated(trials):
    violations, traffic = violations_and_traffic(trials)
    assert violations <= 0.1 + 2 * np.sqrt(0.09 / trials)
    assert traffic > 0.3  # of a possible 0.4


def test_trusting_the_observed_error_is_caught(monkeypatch):
    monkeypatch.setattr(
        risk_control, "upper_bound", lambda errors, rows, _: errors / np.maximum(rows, 1)
    )
    assert violations_and_traffic(100)[0] > 0.3


def test_a_target_out_of_reach_accepts_nothing_and_names_the_best():
    confidence, labels = np.full(1000, 0.9), np.arange(1000) % 10 > 0
    with pytest.warns(CalibrantWarning, match=r"out of reach.*best that these rows support is 1\d"):
        rule = Escalation(max_error=0.02).fit(confidence, labels)
    assert not rule.reachable and not rule.accept([1.0]).any()
    assert Escalation(max_error=rule.best_error_).fit(confidence, labels).accepted_share_ == 1


def test_unfamiliar_rows_are_flagged_at_the_stated_rate():
    new, _ = overconfident(2000, seed=1000)
    flags = [
        Novelty(false_alarm_rate=0.05).fit(overconfident(19, seed=seed)[0]) for seed in range(300)
    ]
    assert np.mean([flag.unfamiliar(new).mean() for flag in flags]) == pytest.approx(0.05, abs=0.01)
    assert flags[0].unfamiliar(new - 50).all()


def test_scores_without_energy_flag_nothing():
    margins = np.column_stack([np.zeros(200), np.linspace(-5, 5, 200)])
    flag = Novelty().fit(margins)
    assert not flag.has_energy_ and not flag.unfamiliar(margins - 50).any()


def test_new_class_priors_are_found_and_used():
    random, mix = np.random.default_rng(0), np.array([0.7, 0.2, 0.1])
    labels = random.choice(3, 20_000, p=mix)
    evidence = 1.5 * (1.5 * np.eye(3)[labels] + random.normal(size=(20_000, 3)))
    old, truth = softmax(evidence, axis=1), softmax(evidence + np.log(mix), axis=1)
    assert_allclose(estimate_prior(old, [1, 1, 1]), mix, atol=0.015)
    adapted = adapt_to_prior(old, [1, 1, 1])
    assert metrics.nll(adapted, labels) == pytest.approx(metrics.nll(truth, labels), abs=0.002)
    with pytest.raises(InputError, match="3 numbers above 0"):
        adapt_to_prior(old, [1, 0, 1])


def test_errors_given_as_ones_and_zeros_certify_as_booleans_do():
    random = np.random.default_rng(0)
    confidence = random.uniform(0.5, 1, (2, 2000))
    wrong = random.random((2, 2000)) > confidence
    as_flags, as_numbers = (
        Escalation(max_error=0.1).certify(*zip(confidence, errors, strict=True)).threshold_
        for errors in (wrong, wrong.astype(int))
    )
    assert as_numbers == as_flags < 1
