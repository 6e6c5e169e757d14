"""The checks that every registered calibrator meets."""

import numpy as np
import pandas as pd
import pytest
import sklearn.base
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.metrics import log_loss
from sklearn.model_selection import GridSearchCV, KFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

import calibrant
from calibrant import (
    CalibrantWarning,
    ConfigError,
    InputError,
    Sample,
    UnsuitableError,
    make_calibrator,
    metrics,
)
from calibrant.model.calibrators import CALIBRATORS
from tests.synthetic import overconfident

pytestmark = pytest.mark.filterwarnings("ignore::calibrant.CalibrantWarning")

METHODS = [*CALIBRATORS, "structured+margin"]
WITH_FEATURES = ("clustered", "boosted")


class Method:
    def __init__(self, name):
        self.name = name
        # Left to choose, `boosted` would grow no tree. Two folds keep `auto` quick.
        self.options = {"boosted": {"trees": 10}, "auto": {"folds": 2}}.get(name, {})
        probe = Sample.of(np.eye(3) - 1, [0, 1, 2], np.eye(3))
        self.classes = 2 if make_calibrator(name).objection(probe) else 4

    def data(self, rows=120, seed=0, classes=None):
        return overconfident(rows, classes or self.classes, seed=seed)

    def features(self, logits):
        return np.tanh(np.asarray(logits, float)[:, :2]) if self.name in WITH_FEATURES else None

    def fit(self, logits, labels, weights=None):
        return make_calibrator(self.name, **self.options).fit(
            logits, labels, self.features(logits), weights
        )

    def predict(self, fitted, logits):
        return fitted.predict_proba(logits, self.features(logits))


@pytest.fixture(scope="module", params=METHODS)
def method(request):
    return Method(request.param)


@pytest.fixture(scope="module")
def fitted(method):
    return method.fit(*method.data(1500))


def assert_probabilities(probabilities, shape):
    assert probabilities.shape == shape
    assert np.isfinite(probabilities).all() and (probabilities >= 0).all()
    assert_allclose(probabilities.sum(axis=1), 1, atol=1e-12)


def test_it_corrects_an_overconfident_model(method, fitted):
    logits, labels = method.data(5000, seed=1)
    raw = metrics.nll(calibrant.core.numerics.softmax(logits), labels)
    calibrated = metrics.nll(method.predict(fitted, logits), labels)
    if method.name in ("identity", "floor"):  # there are no zeros to smooth
        assert calibrated == pytest.approx(raw, rel=0 if method.name == "identity" else 0.01)
    else:
        assert calibrated < 0.87 * raw


@settings(max_examples=15)
@given(data=st.data())
def test_any_finite_logits_give_probabilities(method, fitted, data):
    values = st.floats(allow_nan=False, allow_infinity=False)
    logits = data.draw(arrays(np.float64, (3, method.classes), elements=values))
    assert_probabilities(method.predict(fitted, logits), logits.shape)


def test_a_promise_to_keep_predictions_holds(method, fitted):
    logits, _ = method.data(2000, seed=2)
    kept = (method.predict(fitted, logits).argmax(axis=1) == logits.argmax(axis=1)).all()
    assert kept or not fitted.keeps_prediction


def test_input_is_untouched(method):
    logits, labels = method.data()
    weights = np.ones(len(labels))
    for array in (logits, labels, weights):
        array.flags.writeable = False
    assert_probabilities(method.predict(method.fit(logits, labels, weights), logits), logits.shape)


def test_any_batch_gives_the_same_result(method, fitted):
    logits, _ = method.data(30, seed=3)
    singly = np.concatenate([method.predict(fitted, row[None]) for row in logits])
    assert_allclose(singly, method.predict(fitted, logits), atol=1e-12)
    assert method.predict(fitted, logits[:0]).shape == (0, method.classes)


def test_lists_and_pandas_give_the_same_result(method, fitted):
    logits, _ = method.data(10)
    for other in (logits.tolist(), pd.DataFrame(logits)):
        assert_array_equal(method.predict(fitted, other), method.predict(fitted, logits))


def test_it_survives_saving(method, fitted, tmp_path):
    calibrant.save(fitted, tmp_path / "saved")
    loaded, (logits, _) = calibrant.load(tmp_path / "saved"), method.data(seed=4)
    assert loaded.get_params() == fitted.get_params()
    assert_array_equal(method.predict(loaded, logits), method.predict(fitted, logits))


def test_weights_equal_repeated_rows(method):
    logits, labels = method.data()
    counts = np.random.default_rng(0).integers(0, 4, len(labels))
    weighted = method.fit(logits, labels, counts)
    repeated = method.fit(logits.repeat(counts, axis=0)[::-1], labels.repeat(counts)[::-1])
    assert_allclose(method.predict(weighted, logits), method.predict(repeated, logits), atol=1e-4)


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize(("scale", "dtype"), [(1e4, "f4"), (1e36, "f4"), (1e-9, "f8"), (1, "f2")])
def test_extreme_and_narrow_logits(method, scale, dtype):
    logits, labels = method.data(60)
    logits = (logits * scale).astype(dtype)
    assert_probabilities(method.predict(method.fit(logits, labels), logits), logits.shape)


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_masked_classes_stay_impossible(method):
    logits, labels = method.data()
    logits[(labels != 0) & (np.arange(len(labels)) % 3 == 0), 0] = -np.inf
    probabilities = method.predict(method.fit(logits, labels), logits)
    assert_probabilities(probabilities, logits.shape)
    assert_array_equal(probabilities == 0, logits == -np.inf)


def test_an_absent_class_keeps_its_column(method):
    logits, _ = method.data(4)
    with pytest.warns(CalibrantWarning, match="no fit row, the first being column 1"):
        fitted = method.fit(logits, [0, 0, 2, 2] if method.classes > 2 else [0] * 4)
    probabilities = method.predict(fitted, logits)
    assert_probabilities(probabilities, logits.shape)
    assert (probabilities[:, 1] > 0).any()


@pytest.mark.parametrize("case", ["one label", "two classes", "few rows", "one row", "constant"])
def test_degenerate_data(method, case):
    wide = 30 if method.classes > 2 else 2
    logits, labels = {
        "one label": (method.data(20)[0], np.ones(20, int)),
        "two classes": method.data(classes=2),
        "few rows": method.data(5, classes=wide),
        "one row": method.data(1),
        "constant": (np.zeros((20, method.classes)), np.arange(20) % 2),
    }[case]
    assert_probabilities(method.predict(method.fit(logits, labels), logits), logits.shape)


def test_bad_input_says_where(method, fitted):
    logits, labels = method.data(10)
    with pytest.raises(InputError, match="labels hold 9 at row 3"):
        method.fit(logits, np.where(np.arange(10) == 3, 9, labels))
    with pytest.raises(InputError, match=f"7 columns, but the fit saw {method.classes}"):
        method.predict(fitted, np.zeros((2, 7)))
    logits[4, 1] = np.nan
    with pytest.raises(InputError, match="logits hold nan at row 4, column 1"):
        method.fit(logits, labels)


def test_probabilities_given_as_logits_draw_a_warning(method):
    logits, labels = method.data(40)
    with pytest.warns(CalibrantWarning, match="logits_from_probabilities"):
        method.fit(calibrant.core.numerics.softmax(logits), labels)


def test_a_clone_is_unfitted_and_an_unknown_option_is_refused(method, fitted):
    copy = sklearn.base.clone(fitted)
    assert type(copy) is type(fitted) and copy.get_params() == fitted.get_params()
    with pytest.raises(calibrant.NotFittedError):
        copy.predict_proba([[0, 1]])
    with pytest.raises(ConfigError, match="Unknown"):
        make_calibrator(method.name, nonsense=1)


def test_it_works_in_scikit_learns_pipeline_and_search(method):
    logits, labels = method.data(200)
    if method.name in WITH_FEATURES:  # a search has no way to pass features on to its scorer
        with pytest.raises(UnsuitableError, match="needs features"):
            make_pipeline(make_calibrator(method.name)).fit(logits, labels)
        return
    pipeline = make_pipeline(FunctionTransformer(), make_calibrator(method.name, **method.options))
    expected = method.predict(method.fit(logits, labels), logits)
    for scoring in (None, "neg_log_loss"):
        search = GridSearchCV(pipeline, {}, scoring=scoring, cv=KFold(2), error_score="raise")
        assert_array_equal(search.fit(logits, labels).predict_proba(logits), expected)
        second_half = method.predict(method.fit(logits[:100], labels[:100]), logits[100:])
        score = search.cv_results_["split1_test_score"][0]
        assert score == pytest.approx(-log_loss(labels[100:], second_half), rel=1e-3)
    assert_array_equal(search.predict(logits), expected.argmax(axis=1))


def test_a_table_is_matched_by_column_name_and_labels_may_be_names(method):
    logits, labels = method.data()
    names = np.array(["spam", "ham", "eggs", "toast"])[: method.classes]
    table, features = (
        pd.DataFrame(logits, columns=np.char.add("logit_", names)),
        method.features(logits),
    )
    named = make_calibrator(method.name, **method.options).fit(table, names[labels], features)
    expected = method.predict(method.fit(logits, labels), logits)
    assert_allclose(named.predict_proba(table.iloc[:, ::-1], features), expected)
    assert_array_equal(named.predict(table, features), names[expected.argmax(axis=1)])
