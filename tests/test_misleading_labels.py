"""Labels of a class that the model lacks, and labels on only the confident rows."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import calibrant
from calibrant import CalibrantWarning, InputError
from tests.synthetic import CLASSES, make_bundle, overconfident, predictions_table

QUICK = ("--method", "temperature", "--max-error", "0.15")


@pytest.fixture(scope="module")
def bundle():
    return make_bundle(8000)


@pytest.fixture(scope="module")
def with_toast():
    table = predictions_table(3000, seed=1)
    return table.assign(label=table["label"].mask(table.index % 5 == 0, "toast"))


def test_a_confirmed_class_that_the_model_lacks_is_an_error_and_a_miss(bundle, with_toast):
    with pytest.raises(InputError, match="other_classes"):
        calibrant.evaluate(bundle, with_toast, "label")
    result = calibrant.evaluate(bundle, with_toast, "label", other_classes=["toast"])
    answer, labels = bundle.predict(with_toast), with_toast["label"].to_numpy()
    is_wrong = np.array(answer.label_names) != labels
    covered = [label in names for label, names in zip(labels, answer.set_names, strict=True)]
    coverage, accepted_error, *_ = result.promises
    assert result.calibrated["accuracy"] == pytest.approx(1 - is_wrong.mean())
    assert coverage["observed"] == pytest.approx(np.mean(covered))
    assert accepted_error["observed"] == pytest.approx(is_wrong[answer.accept].mean())
    assert coverage["state"] == accepted_error["state"] == "broken"
    assert calibrant.monitor(bundle, with_toast, other_classes=["toast"]).broken


def test_the_commands_count_it_too_and_still_refuse_a_typo(run, bundle, with_toast):
    bundle.save("bundle")
    with_toast.to_csv("new.csv", index=False)
    evaluate = "evaluate", "new.csv", "--model", "bundle"
    assert "--other-classes" in run(*evaluate, exit_code=2)
    assert "toast" in run(*evaluate, "--other-classes", "tost", exit_code=2)
    expected = calibrant.evaluate(bundle, with_toast, "label", other_classes=["toast"]).promises
    assert run(*evaluate, "--other-classes", "toast", "--json")["promises"] == expected


def test_a_fit_allows_for_it():
    table = predictions_table(16_000)
    table["label"] = table["label"].mask(table.index % 25 == 0, "toast")
    settings = {"methods": ["temperature"], "max_error": 0.15, "other_classes": ["toast"]}
    fitted = calibrant.fit(table[:8000], "label", **settings)
    coverage, accepted_error, *_ = calibrant.evaluate(fitted, table[8000:], "label").promises
    assert fitted.classes == CLASSES
    assert coverage["observed"] > 0.885 and accepted_error["observed"] < 0.155


def confident_only(count):
    table = predictions_table(6000)
    gaps = np.diff(np.sort(table.filter(like="logit").to_numpy())[:, -2:]).ravel()
    return table.assign(label=table["label"].where(gaps >= np.sort(gaps)[-count]))


@pytest.mark.parametrize("count", [200, 300])
def test_labels_on_confident_rows_alone_make_the_verdict_unknown_everywhere(run, count):
    confident_only(count).to_csv("scores.csv", index=False)
    printed = run("fit", "scores.csv", "-o", "bundle", *QUICK, "--json")
    fitted = calibrant.load("bundle")
    assert printed["verdict"]["trust"] == fitted.evaluation["verdict"]["trust"] == "unknown"
    assert {promise["state"] for promise in printed["promises"]} == {"unknown"}
    for text in (json.dumps(printed), repr(fitted), Path("bundle/report.html").read_text()):
        assert "not representative" in text and "can be trusted on" not in text
    again = run("evaluate", "scores.csv", "--model", "bundle", "--json")
    assert again["verdict"]["trust"] == "unknown"
    assert not calibrant.estimate(fitted, overconfident(2000, 3)[0]).reliable


def test_the_same_in_python_but_not_for_labels_on_a_random_share():
    settings = {"methods": ["temperature"], "max_error": 0.15}
    with pytest.warns(CalibrantWarning):
        biased = calibrant.fit(confident_only(300), "label", **settings)
    assert biased.evaluation["verdict"]["trust"] == "unknown"
    table = predictions_table(6000)
    with pytest.warns(CalibrantWarning, match="with no label"):
        fair = calibrant.fit(table.assign(label=table["label"][::2]), "label", **settings)
    assert fair.evaluation["verdict"]["trust"] == "yes"


def test_a_bundle_that_tests_worse_than_the_model_is_never_trusted():
    """The model is right on all of 200 rows but one, which a calibrator is then sure of."""
    logits = np.random.default_rng(0).normal(0, 1, (200, 3))
    logits[np.arange(200), labels := np.arange(200) % 3] += 8
    sharp = make_bundle(4000, temperature=0.05)
    labels[0] = 1
    result = calibrant.evaluate(sharp, pd.DataFrame(logits, columns=CLASSES), labels)
    assert result.calibrated["nll"] > 2 * result.uncalibrated["nll"]
    assert result.verdict["trust"] != "yes"
