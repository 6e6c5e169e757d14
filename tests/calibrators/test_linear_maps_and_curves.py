import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from sklearn.isotonic import IsotonicRegression
from sklearn.linear_model import LogisticRegression

from calibrant import (
    CalibrantWarning,
    UnsuitableError,
    logits_from_probabilities,
    make_calibrator,
    metrics,
)
from tests.synthetic import overconfident

TERMS = {
    "platt": lambda m: [m],
    "quadratic": lambda m: [m, m**2],
    "beta": lambda m: [-np.logaddexp(0, -m), np.logaddexp(0, m)],
}


@pytest.mark.parametrize("name", TERMS)
def test_binary_maps_match_logistic_regression(name):
    logits, labels = overconfident(3000, 2, bias=np.array([0, 0.7]))
    terms = np.column_stack(TERMS[name](logits[:, 1] - logits[:, 0]))
    expected = LogisticRegression(C=1e9, tol=1e-10).fit(terms, labels).predict_proba(terms)
    fitted = make_calibrator(name).fit(logits, labels)
    assert_allclose(fitted.predict_proba(logits), expected, atol=2e-4)


@pytest.mark.parametrize("name", [*TERMS, "temperature", "isotonic", "histogram", "auto"])
def test_a_calibrated_model_is_left_alone(name):
    logits = logits_from_probabilities(np.repeat([0.5, 0.9, 0.99], 100))
    labels = np.concatenate([np.arange(100) < positives for positives in (50, 90, 99)])
    fitted = make_calibrator(name).fit(logits, labels)
    assert_allclose(fitted.predict_proba(logits[::100])[:, 1], [0.5, 0.9, 0.99], atol=0.01)


def test_beta_never_falls():
    logits, labels = overconfident(500, 2)
    fitted = make_calibrator("beta").fit(logits, 1 - labels)
    assert_allclose(fitted.parameters_[:2], 0, atol=1e-9)


def test_structured_reaches_the_optimum_of_the_papers_objective():
    rows, classes = 600, 5
    logits, labels = overconfident(rows, classes, bias=np.arange(classes) / 2)
    fitted = make_calibrator("structured").fit(logits, labels)
    x = torch.log_softmax(torch.tensor(logits) / fitted.temperature_, dim=1)
    parameters = torch.tensor(fitted.parameters_, requires_grad=True)
    change, bias = parameters[:-1] - torch.eye(classes), parameters[-1]
    diagonal = change.diag().square().sum()
    loss = torch.nn.functional.cross_entropy(x + x @ change + bias, torch.tensor(labels))
    loss = loss + classes / rows * (bias.square().sum() + diagonal)
    loss = loss + classes * (classes - 1) / rows * (change.square().sum() - diagonal)
    loss.backward()
    assert parameters.grad.abs().max() < 1e-4


@pytest.mark.parametrize("name", ["vector", "dirichlet", "structured", "auto"])
def test_a_class_bias_is_undone(name):
    bias = np.array([2.0, 0, -1])
    fitted = make_calibrator(name).fit(*overconfident(4000, 3, bias=bias))
    logits, labels = overconfident(4000, 3, seed=1, bias=bias)
    truth = torch.softmax(torch.tensor(logits / 2.5 + bias), dim=1)
    assert metrics.nll(fitted.predict_proba(logits), labels) < 1.01 * metrics.nll(truth, labels)


def test_a_huge_penalty_leaves_temperature_scaling():
    logits, labels = overconfident(500)
    expected = make_calibrator("temperature", shrinkage=2).fit(logits, labels).predict_proba(logits)
    for name in ("classwise", "vector", "dirichlet", "structured"):
        fitted = make_calibrator(name, penalty=1e9).fit(logits, labels)
        assert_allclose(fitted.predict_proba(logits), expected, atol=1e-5)


@pytest.mark.parametrize("name", ["structured", "margin"])
def test_a_fit_that_does_not_converge_says_so(name):
    with pytest.warns(CalibrantWarning, match=f"{name} did not converge in 1 steps"):
        make_calibrator(name, max_steps=1).fit(*overconfident(300))


@pytest.mark.filterwarnings("ignore::calibrant.CalibrantWarning")
@pytest.mark.parametrize(
    ("name", "classes", "reason"),
    [("platt", 3, "two classes, and this data has 3"), ("dirichlet+margin", 300, "at most 256")],
)
def test_an_unsuitable_method_is_refused_or_skipped_for_one_reason(name, classes, reason):
    data = overconfident(50, classes)
    with pytest.raises(UnsuitableError, match=reason) as refusal:
        make_calibrator(name).fit(*data)
    auto = make_calibrator("auto", methods=["temperature", name]).fit(*data)
    assert auto.selection_["skipped"] == {name: str(refusal.value)}


@pytest.mark.parametrize("name", ["isotonic", "histogram", "spline"])
def test_a_curve_is_never_certain(name):
    logits = logits_from_probabilities([0.2, 0.3, 0.4, 0.6, 0.7, 0.8])
    fitted = make_calibrator(name).fit(logits, [0, 0, 0, 1, 1, 1])
    probabilities = fitted.predict_proba(logits_from_probabilities([0.0, 0.1, 1.0]))
    assert metrics.nll(probabilities, [1, 1, 0]) < 3


def test_isotonic_rises_and_stays_near_scikit_learns():
    logits, labels = overconfident(20_000, 2)
    odds = logits[:, 1] - logits[:, 0]
    ours = make_calibrator("isotonic").fit(logits, labels).predict_proba(logits)[:, 1]
    assert (np.diff(ours[np.argsort(odds)]) > -1e-12).all()
    assert (
        np.abs(ours - IsotonicRegression().fit_transform(odds, labels)).mean() < 0.01
    )  # steps against ramps


def test_histogram_by_hand():
    logits = logits_from_probabilities([0.1, 0.2, 0.3, 0.6, 0.7, 0.8])
    fitted = make_calibrator("histogram", bins=2).fit(logits, [0, 0, 1, 1, 1, 1])
    assert_allclose(fitted.predict_proba(logits)[:, 1], [1.5 / 4] * 3 + [3.5 / 4] * 3)
