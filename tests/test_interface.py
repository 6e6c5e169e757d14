"""`calibrant.fit`, `evaluate` and `monitor`, as a notebook uses them."""

import json

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import expit, log_softmax, softmax
from sklearn.metrics import log_loss

import calibrant
from calibrant import CalibrantWarning, ConfigError, InputError, metrics
from tests.pages import assert_works_offline
from tests.synthetic import CLASSES, make_bundle, overconfident, predictions_table

pytest_plugins = ["tests.no_report"]
pytestmark = pytest.mark.filterwarnings("error::calibrant.CalibrantWarning")

SETTINGS = {"methods": ["temperature"], "max_error": 0.3}
LOGITS, LABELS = overconfident(4000, 3)
NAMES = np.array(CLASSES)[LABELS]
NEW_LOGITS, NEW_LABELS = overconfident(4000, 3, seed=1)


def fit(*arguments, **more):
    return calibrant.fit(*arguments, **(SETTINGS | more))


@pytest.fixture(scope="module")
def bundle():
    return fit(LOGITS, NAMES, classes=CLASSES)


def test_it_fits_the_same_bundle_as_the_command(run, no_report):
    table = predictions_table(2000).drop(columns="id").assign(site=np.arange(2000) % 3)
    table.to_csv("scores.csv", index=False)
    options = "--method temperature --max-error 0.3 --segments site --per site"
    run("fit", "scores.csv", "-o", "b", *options.split())
    ours, theirs = fit(table, "label", segments="site", per="site"), calibrant.load("b")
    assert ours.evaluation == theirs.evaluation and ours.promises == theirs.promises


@pytest.mark.parametrize(
    ("kind", "convert"),
    [
        ("logits", lambda z: z),
        ("probabilities", lambda z: softmax(z, axis=1)),
        ("logprobs", lambda z: log_softmax(z, axis=1)),
    ],
)
def test_each_kind_finds_the_true_temperature_and_is_remembered(kind, convert):
    fitted = fit(convert(LOGITS), LABELS, kind)
    assert fitted.calibrator.members_["temperature"].temperature_ == pytest.approx(2.5, rel=0.07)
    result = calibrant.evaluate(fitted, convert(NEW_LOGITS), NEW_LABELS)
    assert result.calibrated["nll"] == pytest.approx(
        log_loss(NEW_LABELS, softmax(NEW_LOGITS / 2.5, axis=1)), rel=0.005
    )
    assert calibrant.monitor(fitted, convert(NEW_LOGITS), NEW_LABELS).shift is False


def test_votes_leave_no_class_impossible():
    votes = np.random.default_rng(0).multinomial(10, softmax(LOGITS, axis=1))
    fitted = fit(votes, LABELS, "votes", methods=["margin"])
    probabilities = fitted.predict(votes=votes).probabilities
    assert probabilities.min() > 0 and metrics.ece(probabilities, LABELS) < 0.03
    with pytest.raises(InputError, match="votes="):
        fitted.predict(votes)


def test_labels_by_name_or_position_and_rows_without_one(bundle):
    for labels in (LABELS, NAMES.tolist(), pd.Series(NAMES, dtype="category"), 1.0 * LABELS):
        assert fit(LOGITS, labels, classes=CLASSES).evaluation == bundle.evaluation
    with pytest.warns(CalibrantWarning, match="100 rows with no label"):
        result = calibrant.evaluate(bundle, LOGITS, [None] * 100 + NAMES[100:].tolist())
    assert result.calibrated["rows"] == 3900


def test_the_order_of_named_classes_is_never_assumed_silently():
    with pytest.raises(InputError, match=r"do not follow the sorted labels.*classes="):
        fit(LOGITS, NAMES)
    with pytest.warns(CalibrantWarning, match="taken to be the sorted labels"):
        assert fit(LOGITS[:, ::-1], NAMES).classes == ("eggs", "ham", "spam")


def test_one_score_for_two_classes():
    logits, labels = overconfident(2000, 2)
    margins, names = logits[:, 1] - logits[:, 0], np.where(labels, "default", "repaid")
    with pytest.raises(InputError, match="positive="):
        fit(margins, names)
    assert fit(margins, names, positive="default").predict([9.0, -9.0]).label_names == [
        "default",
        "repaid",
    ]
    reversed_ = fit(expit(-margins), labels == 1, "probabilities", positive=False)
    assert reversed_.predict(probabilities=[0.99, 0.01]).label_names == ["False", "True"]
    with pytest.warns(CalibrantWarning) as caught:
        fit(expit(margins), labels, max_error=0.6)
    assert 'kind="probabilities"' in str(caught[0].message)


def test_groups_stay_together_and_times_order_the_split():
    grouped = fit(LOGITS, LABELS, groups=np.arange(4000) // 4)
    assert grouped.evaluation["calibrated"]["rows"] == 4 * grouped.evaluation["counting"]["groups"]
    dates = pd.date_range("2026-01-01", periods=4000, freq="h")
    tested = fit(LOGITS, LABELS, times=dates, split={"by": "time"}).evaluation["uncalibrated"]
    assert tested["accuracy"] == pytest.approx((LOGITS.argmax(axis=1) == LABELS)[3000:].mean())


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"alfa": 0.1}, ConfigError, "Did you mean 'alpha'"),
        ({"alpha": 10}, ConfigError, "alpha: It must be a number between 0 and 1"),
        ({"kind": "probs"}, ConfigError, "Did you mean 'logprobs'|Did you mean 'probabilities'"),
        (
            {"kind": "probabilities"},
            InputError,
            "at row 0, column 1. Probabilities must lie between",
        ),
        ({"classes": ["a", "b"]}, InputError, "3 columns"),
        ({"labels": LABELS[:5]}, InputError, "one value per row"),
        (
            {"labels": NAMES, "classes": ["spam", "ham", "egg"]},
            InputError,
            "row .*Did you mean 'egg'",
        ),
        ({"labels": "label"}, InputError, "the scores are no table"),
        ({"ids": LABELS}, InputError, "ids, row .*already at ids, row"),
        ({"per": "site"}, ConfigError, "segments"),
        ({"scores": LOGITS[:1], "labels": LABELS[:1]}, InputError, "Give more rows"),
    ],
)
def test_mistakes_are_named(arguments, error, message):
    with pytest.raises(error, match=message):
        fit(**({"scores": LOGITS, "labels": LABELS} | arguments))


def test_labels_with_the_scores_index_in_another_order_warn():
    table = predictions_table(500)
    with pytest.warns(CalibrantWarning) as told:
        calibrant.monitor(make_bundle(), table.drop(columns="label"), table["label"][::-1])
    assert "matched by position" in str(told[0].message)


def test_an_evaluation_is_the_metrics_and_plain_data(bundle):
    result = calibrant.evaluate(
        bundle, NEW_LOGITS, NEW_LABELS, segments={"odd": np.arange(4000) % 2}
    )
    answer = bundle.predict(NEW_LOGITS)
    assert result.calibrated["ece"] == pytest.approx(metrics.ece(answer.probabilities, NEW_LABELS))
    assert result.promises[0]["observed"] == pytest.approx(
        metrics.coverage(answer.sets, NEW_LABELS)
    )
    assert json.loads(json.dumps(dict(result))) == result.as_data()
    assert [group["rows"] for group in result["segments"]["odd"]["groups"]] == [2000, 2000]
    assert "[kept] Sets hold the true label" in repr(result)


def test_the_monitor_sees_a_shift_and_says_when_it_cannot_tell(bundle):
    assert "Shift in 4,000 rows" in repr(calibrant.monitor(bundle, NEW_LOGITS / 3))
    assert calibrant.monitor(bundle, NEW_LOGITS[:100] / 3).shift is None
    assert calibrant.monitor(bundle, NEW_LOGITS[:100] / 9, min_rows=50).shift is True


def test_a_bundle_prints_draws_and_reports_after_loading(bundle, tmp_path):
    bundle.save(tmp_path / "bundle")
    loaded = calibrant.load(tmp_path / "bundle")
    assert repr(loaded) == repr(bundle)
    for fact in (
        "raw logits of spam, ham, eggs",
        "temperature",
        "at least 90%",
        "test rows",
        "[kept]",
    ):
        assert fact in str(loaded)
    figure = loaded.plot_reliability(tmp_path / "plot.png")
    [curve] = (line for line in figure.axes[0].lines if line.get_label() == "Calibrated")
    points = bundle.evaluation["reliability"]["calibrated"]
    assert_allclose(curve.get_ydata(), [point["accuracy"] for point in points])
    assert (tmp_path / "plot.png").read_bytes()[:4] == figure._repr_png_()[:4] == b"\x89PNG"
    page = loaded.write_report(tmp_path / "report.html").read_text(encoding="utf-8")
    assert "nothing was fitted on" in page
    assert_works_offline(page, images=6)


def test_a_bundle_with_no_test_figures_says_so(tmp_path):
    page = make_bundle().write_report(tmp_path / "report.html").read_text(encoding="utf-8")
    assert "Untested here" in page and "2,000 rows that set its thresholds" in page
    assert_works_offline(page, images=1)


def test_metrics_and_sets_take_a_table_and_labels_by_name():
    table = pd.DataFrame(softmax(LOGITS, axis=1), columns=[f"prob_{name}" for name in CLASSES])
    assert metrics.nll(table.iloc[:, ::-1], NAMES) == pytest.approx(log_loss(LABELS, table))
    numbered = table.set_axis(["prob_0", "prob_1", "prob_2"], axis=1).iloc[:, ::-1]
    assert metrics.nll(numbered, LABELS) == pytest.approx(log_loss(LABELS, table))
    logits = pd.DataFrame(LOGITS, columns=list(CLASSES))
    sets = calibrant.make_conformal("lac").fit(logits, NAMES).predict_set(logits.iloc[:, ::-1])
    assert_array_equal(
        sets, calibrant.make_conformal("lac").fit(LOGITS, LABELS).predict_set(LOGITS)
    )
