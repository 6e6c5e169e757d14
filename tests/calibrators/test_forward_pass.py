"""Each forward pass runs unchanged on another back end: here torch, and ONNX in test_export.py."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import log_softmax, logsumexp, softmax

import calibrant
import calibrant.torch
from calibrant import make_calibrator
from calibrant.core import numerics
from calibrant.core.inputs.features import as_features
from calibrant.core.namespace import NUMPY, namespace_of
from calibrant.model.bundle.bundle import Covariates
from calibrant.model.bundle.online_state import OnlineState
from calibrant.model.calibrators import CALIBRATORS
from tests.synthetic import customers, overconfident

pytestmark = pytest.mark.filterwarnings("ignore::calibrant.CalibrantWarning")


def tensor(array):
    """One that tracks gradients, and so raises if a formula hands it to NumPy."""
    return torch.tensor(array, requires_grad=True)


def assert_same_logits(fitted, logits, features):
    logits = logits.astype(np.float32)
    logits[:10, 0], logits[10:20, 1], logits[20:30] = -np.inf, logits[10:20, 0], 1e3 * logits[20:30]
    found = fitted.transform(tensor(logits), tensor(features))
    assert found.dtype == torch.float64 and found.requires_grad
    expected = fitted.predict_logits(logits, features)
    assert_allclose(found.numpy(force=True), expected, rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize(
    ("name", "classes"),
    [
        (name, classes)
        for name in [*CALIBRATORS, "vector+margin"]
        for classes in (2, 12)
        if classes == 2 or name not in ("platt", "quadratic", "beta")
    ],
)
def test_every_calibrator_gives_numpys_logits_on_torch(name, classes):
    logits, labels = overconfident(300, classes, bias=np.linspace(0, 1, classes))
    options = {
        "boosted": {"trees": 10},
        "clustered": {"clusters": 3, "shrinkage": 1},
        "auto": {"methods": ["temperature"]},
    }
    features = np.tanh(logits)
    fitted = make_calibrator(name, **options.get(name, {})).fit(logits, labels, features)
    if name == "auto":
        fitted.members_["isotonic"] = make_calibrator("isotonic").fit(logits, labels)
        fitted.selection_["weights"] = {"temperature": 0.75, "isotonic": 0.25}
    assert_same_logits(fitted, logits, features)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("boosted", {"trees": 20}),
        ("clustered", {"clusters": 4, "shrinkage": 1, "dimensions": 3}),
        ("clustered", {"clusters": 4, "shrinkage": 1, "assignment": "hard", "base": "dirichlet"}),
    ],
)
def test_categories_and_missing_values_on_torch(name, options):
    table = customers(600)
    features = as_features(table[["age", "plan", "zone", "spend"]])
    logits = np.outer(table.logit, [0, 1, -1])
    fitted = make_calibrator(name, **options).fit(logits, table.label, features)
    assert_same_logits(fitted, logits, features)


def test_leaves_on_torch():
    logits, labels = overconfident(200, 3)
    leaves = np.random.default_rng(0).integers(0, 4, (200, 5)).astype(float)
    fitted = make_calibrator("clustered", clusters=3, shrinkage=1, categorical=True)
    assert_same_logits(fitted.fit(logits, labels, leaves), logits, leaves)


def test_a_bundles_transforms_on_torch():
    logits, labels = overconfident(2000, 3)
    zone = np.resize(["north", "south"], 2000)
    logits *= np.resize([0.3, 3], 2000)[:, None]
    bundle = calibrant.fit(logits, labels, segments=zone, methods=["temperature"], score="lac")
    unused = dict.fromkeys(OnlineState.__dataclass_fields__)
    online = OnlineState(**unused | {"correction": np.array([0.2, 0.1, 0, -0.3])})
    bundle = replace(bundle, prior_shift=np.array([0.5, 0, -1]), steering=online)
    assert len(bundle.transforms) == 4

    places = bundle.correction.places({"segment": zone})
    found, given = tensor(logits), Covariates(None, {"segment": torch.tensor(places["segment"])})
    for transform in bundle.transforms:
        found = transform(found, given)
    expected = bundle.calibrated_logits(logits, segments={"segment": zone})
    assert_allclose(found.numpy(force=True), expected, atol=1e-12)
    # A public method still checks a tensor, and answers with NumPy.
    from_tensor = bundle.calibrated_logits(tensor(logits), segments={"segment": zone})
    assert type(from_tensor) is np.ndarray and (from_tensor == expected).all()


@given(seed=st.integers(0, 999), classes=st.sampled_from([2, 3, 12, 13, 50]))
def test_both_versions_of_each_derived_function_match_scipy(seed, classes):
    logits, labels = overconfident(40, classes, seed=seed)
    others = np.where(np.eye(classes)[labels], -np.inf, logits)
    knots, heights = np.sort(logits[0]), logits[1]
    for xp, convert in ((NUMPY, np.array), (namespace_of(torch.ones(1)), torch.tensor)):
        given = convert(logits)
        assert_allclose(xp.softmax(given, 2.0), softmax(logits / 2, axis=1))
        assert_allclose(xp.log_softmax(given, 2.0), log_softmax(logits / 2, axis=1), atol=1e-12)
        assert_allclose(xp.logit_gap(given), np.diff(np.sort(logits))[:, -1])
        assert_allclose(
            xp.class_log_odds(given, convert(labels)),
            logits[np.arange(40), labels] - logsumexp(others, axis=1),
        )
        assert_allclose(
            xp.interp(given[:, 0], knots, heights), np.interp(logits[:, 0], knots, heights)
        )


@given(
    seed=st.integers(0, 999),
    classes=st.sampled_from([2, 10, 12, 13, 50]),
    dtype=st.sampled_from(["f4", "f8"]),
)
def test_a_single_row_gets_the_same_bits_as_in_a_batch(seed, classes, dtype):
    logits = overconfident(40, classes, seed=seed)[0].astype(dtype)
    logits[::3, 0] = -np.inf
    for function in (
        numerics.below_top,
        numerics.softmax,
        numerics.logit_gap,
        numerics.free_energy,
        lambda rows: numerics.free_energy(rows, 2.7),
        lambda rows: numerics.energy_exceeds(rows, -5.0),
        lambda rows: numerics.log_softmax(rows, 1.3),
        lambda rows: numerics.class_log_odds(rows, 1),
    ):
        singly = np.concatenate([function(row[None]) for row in logits])
        assert_array_equal(singly, function(logits), strict=True)
