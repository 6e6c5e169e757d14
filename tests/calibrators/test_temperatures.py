import csv

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from scipy.optimize import approx_fprime, minimize_scalar
from scipy.special import expit, softmax

from calibrant import CalibrantWarning, ConfigError, Sample, make_calibrator, metrics
from calibrant.model.calibrators import adaptive
from calibrant.model.calibrators.adaptive import Profile
from calibrant.model.calibrators.temperature import HIGHEST
from tests.synthetic import REAL_DATA, draw, needs_real_data, overconfident


def margins(*values):
    return np.column_stack([np.zeros(len(values)), values])


def test_the_optimiser_goes_all_the_way():
    fitted = make_calibrator("temperature").fit(margins(10, 10, 10, 10), [1, 1, 1, 0])
    assert fitted.temperature_ == pytest.approx(10 / np.log(3), rel=1e-6)


def test_the_temperature_is_never_negative():
    with pytest.warns(CalibrantWarning, match="bound"):
        fitted = make_calibrator("temperature").fit(margins(2, 2, 2, 2), [1, 0, 0, 0])
    assert fitted.temperature_ == HIGHEST


def test_shrinkage_keeps_a_separable_sample_from_certainty():
    logits, labels = margins(3, -3, 2, -4), [1, 0, 1, 0]
    with pytest.warns(CalibrantWarning, match="every fit row is right"):
        assert make_calibrator("temperature").fit(logits, labels).temperature_ < 0.1
    assert make_calibrator("temperature", shrinkage=2).fit(logits, labels).temperature_ > 1


@pytest.mark.parametrize(("rows", "classes", "true"), [(500, 3, 0.2), (9000, 800, 40)])
def test_the_temperature_matches_a_general_optimiser(rows, classes, true):
    logits, labels = overconfident(rows, classes, true)
    tensors = torch.tensor(logits), torch.tensor(labels)
    best = minimize_scalar(
        lambda t: float(torch.nn.functional.cross_entropy(tensors[0] / t, tensors[1])),
        bracket=(true * 0.9, true * 1.1),
    )
    fitted = make_calibrator("temperature").fit(logits.astype(np.float32), labels)
    assert fitted.temperature_ == pytest.approx(best.x, rel=1e-5)


def test_logits_are_never_taken_for_probabilities_and_narrow_floats_widen():
    identity = make_calibrator("identity").fit(margins(1, -1), [1, 0])
    assert identity.predict_proba(margins(0.25))[0, 1] == pytest.approx(0.5622, abs=1e-4)
    assert_allclose(identity.predict_proba(margins(0.25, -3))[:, 1], [0.5622, 0.0474], atol=1e-4)
    for narrow in (np.float16([[12, 11]]), torch.tensor([[12, 11]], dtype=torch.bfloat16)):
        assert_allclose(identity.predict_proba(narrow), [[0.7311, 0.2689]], atol=1e-4)


def test_the_tabulated_losses_match_the_direct_ones():
    logits, labels = overconfident(40, 30)
    profile = Profile(Sample(logits, labels, np.ones(40)), 2.5)
    log_t = np.log(2.5) + np.random.default_rng(0).uniform(-2.5, 2.5, 40)
    direct = softmax(logits / np.exp(log_t)[:, None], axis=1)
    loss, gradient = profile.proper_loss(log_t, 0.2)
    assert_allclose(profile.confidence(log_t)[0], direct.max(axis=1), atol=1e-4)
    expected = metrics.brier(direct, labels) + 0.2 * metrics.nll(direct, labels)
    assert loss == pytest.approx(expected, abs=1e-4)
    numeric = approx_fprime(log_t, lambda t: profile.proper_loss(t, 0.2)[0])
    assert_allclose(gradient, numeric, atol=1e-5)

    smart = make_calibrator("smart")
    loss, gradient = smart.loss(profile, log_t)
    assert loss == pytest.approx(metrics.soft_ece(direct, labels), abs=15 * 0.001)
    assert_allclose(gradient, approx_fprime(log_t, lambda t: smart.loss(profile, t)[0]), atol=1e-5)


def test_the_network_has_the_right_gradient():
    widths, random = (10, 5, 5, 1), np.random.default_rng(0)
    inputs, slopes = random.normal(size=(20, 10)), random.normal(size=20)
    start = adaptive.initial_parameters(widths, 0, None)
    numeric = approx_fprime(
        start, lambda p: adaptive.log_temperature(widths, p, inputs)[0] @ slopes
    )
    assert_allclose(adaptive.log_temperature(widths, start, inputs)[1](slopes), numeric, atol=1e-5)


@pytest.mark.parametrize(
    ("name", "options", "size"),
    [
        ("smart", {}, 49),
        ("smart", {"plain": True, "steps": 400}, 49),
        ("pts", {}, 91),
        ("margin", {}, 8),
    ],
)
def test_a_temperature_that_depends_on_the_gap_is_found(name, options, size):
    random = np.random.default_rng(0)
    gaps = random.uniform(-8, 8, 8000)
    truth = expit(gaps / (0.7 + 0.4 * np.abs(gaps)))
    labels = draw(np.column_stack([1 - truth, truth]), random)

    def error(fitted):
        return np.abs(fitted.predict_proba(margins(*gaps))[:, 1] - truth).mean()

    fitted = make_calibrator(name, **options).fit(margins(*gaps), labels)
    assert fitted.parameters_.size == size
    assert error(fitted) < 0.6 * error(make_calibrator("temperature").fit(margins(*gaps), labels))


def test_a_bad_name_or_option_gets_its_nearest_match():
    with pytest.raises(ConfigError, match="Did you mean 'temperature'"):
        make_calibrator("temprature")
    with pytest.raises(ConfigError, match="Did you mean 'shrinkage'"):
        make_calibrator("smart", shrinkge=1)
    with pytest.raises(ConfigError, match="knots must be a whole number from 2 up, but got 1"):
        make_calibrator("margin", knots=1)


@needs_real_data
def test_published_baselines():
    baselines = list(csv.DictReader((REAL_DATA / "baselines.csv").read_text().splitlines()))
    assert len(baselines) == 12
    for row in baselines:
        data = np.load(REAL_DATA / "logits" / f"{row['set']}.npz")
        for prefix, name in (("raw", "identity"), ("temperature", "temperature")):
            with pytest.warns() if "imagenet" in row["set"] else np.errstate():
                fitted = make_calibrator(name).fit(data["fit_logits"], data["fit_labels"])
            probabilities = fitted.predict_proba(data["test_logits"])
            for metric in (metrics.ece, metrics.nll, metrics.brier):
                expected = float(row[f"{prefix}_{metric.__name__}"])
                assert metric(probabilities, data["test_labels"]) == pytest.approx(
                    expected, rel=1e-4
                )
        assert fitted.temperature_ == pytest.approx(float(row["temperature"]), rel=1e-5)
