"""A table's own columns as features: categories, missing values, and the groups in the report."""

import html
import json
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import calibrant
from calibrant import CalibrantWarning, InputError
from calibrant.adapters.files.predictions.reader import read_predictions
from calibrant.adapters.files.rows import read_rows, write_rows
from calibrant.core.inputs.features import are_codes, as_features, codes_of
from calibrant.engine.config.data import DataSettings
from calibrant.engine.gate.gate import Champion, why_incomparable
from calibrant.serving import Service
from calibrant.serving.schemas import PredictRequest, parsed
from tests.synthetic import ROOT, customers

COLUMNS = ["age", "plan", "zone", "spend"]
QUICK = {"methods": ["platt", "boosted"], "score": "lac", "max_error": 0.3}


@pytest.fixture(scope="module")
def bundle():
    return calibrant.fit(customers(16_000), "label", features=COLUMNS, **QUICK)


@given(texts=st.lists(st.text(max_size=8), min_size=1, max_size=6))
def test_a_code_is_known_for_one_and_depends_on_no_other_row(texts):
    codes = codes_of(np.array(texts))
    assert (are_codes(codes) | np.isnan(codes)).all()
    assert_array_equal(codes, [codes_of(np.array([text]))[0] for text in texts])


def test_every_form_of_a_table_gives_the_same_answer(bundle):
    new = customers(200, 1)
    expected, own = bundle.predict(new).probabilities, new[COLUMNS]
    forms = [
        own.iloc[:, ::-1],
        own.astype({"zone": float, "plan": "category", "age": "Int64"}),
        own.astype(object).where(own.notna(), None).to_numpy().tolist(),
        own.astype(str).fillna("?").to_numpy(str),
        pa.Table.from_pandas(own),
        as_features(own),
    ]
    for features in forms:
        assert_array_equal(bundle.predict(new.logit, features).probabilities, expected)
    assert np.ptp(expected[:, 1] - bundle.predict(new.assign(age=30)).probabilities[:, 1]) > 0.2


@pytest.mark.parametrize("name", ["new.csv", "new.parquet", "new.jsonl"])
def test_files_answer_as_python_does(bundle, run, name):
    new = customers(200, 1)
    new.to_csv("new.csv", index=False, na_rep="NA"), new.to_parquet("new.parquet")
    new.to_json("new.jsonl", orient="records", lines=True)
    bundle.save("bundle")
    run("predict", name, "--model", "bundle", "-o", "out.csv")
    assert_allclose(
        pd.read_csv("out.csv").prob_1, bundle.predict(new).probabilities[:, 1], atol=1e-6
    )


def test_the_service_takes_rows_or_columns_with_text_and_nulls(bundle, tmp_path):
    bundle.save(tmp_path)
    rows = [[None, "trial", 10, 5.5], [61, "monthly", "30", 80]]
    expected = bundle.predict([0.0, 0.0], rows).probabilities
    assert expected[0, 1] < 0.4 < 0.7 < expected[1, 1]
    with Service(tmp_path) as service:
        for features in (rows, dict(zip(COLUMNS, zip(*rows, strict=True), strict=True))):
            body = json.dumps({"logits": [0, 0], "features": features})
            answer = service.predict(**dict(parsed(PredictRequest, body)))
            assert_array_equal(answer.prediction.probabilities, expected)


def test_what_the_fit_never_saw_warns_or_is_refused(bundle):
    new = customers(50, 1)
    with pytest.warns(CalibrantWarning, match="category of 'plan' that the fit did not see"):
        bundle.predict(new.assign(plan=new.plan.astype("category").cat.codes))
    with pytest.warns(
        CalibrantWarning, match="'spend' is missing in 100% of these rows, and was in 0%"
    ):
        bundle.predict(new.assign(spend=np.nan))
    with pytest.warns(CalibrantWarning, match="'age' lies far outside the fit's 18 to 79"):
        bundle.predict(new.assign(age=12 * new.age))
    with pytest.raises(InputError, match="features lack 'age'"):
        bundle.predict(new.drop(columns="age"))
    with pytest.raises(InputError, match="'age' holds 'old' at row 0, which is not a number"):
        bundle.predict(new.assign(age="old"))
    with pytest.raises(InputError, match="features hold inf at row 0, column 3"):
        bundle.predict(new.assign(spend=np.inf))


@pytest.mark.parametrize(
    ("values", "warning"),
    [
        (["01234", "1234"], "count as one"),
        ([f"2026-03-{day}" for day in range(10, 30)], "or dates"),
    ],
)
def test_categories_that_merge_or_are_dates_warn(values, warning):
    table = customers(600).assign(zone=pd.Categorical(np.resize(values, 600)))
    with pytest.warns(CalibrantWarning, match=warning):
        calibrant.fit(table, "label", features=["zone"], **QUICK | {"methods": ["platt"]})


def test_missing_values_are_refused_unless_the_features_are_columns():
    table = customers(600).fillna({"age": 40})
    fit = {"features": ["age", "spend"], **QUICK | {"methods": {"boosted": {"trees": 5}}}}
    with pytest.raises(InputError, match="None was missing in the fit"):
        calibrant.fit(table, "label", **fit).predict(table.assign(age=np.nan))
    lenient = calibrant.fit(table, "label", feature_kind="columns", **fit)
    assert np.isfinite(lenient.predict(table.assign(age=np.nan)).probabilities).all()


def test_a_file_shows_its_categories_and_stored_rows_keep_them(tmp_path):
    path = tmp_path / "table.csv"
    path.write_text("logit,label,doors,colour,km\n1,0,2,red,\n2,1,4,?,7\n3,1,5more,blue,8\n")
    with pytest.raises(InputError, match=r"line 4, column 'doors'.*list it under `categorical`"):
        read_predictions(path, DataSettings(features=["*"]))
    with pytest.raises(InputError, match="Did you mean 'doors'"):
        read_predictions(path, DataSettings(features=["*"], categorical=["door"]))
    rows = read_predictions(path, DataSettings(features=["*"], categorical=["doors"]))
    write_rows(tmp_path / "rows.parquet", [rows])
    stored = read_rows(tmp_path / "rows.parquet")
    assert stored.schema.categories == {"doors": ("2", "4", "5more"), "colour": ("blue", "red")}
    assert_array_equal(np.argwhere(np.isnan(stored.features)), [[0, 2], [1, 1]])
    assert read_predictions(path, DataSettings(features=["km"])).schema.feature_kind == "columns"


def test_the_report_names_the_wrong_groups_and_says_by_how_much(bundle, tmp_path):
    groups = {group["name"]: group for group in bundle.evaluation["subgroups"]["groups"]}
    [worst] = (
        name for name in groups if re.fullmatch(r"age > (49|50|51)\.5 and plan is monthly", name)
    )
    one_map = groups[worst]["one_map"]
    assert one_map["is_off"] and one_map["observed"] - one_map["forecast"] > 0.2
    assert one_map["low"] < groups[worst]["after"]["forecast"] < one_map["high"]
    assert any(re.search("age.*missing", name) for name in groups)
    assert f"Corrected: where {worst}" in repr(bundle)
    assert html.escape(worst) in bundle.write_report(tmp_path / "report.html").read_text()


def test_a_wrong_group_that_is_left_so_lowers_the_verdict():
    with pytest.warns(CalibrantWarning, match="Where age > .* and plan is monthly"):
        left = calibrant.fit(
            customers(16_000), "label", features=COLUMNS, logits_only=True, **QUICK
        )
    assert left.evaluation["verdict"]["trust"] == "in part"


def test_with_no_effect_no_group_is_named():
    plain = calibrant.fit(customers(8000, effect=0), "label", features=COLUMNS, **QUICK)
    assert "subgroups" not in plain.evaluation and not plain.needs_features


def test_a_stored_bundle_of_trees_a_floor_and_a_segment_answers_as_it_did():
    folder = Path(ROOT, "tests", "formats", "v2", "table")
    rows = pd.read_csv(folder / "answers.csv")
    answer = calibrant.load(folder / "bundle").predict(rows.drop(columns="answer"))
    assert_allclose(answer.probabilities[:, 1], rows.answer, atol=1e-9)


def test_one_missing_value_neither_excuses_a_challenger_nor_passes_in_an_embedding():
    table, fit = customers(2000).fillna({"age": 40}), QUICK | {"methods": {"boosted": {"trees": 5}}}
    champion = calibrant.fit(table, "label", features=["age", "spend"], **fit)
    table.loc[0, "age"] = np.nan
    challenger = calibrant.fit(table, "label", features=["age", "spend"], **fit)
    assert why_incomparable(challenger, Champion(champion, np.empty(0))) is None
    with pytest.raises(InputError, match="features hold nan at row 0, column 0"):
        calibrant.fit(table.logit, table.label, features=np.outer(table.age, np.ones(128)))


def test_clustered_refuses_a_category_that_has_lost_its_type():
    table = customers(500)
    logits, clustered = (
        np.outer(table.logit, [0, 1]),
        calibrant.make_calibrator("clustered", clusters=2),
    )
    with pytest.raises(InputError, match="Feature 2 held categories"):
        clustered.fit(logits, table.label, table[COLUMNS]).predict(
            logits, table.astype({"zone": int})
        )


@pytest.mark.filterwarnings("ignore:The target of")
@pytest.mark.release
def test_trees_that_overfit_still_accept_the_safe_ones():
    settings, shares = {"methods": ["boosted"], "score": "lac", "max_error": 0.05}, []
    for rng in map(np.random.default_rng, range(3)):
        features = rng.normal(size=(6000, 20))
        odds = features[:, :10].sum(axis=1) * 0.8
        labels = rng.random(6000) < 1 / (1 + np.exp(-odds))
        scores = odds / 2 + rng.normal(size=6000)
        fitted = calibrant.fit(scores, labels, features=features, **settings)
        shares.append(fitted.escalation.accepted_share_)
    assert np.median(shares) > 0.1
