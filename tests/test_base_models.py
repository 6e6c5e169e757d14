"""Naming base models in Python and in files, telling their scores apart, and comparing them."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import calibrant
from calibrant import CalibrantWarning, InputError
from calibrant.adapters.files.predictions.reader import read_predictions
from calibrant.core.rows import Schema, concatenate
from calibrant.engine.config.data import DataSettings
from calibrant.engine.fit.bundling import fit_bundle
from calibrant.engine.loop.attribution import other_models_share
from calibrant.engine.monitor.comparison import answers_to, compare
from tests.synthetic import (
    CLASSES,
    as_rows,
    make_bundle,
    make_params,
    overconfident,
    predictions_table,
    production_of,
)

QUICK = {"methods": ["temperature"], "max_error": 0.2}
TABLE = predictions_table(2000)
MIXED = pd.concat(
    [TABLE.assign(model_version="m1"), predictions_table(500, seed=1).assign(model_version="m2")]
)


@pytest.fixture(scope="module")
def bundle():
    return calibrant.fit(TABLE, "label", model_version="m1", **QUICK)


def test_a_bundle_knows_its_model_and_refuses_anothers_scores(bundle, tmp_path):
    bundle.save(tmp_path)
    assert calibrant.load(tmp_path).model_version == "m1" and "Base model: m1" in repr(bundle)
    assert len(bundle.predict(TABLE, model_version="m1").label) == 2000
    for use in (
        lambda: bundle.predict(TABLE, model_version="m2"),
        lambda: bundle.predict(TABLE.assign(model_version="m2")),
        lambda: bundle.predict({"logits": [[1, 2, 3]], "model_version": "m2"}),
        lambda: calibrant.evaluate(bundle, TABLE, "label", model_version="m2"),
        lambda: calibrant.monitor(bundle, TABLE.assign(model_version="m2")),
        lambda: calibrant.load(tmp_path, model_version="m2"),
    ):
        with pytest.raises(InputError, match="base model 'm2', but the bundle was fitted for 'm1'"):
            use()


def test_a_fit_takes_the_name_from_its_table_and_refuses_two(bundle):
    assert calibrant.fit(TABLE.assign(model_version=7), "label", **QUICK).model_version == "7"
    for use in (lambda: calibrant.fit(MIXED, "label"), lambda: bundle.predict(MIXED)):
        with pytest.raises(InputError, match="several base models in model_version: 'm1', 'm2'"):
            use()


def test_a_column_that_is_named_as_a_segment_declares_nothing():
    fitted = calibrant.fit(MIXED.drop(columns="id"), "label", segments="model_version", **QUICK)
    assert fitted.model_version is None and len(fitted.predict(MIXED).label) == 2500


def test_a_bundle_with_no_name_says_that_it_cannot_tell():
    with pytest.warns(CalibrantWarning, match="whether it is for 'm2' is unknown"):
        make_bundle().predict([[9.0, 0, 0]], model_version="m2")


def test_the_commands_read_one_models_rows(run):
    MIXED.to_csv("both.csv", index=False)
    assert "Choose one with --model-version" in run("fit", "both.csv", "-o", "b", exit_code=2)
    told = run("fit", "both.csv", "-o", "b", "--model-version", "m1", "--method", "temperature")
    assert "base model 'm1'; left out 500 rows with another model_version" in told

    predict = "predict", "both.csv", "-o", "out.csv", "--model", "b"
    assert "several base models" in run(*predict, exit_code=2)
    assert "fitted for 'm1'" in run(*predict, "--model-version", "m2", exit_code=2)
    run(*predict, "--model-version", "m1")
    assert pd.read_csv("out.csv")["model_version"].tolist() == ["m1"] * 2000

    MIXED[1990:2010].replace({"m2": None}).to_csv("blanks.csv", index=False)
    assert "Only some rows name" in run("monitor", "blanks.csv", "--model", "b", exit_code=2)
    MIXED[2000:].to_csv("new.csv", index=False)
    for command in ("evaluate", "monitor"):
        assert "fitted for 'm1'" in run(command, "new.csv", "--model", "b", exit_code=2)
    assert "no rows of the base model 'm1'" in run(
        "evaluate", "new.csv", "--model-version", "m1", exit_code=2
    )


def test_an_error_names_its_line_in_the_whole_file(tmp_path):
    table = MIXED.reset_index(drop=True).astype({"logit_ham": object})
    table.loc[[5, 2003], "logit_ham"] = "oops"
    table.to_csv(path := tmp_path / "both.csv", index=False)
    with pytest.raises(InputError, match="line 2005, column 'logit_ham'"):
        read_predictions(path, DataSettings(model_version="m2"))


@given(
    st.lists(st.sampled_from(["m1", "m2", None]), min_size=1, max_size=20),
    st.sampled_from(["csv", "parquet", "jsonl"]),
)
def test_each_row_is_read_for_its_own_model_and_no_other(tmp_path_factory, names, suffix):
    table = TABLE[: len(names) + 1].assign(model_version=[*names, "m1"])
    path = tmp_path_factory.mktemp("mixed") / f"rows.{suffix}"
    if suffix == "jsonl":
        table.to_json(path, orient="records", lines=True)
    else:
        getattr(table, f"to_{suffix}")(path, index=False)
    for name, part in table.groupby(table["model_version"].fillna("")):
        rows = read_predictions(path, DataSettings(model_version=name))
        assert (rows.ids.tolist(), rows.schema.model_version) == (list(part["id"]), name or None)


# Telling another model's scores from drift

REORDERED = Schema(("eggs", "spam", "ham"))


def scored(rows, seed, temperature=2.5, **how):
    return as_rows(*overconfident(rows, 3, temperature, seed, **how), prefix=f"{seed}-")


def unlabelled(rows):
    return replace(rows, labels=np.full(len(rows), -1))


@pytest.fixture(scope="module")
def own():
    return make_bundle()


@pytest.fixture(scope="module")
def others():
    """One that is far less confident, and one that differs only in its order of classes."""
    rows = replace(scored(4000, 9), schema=REORDERED)
    return make_bundle(temperature=0.8, seed=8), fit_bundle(rows[:2000], rows[2000:], make_params())


@pytest.mark.parametrize("share", [0.2, 0.5, 1])
def test_scores_alone_show_the_share_of_a_model_on_another_scale(own, others, share):
    count = int(3000 * share)
    rows = concatenate([scored(3000, 1, 0.8)[:count], scored(3000, 2)[count:]])
    assert other_models_share(unlabelled(rows), own, others[0], 0.05) == pytest.approx(
        share, abs=0.07
    )


@pytest.mark.parametrize("share", [0.1, 0.5, 1])
def test_labels_show_the_share_of_a_model_with_another_order_of_classes(own, others, share):
    count, rows = int(1000 * share), scored(1000, 1)
    theirs = np.array([CLASSES.index(name) for name in REORDERED.classes])[rows.labels]
    rows = replace(rows, labels=np.where(np.arange(1000) < count, theirs, rows.labels))
    assert other_models_share(unlabelled(rows), own, others[1], 0.05) == 0
    assert other_models_share(rows, own, others[1], 0.05) == pytest.approx(share, abs=0.05)


@pytest.mark.parametrize(
    "drift",
    [{}, {"temperature": 5}, {"temperature": 1.7}, {"bias": np.array([1.5, 0, 0])}, {"spread": 3}],
    ids=str,
)
def test_ordinary_drift_is_not_taken_for_another_model(own, others, drift):
    for seed in range(1, 4):
        rows = scored(3000, seed, **drift)
        for other in others:
            assert not other_models_share(rows, own, other, 0.05)
            assert not other_models_share(unlabelled(rows), own, other, 0.05)


# Comparing


def test_the_paired_intervals_are_scipys():
    costs = {"decisions": {"costs": {"review": 0.3}, "max_error": 0.15}}
    bundles = {"a": make_bundle(**costs), "b": make_bundle(temperature=1, **costs)}
    rows = scored(1500, 1)
    noisy = replace(rows, logits=rows.logits + scored(1500, 2).logits / 2)[::-1][:1000]
    answers = {
        name: answers_to(rows.ids, bundles[name], production_of([one]))
        for name, one in zip(bundles, (rows, noisy), strict=True)
    }
    found = compare(rows, answers, same_costs=True)
    assert (found["rows"], list(found["figures"])) == (1000, ["nll", "error", "automated", "cost"])

    def figures(bundle, rows):
        answer, labels = bundle.predict(rows.logits), np.array(CLASSES)[rows.labels]
        is_reviewed = answer.action == "review"
        return {
            "nll": -np.log(answer.probabilities[np.arange(len(rows)), rows.labels]),
            "error": 1.0 * (answer.label != rows.labels),
            "automated": 1.0 * ~is_reviewed,
            "cost": np.where(is_reviewed, 0.3, np.asarray(answer.action) != labels),
        }

    first, second = figures(bundles["a"], rows[500:]), figures(bundles["b"], noisy[::-1])
    for name, figure in found["figures"].items():
        expected = stats.ttest_rel(second[name], first[name]).confidence_interval(0.95)
        assert (figure["difference"]["low"], figure["difference"]["high"]) == pytest.approx(
            expected, abs=1e-5
        )
        assert figure["values"][0]["value"] == pytest.approx(first[name].mean(), abs=1e-5)
    assert list(compare(unlabelled(rows), answers, True)["figures"]) == ["automated"]
    assert compare(rows[:520], answers, True) is None
