"""What was written against each release, and stored with it, still works. `freeze.py` kept it."""

import json
import tarfile
from ast import literal_eval
from dataclasses import replace
from pathlib import Path

import pytest
from numpy.testing import assert_allclose

import calibrant
from calibrant.core import errors
from calibrant.core.persistence import digest
from tests.releases.freeze import answers, production
from tests.releases.surface import surface
from tests.synthetic import make_bundle

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/surface.json"))
each_release = pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name)


def keeps_default(then, now):
    """A table, such as that of the methods to try, may gain entries."""
    old, new = (argument.partition("=")[2] for argument in (then, now))
    if old.startswith("{'") and new.startswith("{"):
        return literal_eval(old).items() <= literal_eval(new).items()
    return old == new


def breaks(then, now):
    """Why a call that suited the old arguments might not suit the new ones."""

    def bare(argument):
        return argument.removeprefix("*, ").partition("=")[0]

    by_name = {bare(argument): argument.removeprefix("*, ") for argument in now}
    for place, argument in enumerate(then):
        kept = by_name.pop(bare(argument), None)
        if kept is None or ("=" in argument and not keeps_default(argument, kept)):
            yield f"{argument} is now {kept}"
        elif not argument.startswith("*") and now[place].partition("=")[0] != bare(argument):
            yield f"{argument} has moved"
    yield from (
        f"{new} is required" for new in by_name.values() if "=" not in new and new[0] != "*"
    )


def test_the_comparison_sees_each_kind_of_break():
    then = ["a", "b=1", "*, c=2"]
    assert not list(breaks(then, ["a=None", "b=1", "c=2", "*, d=3", "**more"]))
    for now in (
        ["a", "*, c=2"],
        ["a", "b=5", "*, c=2"],
        ["a", "c=2", "b=1"],
        [*then, "*, d"],
        ["a", "*, b=1", "*, c=2"],
    ):
        assert list(breaks(then, now))
    assert not list(breaks(["a={'x': {}}"], ["a={'x': {}, 'y': {}}"]))
    assert list(breaks(["a={'x': {}}"], ["a={'x': {'n': 1}}"]))


@each_release
def test_every_public_name_and_argument_is_still_there(release):
    then, now = json.loads((release / "surface.json").read_text()), surface()
    assert then.keys() <= now.keys()
    found = {
        name: list(breaks(taken, now[name])) for name, taken in then.items() if taken is not None
    }
    assert not {name: why for name, why in found.items() if why}


@each_release
@pytest.mark.filterwarnings("ignore:The monitor's state is now in", "ignore:It holds")
def test_a_project_runs_unchanged_and_its_bundles_give_the_same_answers(
    release, runner, tmp_path, monkeypatch
):
    with tarfile.open(release / "project.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    project = runner(tmp_path / "project")
    monkeypatch.chdir(project.folder)
    project.run("git init -q")
    own = [digest(Path(name)) for name in ("stages", "flows", "dvc.yaml", "params.yaml")]
    assert "Champion: version 2" in project.ask("status")
    stored, first = project.stored_rows(), production(2000, seed=1, temperature=8)
    assert stored.ids.tolist() == first["id"].tolist()
    assert [stored.schema.classes[at] for at in stored.labels] == first["label"].tolist()

    for version, expected in enumerate(json.loads((release / "answers.json").read_text()), 1):
        for name, values in answers(calibrant.load(f"models:/project/{version}")).items():
            assert_allclose(values, expected[name], atol=1e-9, err_msg=name)
    Path("serve.py").write_text(
        "import mlflow; model = mlflow.pyfunc.load_model('models:/project@champion')\n"
        "print(model.predict({'logits': [[0, 40, 0]], 'segment': ['north']})['label'])"
    )
    assert "['ham']" in project.run("python serve.py")

    # Stages whose code is new refit. The same rows must not unseat the champion.
    project.run("dvc repro")
    assert "Champion: version 2" in project.ask("status")
    production(2000, seed=1, temperature=8).to_csv("data/incoming/again.csv", index=False)
    production(2500, seed=2, temperature=1).to_csv("data/incoming/new.csv", index=False)
    told = project.run("python -m flows.recalibrate")
    assert "again.csv: 0 new rows and 0 new labels" in told and "is the new champion" in told
    assert len(project.store().checks(9)) == 2
    assert "Version 2 is the champion again" in project.ask("rollback")
    assert own == [digest(Path(name)) for name in ("stages", "flows", "dvc.yaml", "params.yaml")]


def test_former_names_still_work():
    logits, labels = calibrant.example_scores(2000)
    sets = calibrant.SetPredictor(by="group").fit(logits, labels, groups=labels % 2)
    parts = vars(calibrant.fit(logits, labels, methods=["identity"])) | {
        "sets": sets,
        "sets_per": "site",
    }
    bundle = calibrant.Bundle(**parts)
    assert (bundle.per, bundle.sets_per, bundle.segment, bundle.sets.by) == (
        "site",
        "site",
        "site",
        "group",
    )
    assert sets.per == "group" and bundle.predict(logits, segment=labels % 2).sets.any()
    assert (
        calibrant.make_conformal(per="class").by
        == calibrant.make_conformal(by="class").per
        == "class"
    )
    assert replace(calibrant.make_conformal(per="class"), by=None).per is None


def test_a_registered_model_with_plugins_finds_what_it_calls_in_the_installed_library():
    """It keeps its own copy of `served_model.py`, so these names must stay."""
    with errors.cautions_of_this_thread() as cautions:
        errors.caution("Take care.")
    assert cautions == ["Take care."]
    assert make_bundle().predict([[0, 40, 0]]).by_name()["label"] == ["ham"]
