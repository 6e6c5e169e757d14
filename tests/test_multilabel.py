"""Multi-label bundles in Python: calibration, guarantees, the monitor and export."""

import warnings

import numpy as np
import onnxruntime
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import sparse
from scipy.special import expit
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss, precision_score, recall_score

import calibrant
from calibrant import CalibrantWarning, ConfigError, InputError
from calibrant.adapters.onnx.model import write_onnx
from calibrant.core.inputs.multilabel import (
    MultilabelMatcher,
    from_texts,
    label_texts,
    merged_texts,
)
from calibrant.core.statistics.sampling import Sampling
from calibrant.model.calibrators import multilabel
from calibrant.model.calibrators.multilabel import MultilabelScaling
from calibrant.model.promises.multilabel import LabelSets
from tests.synthetic import REAL_DATA, TAGS, needs_real_data, tagged

LOGITS, MARKS, _ = tagged(4000)
NEW_LOGITS, NEW_MARKS, NEW_CHANCES = tagged(6000, seed=1)


def fit(logits=LOGITS, labels=MARKS, **settings):
    return calibrant.fit(logits, labels, task="multilabel", **{"classes": TAGS} | settings)


def held_share(sets, marks):
    has_some = marks.any(axis=1)
    return ((sets & (marks == 1)).sum(axis=1)[has_some] / marks.sum(axis=1)[has_some]).mean()


@pytest.fixture(scope="module")
def bundle():
    return fit(alpha=[0.1, 0.3], min_recall=0.9, min_precision={"toxic": 0.8})


def test_the_probabilities_are_near_the_true_ones_and_the_figures_match_scikit_learn(bundle):
    answer = bundle.predict(NEW_LOGITS)
    assert np.abs(answer.probabilities - NEW_CHANCES).mean() < 0.012
    result = calibrant.evaluate(bundle, NEW_LOGITS, NEW_MARKS)
    nll = sum(map(log_loss, NEW_MARKS.T, answer.probabilities.T))
    assert result.calibrated["nll"] == pytest.approx(nll) and result.verdict["trust"] == "yes"
    assert result["conformal"]["coverage"] == pytest.approx(held_share(answer.sets, NEW_MARKS))
    [toxic] = (label for label in result["labels"] if label["name"] == "toxic")
    assert toxic["precision"] == pytest.approx(precision_score(NEW_MARKS[:, 0], answer.label[:, 0]))
    [recall] = (p for p in result.promises if (p["name"], p["scope"]) == ("recall", "label spam"))
    caught = answer.label | answer.review
    assert recall["observed"] == pytest.approx(recall_score(NEW_MARKS[:, 1], caught[:, 1]))


def test_a_label_that_the_fit_never_saw_is_calibrated_by_the_others():
    logits, marks, _ = tagged(300, labels=30)
    logits[:, -1], marks[:, -1] = logits[:, -1] - 20, 0
    new, _, chances = tagged(2000, labels=30, seed=1)
    found = MultilabelScaling().fit(logits, marks).predict_proba(new)
    errors = (np.abs(p[:, -1] - chances[:, -1]).mean() for p in (found, expit(new)))
    assert next(errors) < 0.6 * next(errors)


def test_a_sample_of_the_cells_gives_nearly_the_same_fit(monkeypatch):
    whole = MultilabelScaling().fit(LOGITS, MARKS).predict_proba(NEW_LOGITS)
    monkeypatch.setattr(multilabel, "_MOST_CELLS", 10_000)
    sampled = MultilabelScaling().fit(LOGITS, MARKS).predict_proba(NEW_LOGITS)
    assert 0 < np.abs(sampled - whole).mean() < 0.01


@needs_real_data
@pytest.mark.parametrize("name", ["ptbxl_xresnet", "enron_mlp"])
def test_it_beats_platt_scaling_for_each_label(name):
    data = np.load(REAL_DATA / "multilabel" / f"{name}.npz")
    logits, marks, test = data["fit_logits"], data["fit_labels"], data["test_logits"]
    ours = MultilabelScaling().fit(logits, marks).predict_proba(test)
    gain = 0
    for at in np.flatnonzero(marks.any(axis=0)):
        platt = LogisticRegression().fit(logits[:, [at]], marks[:, at]).predict_proba(test[:, [at]])
        truth = data["test_labels"][:, at]
        gain += log_loss(truth, platt, labels=[0, 1]) - log_loss(truth, ours[:, at], labels=[0, 1])
    assert gain > 0.02


def test_the_threshold_is_that_of_conformal_risk_control_by_hand():
    # Three rows count. With the fourth that is to come, a total loss of 0.6 is allowed at α = 0.4.
    logits = np.array([[1.0, 4], [2, 0], [3, 5], [0, 0]])
    marks = np.array([[1, 1], [1, 0], [1, 1], [0, 0]])
    sets = LabelSets(alpha=[0.4, 0.25, 0.65]).conformalize(logits, marks, Sampling())
    assert [sets.threshold(alpha) for alpha in sets.alphas] == pytest.approx([2, 1, 3], abs=1e-5)
    with pytest.warns(CalibrantWarning, match="every set holds every label"):
        assert LabelSets(alpha=0.2).conformalize(logits, marks, Sampling()).threshold() == -np.inf


@pytest.mark.parametrize("copies", [1, 5])
def test_sets_keep_their_guarantee_on_few_rows_even_in_groups(copies):
    shares = []
    for seed in range(400):
        logits, marks = (np.repeat(one, copies, axis=0) for one in tagged(40, seed=seed + 9)[:2])
        design = Sampling(groups=np.arange(len(logits)) // copies if copies > 1 else None)
        lowest = LabelSets().conformalize(logits, marks, design).threshold()
        shares.append(held_share(NEW_LOGITS[:2000] >= lowest, NEW_MARKS[:2000]))
    assert 0.9 <= np.mean(shares) <= 0.94


def test_each_labels_recall_and_precision_hold_with_their_confidence():
    recalls, precisions, (new, _, chances) = [], [], tagged(40_000, seed=1)
    for seed in range(30):
        logits, marks, _ = tagged(1500, seed=seed + 9)
        with warnings.catch_warnings(action="ignore"):
            answer = fit(logits, marks, min_recall=0.8, min_precision=0.7).predict(new)
        recalls += list(chances.sum(axis=0, where=answer.label | answer.review) / chances.sum(0))
        precisions += [
            chances[rows, at].mean() for at, rows in enumerate(answer.label.T) if rows.any()
        ]
    assert np.mean(np.array(recalls) < 0.8) <= 0.15 and np.mean(recalls) < 0.88
    assert np.sum(np.array(precisions) < 0.7) <= 0.15 * 150 and np.median(precisions) < 0.8


def test_a_target_that_is_out_of_reach_is_said_and_sends_the_label_to_review():
    marks = MARKS.copy()
    marks[np.flatnonzero(marks[:, 4])[5:], 4] = 0
    with pytest.warns(CalibrantWarning, match="out of reach"):
        found = fit(labels=marks, min_recall={"ad": 0.9})
    answer = found.predict(NEW_LOGITS)
    assert (answer.review | answer.label)[:, 4].all() and not answer.review[:, :4].any()
    assert found.evaluation["verdict"]["trust"] != "yes"


def test_every_form_of_labels_gives_the_same_probabilities():
    names = [[tag for tag, mark in zip(TAGS, row, strict=True) if mark] for row in MARKS]
    table = pd.DataFrame(MARKS, columns=TAGS)
    forms = (
        names,
        pd.Series(list(map(set, names))),
        [np.flatnonzero(row).tolist() for row in MARKS],
        MARKS.astype(bool).tolist(),
        sparse.csr_array(MARKS),
        [str(np.array(row)) for row in names],
        table[sorted(TAGS)],
        table.to_dict("records"),
    )
    expected = fit().predict(NEW_LOGITS).probabilities
    for labels in forms:
        assert_allclose(fit(labels=labels).predict(NEW_LOGITS).probabilities, expected)
    whole = (
        pd.DataFrame(expit(LOGITS), columns=TAGS).add_prefix("prob_").join(table.add_prefix("is_"))
    )
    found = fit(whole, [f"is_{tag}" for tag in TAGS], classes=None)
    answer = found.predict(probabilities=expit(NEW_LOGITS))
    assert found.classes == TAGS and np.abs(answer.probabilities - expected).mean() < 0.01


def test_unknown_labels_are_left_out_and_a_bias_in_them_is_told():
    is_unknown = np.random.default_rng(0).random(MARKS.shape) < [0, 0.5, 0.5, 0.5, 0.5]
    found = fit(labels=np.ma.array(MARKS * ~is_unknown, mask=is_unknown))
    assert np.abs(found.predict(NEW_LOGITS).probabilities - NEW_CHANCES).mean() < 0.015
    assert found.evaluation["verdict"]["trust"] == "yes"
    only_flagged = np.where((LOGITS < -2) & (np.arange(5) > 0), np.nan, MARKS)
    with pytest.warns(CalibrantWarning, match="depends on its score"):
        assert fit(labels=only_flagged).evaluation["verdict"]["trust"] == "unknown"
    with pytest.raises(InputError, match="Write 0"):
        fit(labels=np.where(MARKS == 1, 1, np.nan))


@pytest.mark.parametrize(
    "setting",
    [
        {"max_error": 0.05},
        {"costs": {"miss": 2, "false_alarm": 1}},
        {"per": "class"},
        {"score": "aps"},
        {"keep_prediction": True},
        {"guard": True},
        {"review_capacity": 0.1},
        {"positive": "spam"},
        {"other_classes": ["x"]},
    ],
)
def test_a_setting_for_one_class_per_row_is_refused(setting):
    with pytest.raises(ConfigError, match=f"{next(iter(setting))} cannot be set"):
        fit(**setting)


def test_bad_input_is_named(bundle):
    for labels in (MARKS, [["spam", "ad"]] * 4000):
        with pytest.raises(InputError, match='task="multilabel"'):
            calibrant.fit(LOGITS, labels, classes=TAGS)
    for labels, problem in (
        (2 * MARKS - 1, "'-1' is not 0 or 1"),
        (MARKS[:, :4], "have 4 columns"),
        ([["spam"]] * 7 + [["spma"]] * 3993, "row 7.*spma"),
    ):
        with pytest.raises(InputError, match=problem):
            fit(labels=labels)
    for methods in (["isotonic", "structured"], {"structured": {"penalty": 9}}):
        with pytest.raises(ConfigError, match="no multi-label form"):
            fit(methods=methods)
    with pytest.raises(InputError, match="order in `classes`"):
        fit(
            [
                [{"label": t, "score": p} for t, p in zip(TAGS, row, strict=True)]
                for row in expit(LOGITS)
            ],
            classes=None,
        )
    with pytest.warns(CalibrantWarning, match="'spam', 'insult' do not follow"):
        fit(labels=MARKS[:, [0, 2, 1, 3, 4]])
    with pytest.warns(CalibrantWarning, match="same order"):
        assert fit(labels=MARKS[::-1]).evaluation["verdict"]["trust"] != "yes"
    for refused in (lambda: calibrant.Guard(bundle), lambda: calibrant.estimate(bundle, LOGITS)):
        with pytest.raises(InputError, match="multi-label"):
            refused()


def test_a_saved_bundle_and_its_onnx_file_answer_alike(bundle, tmp_path):
    bundle.save(tmp_path / "bundle")
    logits = np.float32(NEW_LOGITS[:500])
    logits[0, :2] = np.inf, -np.inf
    answer = calibrant.load(tmp_path / "bundle").predict(logits, alpha=0.3)
    assert answer.sets.sum() < bundle.predict(logits).sets.sum() and answer.review.any()
    write_onnx(bundle, tmp_path / "model.onnx", alpha=0.3)
    session, logits[-1, 0] = onnxruntime.InferenceSession(tmp_path / "model.onnx"), np.nan
    names = ["probabilities", "label", "sets", "review"]
    for name, found in zip(names, session.run(names, {"logits": logits}), strict=True):
        assert_allclose(found[:-1], getattr(answer, name)[:-1], atol=1e-6)
    assert session.run(["valid"], {"logits": logits})[0].tolist() == [True] * 499 + [False]
    frame = answer.to_frame()
    assert frame["predicted"][0][0] == "toxic" and frame["prob_spam"][0] < 1e-3


def test_the_monitor_is_quiet_on_like_rows_and_names_a_rare_label_that_has_changed(bundle):
    assert calibrant.monitor(bundle, NEW_LOGITS, NEW_MARKS).status == "no shift"
    assert calibrant.monitor(bundle, NEW_LOGITS + 3).shift
    assert "assigned “ad”" in str(calibrant.monitor(bundle, NEW_LOGITS - [0, 0, 0, 0, 20]))
    marks = NEW_MARKS.copy()
    marks[::15, 4] = 1
    check = calibrant.monitor(bundle, NEW_LOGITS, marks)
    assert check.broken and "the label “ad”" in str(check)


def test_the_monitor_learns_nothing_from_rows_that_were_labelled_for_having_a_label(bundle):
    reported = (NEW_MARKS[:, 3] == 1) | (np.arange(6000) % 10 == 0)
    check = calibrant.monitor(bundle, NEW_LOGITS, np.where(reported[:, None], NEW_MARKS, np.nan))
    assert check.labels.is_in_doubt and not check.broken


def test_the_report_lists_each_label(bundle, tmp_path):
    page = bundle.write_report(tmp_path / "report.html").read_text()
    assert all(tag in page for tag in TAGS) and "of a row&#39;s true labels" in page


def test_compare_refuses_it(tmp_path):
    np.savez(path := tmp_path / "tags.npz", logits=LOGITS, labels=MARKS)
    with pytest.raises(InputError, match="is multi-label"):
        calibrant.compare(path, task="multilabel")


def test_sets_hold_all_true_labels_though_the_hard_ones_are_seldom_known():
    logits, marks, _ = tagged(12_000)
    is_unknown = np.random.default_rng(0).random(marks.shape) < [0, 0, 0.8, 0.8, 0.8]
    found = fit(logits, np.where(is_unknown, np.nan, marks))
    assert held_share(found.predict(NEW_LOGITS).sets, NEW_MARKS) == pytest.approx(0.9, abs=0.015)
    only_rare = np.where(np.arange(5) < 3, np.nan, NEW_MARKS)
    with pytest.warns(CalibrantWarning, match="No row says"):
        assert not calibrant.monitor(found, NEW_LOGITS, only_rare).broken
    with pytest.warns(CalibrantWarning, match="No row says whether 'ad'"):
        found = fit(labels=np.where(np.arange(5) == 4, np.nan, MARKS))
    assert found.evaluation["verdict"]["trust"] == "unknown"


def test_a_case_control_sample_keeps_its_promises_in_the_population():
    logits, marks, _ = tagged(40_000)
    weights = np.where(marks.any(axis=1), 10, 100)
    kept = np.random.default_rng(0).random(len(marks)) < 1 / weights
    found = fit(logits[kept], marks[kept], sample_weight=weights[kept], weight_kind="sampling")
    assert 0.88 < held_share(found.predict(NEW_LOGITS).sets, NEW_MARKS) < 0.93
    assert found.evaluation["verdict"]["trust"] != "no"


def test_a_stored_label_says_nothing_of_a_label_that_its_model_lacked():
    [text] = label_texts(np.array([[1, 0]]), ["a", "b"])[1]
    assert from_texts([text, None], ["b", "a"]).tolist() == [[0, 1], [-1, -1]]
    with pytest.warns(CalibrantWarning, match="other labels"):
        assert from_texts([text], ["a", "b", "c"]).tolist() == [[-1, -1, -1]]
    [other] = label_texts(np.array([[1, 1]]), ["a", "c"])[1]
    readings = [(["a", "b"], np.array([text])), (["a", "c"], np.array([other]))]
    assert from_texts(merged_texts(readings, "")[1], ["a", "b", "c", "d"]).tolist() == [
        [1, 0, 1, -1]
    ]
    with pytest.raises(InputError, match="differently"):
        merged_texts([readings[0], (["a", "b"], np.array(['{"b": true}']))], "")


def test_with_two_labels_a_pair_that_may_be_positions_is_refused():
    assert MultilabelMatcher("ab").indicators([[0, 1], [0, 0]]).tolist() == [[0, 1], [0, 0]]
    assert MultilabelMatcher("ab").indicators([[0, 1], [1]]).tolist() == [[1, 1], [0, 1]]
    with pytest.raises(InputError, match="by name"):
        MultilabelMatcher("ab").indicators([[0, 1]])
