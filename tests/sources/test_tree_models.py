from pathlib import Path

import lightgbm
import numpy as np
import pandas as pd
import pytest
import xgboost
from numpy.testing import assert_allclose, assert_array_equal

from calibrant.core.errors import CalibrantWarning, ConfigError, InputError, captured_warnings
from calibrant.core.inputs.features import as_features
from calibrant.core.numerics import softmax

DATA = {"path": "table.csv"}
both_libraries = pytest.mark.parametrize("kind", ["xgboost", "lightgbm"])


@pytest.fixture
def inputs():
    """Categories out of sort order, integer categories, and missing values of both kinds."""
    rng = np.random.default_rng(0)
    return pd.DataFrame(
        {
            "age in years": np.where(rng.random(400) < 0.1, np.nan, rng.integers(18, 80, 400)),
            "job": pd.Categorical(rng.choice(["vet", "cook", None], 400), ["vet", "cook"]),
            "zone": pd.Categorical(rng.choice([30, 10, 20], 400), [30, 10, 20]),
        }
    )


@pytest.fixture
def train(inputs):
    """Save a model, and its table with the columns reversed. Return it, and its settings."""

    def train(kind, classes=2, features=inputs, **options):
        score = (inputs.job == "vet") * 1 + (inputs.zone == 10) + (inputs["age in years"] > 40)
        labels = score % classes
        inputs.assign(label=labels).iloc[:, ::-1].to_csv("table.csv", index=False)
        options |= {"n_estimators": 6, "n_jobs": 1}
        if kind == "xgboost":
            model = xgboost.XGBClassifier(enable_categorical=True, **options)
            model.fit(features, labels, eval_set=[(features, labels[::-1])], verbose=False)
            model.save_model("model.ubj")
            return model, {"kind": kind, "weights": "model.ubj"}
        model = lightgbm.LGBMClassifier(verbose=-1, **options).fit(features, labels)
        model.booster_.save_model("model.txt")
        return model, {"kind": kind, "weights": "model.txt"}

    return train


@both_libraries
@pytest.mark.parametrize("name", ["table.csv", "table.parquet"])
def test_binary_margins_and_shap_values_are_the_librarys(extract, train, inputs, kind, name):
    model, settings = train(kind)
    inputs.to_parquet("table.parquet")
    rows = extract({"path": name}, settings, shard_rows=150)
    assert_allclose(softmax(rows.logits), model.predict_proba(inputs), atol=1e-6)
    assert not rows.logits[:, 0].any()
    assert (rows.schema.feature_kind, rows.schema.feature_names) == ("shap", tuple(inputs))
    assert np.ptp(rows.logits[:, 1] - rows.features.sum(axis=1)) < 1e-5


@both_libraries
def test_multiclass_shap_values_are_named_by_class(extract, train, inputs, kind):
    model, settings = train(kind, classes=3)
    rows = extract(DATA | {"classes": ["C", "A", "B"]}, settings)
    assert_allclose(softmax(rows.logits), model.predict_proba(inputs), atol=1e-6)
    of_a = [rows.schema.feature_names.index(f"{column} (class A)") for column in inputs]
    assert np.ptp(rows.logits[:, 1] - rows.features[:, of_a].sum(axis=1)) < 1e-5


@both_libraries
def test_leaves_or_no_features(extract, train, inputs, kind):
    model, settings = train(kind, classes=3)
    rows = extract(DATA, settings | {"features": "leaves"})
    leaves = model.apply(inputs) if kind == "xgboost" else model.predict(inputs, pred_leaf=True)
    assert_array_equal(rows.features, leaves)
    assert rows.schema.feature_kind == "leaves"
    assert extract(DATA, settings | {"features": "none"}).features is None


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("xgboost", {"early_stopping_rounds": 3}),
        ("lightgbm", {"sigmoid": 2.5}),
        ("lightgbm", {"boosting_type": "rf", "subsample": 0.5, "subsample_freq": 1}),
    ],
)
def test_options_that_change_the_raw_score_are_respected(extract, train, inputs, kind, options):
    model, settings = train(kind, **options)
    assert kind != "xgboost" or model.best_iteration + 1 < model.get_booster().num_boosted_rounds()
    rows = extract(DATA, settings)
    assert_allclose(softmax(rows.logits), model.predict_proba(inputs), atol=1e-6)
    assert np.ptp(rows.logits[:, 1] - rows.features.sum(axis=1)) < 1e-5


@pytest.mark.parametrize(
    ("kind", "objective", "classes"),
    [("xgboost", "binary:hinge", 2), ("lightgbm", "multiclassova", 3)],
)
def test_an_objective_without_logits_is_refused(extract, train, kind, objective, classes):
    _, settings = train(kind, classes, objective=objective)
    with pytest.raises(ConfigError, match=f"'{objective}', whose raw output is not a logit"):
        extract(DATA, settings)


@both_libraries
def test_a_new_category_counts_as_missing_with_a_warning(extract, train, kind):
    _, settings = train(kind)
    Path("table.csv").write_text("age in years,job,zone\n50,?,10\n50,pilot,10.0\n50,vet,10\n")
    with pytest.warns(CalibrantWarning, match="line 3, column 'job'.*'pilot'"):
        missing, new, known = extract(DATA, settings).logits[:, 1]
    assert missing == new != known


@both_libraries
def test_a_model_without_names_needs_its_columns_listed(extract, train, inputs, kind):
    matrix = inputs[["zone", "age in years"]].to_numpy(float)
    model, settings = train(kind, features=matrix)
    with pytest.raises(ConfigError, match="stores no column names"):
        extract(DATA, settings)
    rows = extract(DATA, settings | {"columns": ["zone", "age in years"]})
    assert_allclose(softmax(rows.logits), model.predict_proba(matrix), atol=1e-6)


def test_categories_that_xgboost_damages_are_never_used_silently(extract, train, inputs):
    inputs["job"] = inputs.job.cat.rename_categories({"cook": "é"})
    model, settings = train("xgboost")
    try:
        rows = extract(DATA, settings)
    except InputError as error:
        assert "outside ASCII" in str(error)
    else:
        assert_allclose(softmax(rows.logits), model.predict_proba(inputs), atol=1e-6)


def test_categories_that_lightgbm_cannot_place_are_refused(extract, train, inputs):
    _, settings = train("lightgbm", features=inputs.assign(job=inputs.job.cat.as_ordered()))
    with pytest.raises(ConfigError, match="cannot be matched"):
        extract(DATA, settings)


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ("age in years,jobs,zone\n50,vet,10\n", "lacks a column.*Did you mean 'jobs'"),
        ("age in years,job,zone\n50,vet,10\nold,vet,10\n", "line 3, column 'age in years'"),
        ("age in years,job,zone\n50,vet,10\ninf,vet,10\n", "line 3: XGBoost takes no infinite"),
    ],
)
def test_a_bad_table_is_explained(extract, train, table, message):
    _, settings = train("xgboost")
    Path("table.csv").write_text(table)
    with pytest.raises(InputError, match=message):
        extract(DATA, settings)


@both_libraries
def test_a_file_that_is_no_model_is_refused(extract, train, inputs, kind):
    _, settings = train(kind)
    inputs.to_pickle("model.pkl")
    with pytest.raises(InputError, match="A pickle is never loaded"):
        extract(DATA, settings | {"weights": "model.pkl"})


@both_libraries
def test_the_models_own_columns_are_features_as_in_a_predictions_file(extract, train, inputs, kind):
    _, settings = train(kind)
    rows = extract(DATA, settings | {"features": "columns"}, shard_rows=150)
    assert (rows.schema.feature_kind, rows.schema.feature_names) == ("columns", tuple(inputs))
    assert rows.schema.categories == {"job": ("vet", "cook"), "zone": ("30", "10", "20")}
    assert_array_equal(rows.features, as_features(inputs))


@pytest.mark.parametrize("missing", [0, -999])
def test_a_value_that_stood_for_missing_is_reported_and_can_be_set(extract, missing):
    from scipy.sparse import csr_matrix

    rng = np.random.default_rng(0)
    values = np.where(rng.random((600, 3)) < 0.4, missing, rng.integers(1, 9, (600, 3)))
    labels = np.where(values == missing, 9, values).sum(axis=1) > 19
    model = xgboost.XGBClassifier(n_estimators=9, n_jobs=1, missing=missing or np.nan)
    given = values if missing else csr_matrix(values)
    model.fit(given, labels).save_model("model.ubj")
    pd.DataFrame(values, columns=list("abc")).to_csv("table.csv", index=False)
    settings = {"kind": "xgboost", "weights": "model.ubj", "columns": list("abc")}
    with pytest.warns(CalibrantWarning, match=f"set model.missing to {missing}"):
        extract(DATA, settings)
    rows = extract(DATA, settings | {"missing": missing})
    assert_allclose(softmax(rows.logits), model.predict_proba(given), atol=1e-6)

    model.set_params(missing=np.nan).fit(values, labels).save_model("model.ubj")
    with captured_warnings() as warnings:
        assert_allclose(
            softmax(extract(DATA, settings).logits), model.predict_proba(values), atol=1e-6
        )
    assert not warnings


def test_a_linear_booster_gives_its_own_probabilities(extract, inputs):
    table = inputs[["age in years"]].assign(other=range(400))
    table.to_csv("table.csv", index=False)
    model = xgboost.XGBClassifier(booster="gblinear", n_estimators=5, n_jobs=1)
    model.fit(table, table.iloc[:, 0] > 40).save_model("model.ubj")
    rows = extract(DATA, {"kind": "xgboost", "weights": "model.ubj"})
    assert_allclose(softmax(rows.logits), model.predict_proba(table), atol=1e-6)


def test_a_blank_category_is_not_a_missing_value(extract):
    table = pd.DataFrame({"job": pd.Categorical(["", None, "vet", "cook"] * 200)})
    model = lightgbm.LGBMClassifier(verbose=-1, n_estimators=5, n_jobs=1)
    model.fit(table, [1, 0, 1, 0] * 200).booster_.save_model("model.txt")
    table.to_parquet("table.parquet")
    table.assign(id=range(800)).to_csv("table.csv", index=False)
    settings = {"kind": "lightgbm", "weights": "model.txt"}
    rows = extract({"path": "table.parquet"}, settings)
    assert_allclose(softmax(rows.logits), model.predict_proba(table), atol=1e-6)
    with pytest.warns(CalibrantWarning, match="blank category"):
        extract(DATA, settings)
