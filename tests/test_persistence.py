"""Saving, loading and copying bundles and calibrators."""

import copy
import json
import pickle
import subprocess
import sys
from dataclasses import dataclass, field, fields

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import calibrant
from calibrant import InputError, make_calibrator
from calibrant.core.persistence import digest
from calibrant.engine.fit.bundling import fit_bundle
from calibrant.model.bundle import saving
from calibrant.model.calibrators import CALIBRATORS
from tests.synthetic import CLASSES, as_rows, make_bundle, make_params, overconfident

NUMPY_ALONE = """
import sys
class Refuse:
    def find_spec(self, name, path=None, target=None):
        if name.split(".")[0] not in {*sys.stdlib_module_names, "numpy", "calibrant"}:
            raise ImportError(name)
sys.meta_path.insert(0, Refuse())
import json, math, pathlib, calibrant
folder = pathlib.Path(sys.argv[1])
print(calibrant.load(folder / "halving").predict_proba([[math.log(9), 0]]).round(4).tolist())
rows, answers = json.loads((folder / "rows.json").read_text()), {}
for path in folder.glob("bundles/*"):
    bundle = calibrant.load(path)
    answer = bundle.predict(rows)
    assert path.name in str(bundle) or path.name == "auto"
    answers[path.name] = [answer.probabilities.tolist(), answer.sets.tolist()]
print(json.dumps(answers))
"""


@pytest.fixture(scope="module")
def bundle():
    return make_bundle()


@pytest.mark.filterwarnings("ignore::calibrant.CalibrantWarning")
@pytest.mark.slow
def test_loading_printing_and_predicting_need_numpy_alone_for_every_calibrator(tmp_path):
    halving = make_calibrator("temperature").fit([[np.log(9), 0]] * 4, [0, 0, 0, 1])
    calibrant.save(halving, tmp_path / "halving")
    logits, labels = overconfident(400, 2)
    features, expected = np.tanh(logits), {}
    rows = {"logits": logits[:5].tolist(), "features": features[:5].tolist()}
    data = as_rows(logits, labels, features=features.astype(np.float32))
    (tmp_path / "rows.json").write_text(json.dumps(rows))
    for name in [*CALIBRATORS, "vector+margin"]:
        methods = {name: {"methods": ["temperature", "platt"]} if name == "auto" else {}}
        params = make_params(
            fit={"methods": methods, "folds": 2},
            cluster={"clusters": 2},
            conformal={"score": "aps", "per": "cluster"},
        )
        fitted = fit_bundle(data[:200], data[200:], params)
        if name == "identity":  # printing one with an evaluation takes more code
            fitted = calibrant.fit(logits, labels, features=features, methods=[name], per="cluster")
        fitted.save(tmp_path / "bundles" / name)
        answer = fitted.predict(rows)
        expected[name] = [answer.probabilities.tolist(), answer.sets.tolist()]
    printed = subprocess.check_output([sys.executable, "-c", NUMPY_ALONE, tmp_path], text=True)
    assert list(map(json.loads, printed.splitlines())) == [[[0.75, 0.25]], expected]


def test_a_bundle_comes_back_whole_and_the_same_fit_gives_the_same_bytes(bundle, tmp_path):
    calibrant.save(bundle, tmp_path / "one")
    calibrant.save(make_bundle(), tmp_path / "two")
    assert digest(tmp_path / "one") == digest(tmp_path / "two")
    logits, _ = overconfident(200, 3, seed=5)
    loaded = calibrant.load(tmp_path / "one")
    assert loaded.classes == CLASSES
    for name, value in vars(bundle.predict(logits)).items():
        assert_array_equal(getattr(loaded.predict(logits), name), value)


def test_a_bundle_that_has_predicted_still_holds_and_copies_just_its_fields(bundle):
    expected = bundle.predict([[0, 3, 1]]).probabilities
    assert list(vars(bundle)) == [item.name for item in fields(bundle)]
    pickled = pickle.loads(pickle.dumps(bundle))
    for same in (calibrant.Bundle(**vars(bundle)), copy.copy(bundle), pickled):
        assert_array_equal(same.predict([[0, 3, 1]]).probabilities, expected)


@pytest.mark.filterwarnings("ignore::calibrant.CalibrantWarning")
def test_a_part_that_changes_in_place_takes_effect_at_once(bundle):
    bundle, (logits, labels) = copy.deepcopy(bundle), overconfident(500, 3)
    before = bundle.predict(logits)
    assert bundle.contract is bundle.contract and bundle.contract.uses_energy

    bundle.novelty.fit(logits - logits[:, :1])
    assert not bundle.contract.uses_energy
    bundle.sets.recipes_[0]["temperature"] = 3.0
    assert bundle.predict(logits).sets.sum() > before.sets.sum()
    bundle.sets.set_params(per="site").fit(logits, labels, groups=labels % 2)
    with pytest.raises(InputError, match="per 'site'"):
        bundle.predict(logits)


def test_replacing_one_rule_keeps_the_others():
    costs = {"spam": {"ham": 5}, "review": 0.3}
    bundle = make_bundle(decisions={"max_error": 0.15, "costs": costs, "min_recall": {"spam": 0.9}})
    logits, _ = overconfident(500, 3)
    changed = bundle.with_rules({"novelty": calibrant.Novelty(false_alarm_rate=0.2).fit(logits)})
    assert changed.actions is bundle.actions and changed.sets is bundle.sets
    assert changed.promises[:-1] == bundle.promises[:-1] and changed.promises[-1].limit == 0.2
    assert_array_equal(changed.predict(logits).action, bundle.predict(logits).action)
    assert bundle.novelty.false_alarm_rate == 0.01


def test_a_field_may_be_stored_under_another_key(tmp_path, monkeypatch):
    @dataclass(eq=False, kw_only=True)
    class Renamed(CALIBRATORS["temperature"]):
        name = "renamed"
        step_size: float = field(default=1.0, metadata={"stored_as": "pace"})

    monkeypatch.setitem(CALIBRATORS, "renamed", Renamed)
    calibrant.save(Renamed(step_size=0.5).fit(*overconfident(100)), tmp_path)
    stored = json.loads((tmp_path / saving.MANIFEST).read_text())["content"]["settings"]
    assert stored == {"shrinkage": 0.0, "pace": 0.5}
    assert calibrant.load(tmp_path).step_size == 0.5


def test_a_prediction_names_its_classes(bundle):
    prediction = bundle.predict([[0, 30, 0], [3, -30, 3.1]])
    assert prediction.label_names == ["ham", "eggs"]
    assert prediction.set_names == [["ham"], ["eggs", "spam"]]
    assert prediction.accept.tolist() == [True, False]
    assert_allclose(prediction.confidence, [1, 0.51], atol=0.01)


def test_a_failed_save_keeps_the_earlier_contents_and_other_files(bundle, tmp_path, monkeypatch):
    (tmp_path / "notes.txt").write_text("mine")
    calibrant.save(bundle, tmp_path)
    other = make_calibrator("vector").fit(*overconfident(100))
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(saving, "write_json", lambda *_: 1 / 0)
        calibrant.save(other, tmp_path)
    assert calibrant.load(tmp_path).classes == CLASSES
    calibrant.save(other, tmp_path)
    assert calibrant.load(tmp_path).name == "vector"
    assert len(list(tmp_path.iterdir())) == 3 and (tmp_path / "notes.txt").read_text() == "mine"


@pytest.mark.parametrize(
    ("pattern", "damage", "message"),
    [
        ("*.npz", lambda data: data[:-10], "do not match their checksum"),
        ("*.json", lambda data: data.replace(b"spam", b"SPAM"), "do not match their checksum"),
        ("*.json", lambda data: data[:100], "not valid JSON"),
        ("*.json", lambda data: b"[]", "is damaged"),
        ("*.json", lambda data: json.dumps({"format_version": 99}).encode(), "Upgrade Calibrant"),
    ],
)
def test_a_damaged_or_newer_bundle_gets_a_clear_error(bundle, tmp_path, pattern, damage, message):
    calibrant.save(bundle, tmp_path)
    [path] = tmp_path.glob(pattern)
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(InputError, match=message):
        calibrant.load(tmp_path)


def test_a_users_own_calibrator_is_saved_by_name(tmp_path):
    @calibrant.register_calibrator
    @dataclass(eq=False, kw_only=True)
    class Shift(calibrant.Calibrator):
        name = "shift"

        def learn(self, sample):
            self.bias_ = np.log(np.bincount(sample.labels))

        def transform(self, logits, features):
            return logits + self.bias_

    try:
        calibrant.save(make_calibrator("shift").fit([[0, 0]] * 4, [0, 1, 1, 1]), tmp_path)
        assert_allclose(calibrant.load(tmp_path).predict_proba([[0, 0]]), [[0.25, 0.75]])
    finally:
        del CALIBRATORS["shift"]
    with pytest.raises(InputError, match="'shift', which is not registered"):
        calibrant.load(tmp_path)


@pytest.mark.parametrize(
    "learned",
    [
        {0: 1.5, 1: -1.5},
        {np.int64(3): [1]},
        {(0, "a"): {None: 2.0, 0.5: True}},
        {"1": 1, 1: 2},
        {1, 2},
    ],
    ids=["integers", "NumPy's", "tuples", "text beside a number", "a set"],
)
def test_a_mapping_comes_back_with_the_same_keys(learned, tmp_path):
    fitted = make_calibrator("identity").fit([[0, 2], [2, 0]], [1, 0])
    fitted.table_ = learned
    calibrant.save(fitted, tmp_path)
    assert calibrant.load(tmp_path).table_ == learned
