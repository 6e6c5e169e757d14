"""Named segments correct the probabilities."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import expit, softmax

import calibrant
from calibrant import CalibrantWarning, pipeline
from calibrant.config import load_params
from calibrant.core.rows import joined
from calibrant.engine.loop.refit import corrected_for_priors
from calibrant.pipeline import fingerprints
from calibrant.serving import Service
from tests.synthetic import as_rows, draw, make_params, overconfident

QUICK = {"methods": ["temperature", "platt"], "score": "lac", "max_error": 0.2}


def loans(seed=0, effect=0.65, rows=30_000):
    """The old are a tenth of the rows, and their rate is 6.5% where 3.6% is forecast."""
    random = np.random.default_rng(seed)
    age = random.choice(["young", "middle", "old", "ancient"], rows, p=[0.4, 0.4995, 0.1, 0.0005])
    logit = random.normal(-3.65, 0.9, rows)
    chance = expit(logit + effect * (age == "old"))
    columns = {"logit": logit, "age": age, "shop": random.integers(8, size=rows), "chance": chance}
    return pd.DataFrame(columns | {"label": (random.random(rows) < chance).astype(int)})


@pytest.fixture(scope="module")
def bundle():
    return calibrant.fit(loans(), "label", segments=["age", "shop"], **QUICK)


def test_each_rate_comes_out_within_its_sampling_error(bundle):
    new = loans(1)
    assert bundle.correction.columns == ("age",) and bundle.method.endswith("corrected by age")
    forecast = bundle.predict(new).probabilities[:, 1]
    for age, rows in (("old", 3000), ("young", 12_000), ("middle", 15_000)):
        rate = new.chance[new.age == age].mean()
        error = np.sqrt(rate * (1 - rate) / (rows / 2))  # half of them are fit rows
        assert forecast[new.age == age].mean() == pytest.approx(rate, abs=2 * error)


def test_a_small_a_new_or_an_absent_value_gets_the_global_calibrator_and_a_warning(bundle):
    logits = [[0, -3.0]]
    expected = bundle.calibrator.predict_proba(logits)
    for value in ("ancient", "Old"):
        with pytest.warns(CalibrantWarning, match=f"few rows or none whose age is '{value}'"):
            assert_allclose(
                bundle.predict(logits, segments={"age": [value]}).probabilities, expected
            )
    with pytest.warns(CalibrantWarning, match="corrects its probabilities by 'age', which these"):
        assert_allclose(bundle.predict(logits).probabilities, expected)
    assert (
        bundle.predict(logits, segments={"age": ["old"]}).probabilities[0, 1] > 1.3 * expected[0, 1]
    )


def held_out_choice(logits, labels, segments, groups=None, **select):
    rows = as_rows(logits, labels, segments=segments, groups=groups)
    params = make_params(select=select)
    return pipeline.choose([pipeline.run_trial("temperature", rows, params)], params)


def test_with_no_effect_a_correction_is_rare_even_when_the_calibrator_is_off_in_every_value():
    used = 0
    for seed in range(40):
        logits, labels = overconfident(1500, 2 + seed % 3, seed=seed)
        logits[:, 0] += 2  # which no temperature corrects
        values = np.random.default_rng(seed).integers(2 + seed, size=1500).astype(str)
        used += held_out_choice(logits, labels, {"shop": values}).correction_ is not None
    assert used <= 1


def test_rows_in_groups_are_not_taken_for_independent_evidence():
    random = np.random.default_rng(0)
    patient = np.arange(4000) // 40
    labels, logits = random.integers(2, size=100)[patient], random.normal(0, 0.1, (4000, 2))
    ward = {"ward": (patient % 5).astype(str)}
    assert held_out_choice(logits, labels, ward).correction_ is not None
    assert held_out_choice(logits, labels, ward, patient.astype(str)).correction_ is None


@pytest.mark.parametrize("keep_prediction", [False, True])
def test_one_device_that_is_overconfident_among_many_classes(keep_prediction):
    random = np.random.default_rng(0)
    true, device = random.normal(0, 2, (12_000, 6)), random.choice(["a", "b", "c", "d"], 12_000)
    logits, labels = true * np.where(device == "d", 2.5, 1)[:, None], draw(softmax(true, 1), random)
    options = QUICK | {"keep_prediction": keep_prediction}
    answer = calibrant.fit(logits, labels, segments=device, **options).predict(
        logits, segment=device
    )
    for name in "ad":
        expected = softmax(true, 1).max(axis=1)[device == name].mean()
        assert answer.confidence[device == name].mean() == pytest.approx(expected, abs=0.025)
    assert (answer.label == logits.argmax(axis=1)).all() or not keep_prediction


@pytest.mark.parametrize("setting", [{"logits_only": True}, {"correct_segments": False}])
def test_it_can_be_switched_off(setting):
    with pytest.warns(CalibrantWarning, match="In age “old”"):
        bundle = calibrant.fit(loans(effect=1.5), "label", segments="age", **QUICK | setting)
    assert bundle.correction is None


def test_trials_keep_their_segments_on_disk(tmp_path):
    rows = as_rows(
        *overconfident(200), segments={"z/1": np.array(["é", "b"] * 100), "a": np.full(200, "")}
    )
    trial = pipeline.run_trial("temperature", rows, make_params())
    trial.save(tmp_path)
    for name, values in pipeline.Trial.load(tmp_path).held_out.segments.items():
        assert_array_equal(values, trial.held_out.segments[name])
    assert len(trial.held_out.segments) == 2


def test_files_and_the_service_answer_as_python_does(bundle, run):
    new = loans(2, rows=300)
    expected = bundle.predict(new).probabilities
    bundle.save("bundle")
    new.to_csv("new.csv", index=False)
    run("predict", "new.csv", "--model", "bundle", "-o", "out.csv")
    assert_allclose(pd.read_csv("out.csv")["prob_1"], expected[:, 1], atol=1e-6)
    new.drop(columns="age").to_csv("bare.csv", index=False)
    assert "which these" in run("predict", "bare.csv", "--model", "bundle", "-o", "out.csv")
    with Service("bundle") as service:
        answer = service.predict(new.logit, segments={"age": new.age})
        assert_allclose(answer.prediction.probabilities, expected)
        assert "which these rows lack" in service.predict([0.5, -2]).warnings[0]


def test_a_column_with_no_name_is_not_guessed_among_several(bundle):
    new = loans(1, rows=100)
    with pytest.raises(calibrant.InputError, match="Say which these are"):
        bundle.predict(new.logit, segment=new.shop.to_numpy())
    with pytest.warns(CalibrantWarning, match="by 'age', which these rows lack"):
        bundle.predict(new.logit, segment=new.shop)
    by_name = bundle.predict(new.logit, segment=new.age)
    assert_array_equal(by_name.probabilities, bundle.predict(new).probabilities)


def test_rows_that_came_without_the_column_are_no_value_of_it():
    logits, labels = overconfident(4000, 3)
    logits[:1000] *= 4
    values = np.repeat(["", "a", "b", "c"], 1000)
    with_blanks = as_rows(logits, labels, segments={"shop": values})
    without = joined([as_rows(logits[:1000], labels[:1000]), with_blanks[1000:]])
    for rows, expected in ((with_blanks, ["", "a", "b", "c"]), (without, ["a", "b", "c"])):
        correction = held_out_choice(logits, labels, rows.segments).correction_
        assert correction.values_["shop"].tolist() == expected


def test_a_change_in_a_segments_share_is_not_corrected_again_as_label_shift():
    table = loans(effect=3)
    bundle = calibrant.fit(table, "label", segments="age", **QUICK)
    more_old = pd.concat([table, *[table[table.age == "old"]] * 3])
    logits = np.outer(more_old.logit, [0, 1])
    rows = as_rows(logits, np.full(len(logits), -1), segments={"age": more_old.age.to_numpy(str)})
    assert corrected_for_priors(bundle, rows, make_params()) is None


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("data: {segments: [age]}", False),
        ("data: {segments: [age]}\nconformal: {per: age}", True),
        ("data: {segments: [age]}\nselect: {correct_segments: true}", True),
    ],
)
def test_an_older_project_asks_nothing_new_of_its_callers(text, expected, tmp_path):
    (tmp_path / "params.yaml").write_text(text)
    assert load_params(tmp_path / "params.yaml").select.correct_segments == expected


def test_a_correction_that_a_change_of_per_switches_off_reruns_the_choice(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.csv").touch()

    def fingerprint(more):
        (tmp_path / "params.yaml").write_text(f"data: {{path: a.csv, segments: [site]}}\n{more}")
        return fingerprints(load_params())["calibrate"]

    per_site = fingerprint("conformal: {per: site}")
    assert fingerprint("") != per_site == fingerprint("select: {correct_segments: false}")
