"""`calibrant init` in a repository that is there already, and `calibrant upgrade`."""

import json
import tarfile
from pathlib import Path

import pytest

from calibrant import orchestration
from calibrant.adapters.project.scaffold import FOLLOWED, SHIPPED, content_mark, files_in, template
from calibrant.core.persistence import digest
from tests.pipeline.dvc_in_process import repro
from tests.pipeline.projects import Project
from tests.synthetic import ROOT, predictions_table

TRAINING = "stages:\n  train:\n    cmd: touch trained\n    outs: [trained]\n"


@pytest.fixture
def repository(tmp_path):
    repository = Project(tmp_path / "repository")
    repository.run("git init -q")
    (repository.folder / ".dvc").mkdir()
    (repository.folder / ".dvc/config").write_text(
        "[core]\nanalytics = false\ncheck_update = false\n"
    )
    (repository.folder / ".dvc/.gitignore").write_text("/tmp\n/cache\n")
    predictions_table(3000).to_csv(tmp_path / "scores.csv", index=False)
    return repository


@pytest.mark.parametrize(
    ("name", "content"),
    [("dvc.yaml", TRAINING), ("params.yaml", "train: {rate: 1}\n")],
)
def test_beside_another_pipeline_it_writes_nothing_and_says_how(run, tmp_path, name, content):
    Path(name).write_text(content)
    before = digest(tmp_path)
    output = run("init", ".", exit_code=2)
    assert name in output and "calibrant init calibration" in output and digest(tmp_path) == before


@pytest.fixture
def joined(repository):
    """A project in a subfolder of a repository that has another pipeline."""
    (repository.folder / "dvc.yaml").write_text(TRAINING)
    assert "Joined the DVC repository" in repository.ask("init sub --predictions ../scores.csv")
    project = Project(repository.folder / "sub")
    project.environment = repository.environment
    project.set("fit", methods={"temperature": {}})
    return project


def test_in_a_subfolder_it_joins_and_sees_only_its_own_stages(joined, monkeypatch):
    assert not {".git", ".dvc"} & {path.name for path in joined.folder.iterdir()}
    monkeypatch.chdir(joined.folder)
    monkeypatch.setenv("DVC_SITE_CACHE_DIR", joined.environment["DVC_SITE_CACHE_DIR"])
    stages = orchestration.stage_graph()
    assert "fit@temperature" in stages and not [name for name in stages if "train" in name]


@pytest.mark.release
def test_the_flow_in_a_subfolder_leaves_the_other_pipeline_alone(repository, joined, prefect):
    joined.environment |= prefect
    assert "Version 1 of sub is the champion" in joined.run("python -m flows.calibrate")
    assert joined.status()["champion"] == 1
    assert {path.name for path in repository.folder.iterdir()} == {
        ".git",
        ".dvc",
        "dvc.yaml",
        "sub",
    }
    assert not {".git", ".dvc"} & {path.name for path in joined.folder.iterdir()}


def test_it_adds_to_a_gitignore_without_hiding_the_users_own_work(repository):
    (repository.folder / ".gitignore").write_text("data/\n*.log")
    (repository.folder / "models").mkdir()
    (repository.folder / "models/net.py").touch()
    for _ in range(2):
        repository.ask("init . --predictions ../scores.csv")
    assert (repository.folder / ".gitignore").read_text().count("/mlruns/") == 1
    repository.set("fit", methods={"temperature": {}})
    repro(repository)
    (repository.folder / "data/window").mkdir()
    (repository.folder / "data/window/rows").touch()
    repository.run("dvc add data/window")
    (repository.folder / "a.log").touch()
    seen = repository.run("git status --porcelain --untracked-files=all").split()
    assert {"models/net.py", "data/window.dvc"} <= set(seen) and "data/scores.csv" not in seen
    state = ("mlflow.db", "mlruns", ".calibrant", "a.log", "models/bundle", "reports/report")
    assert not [name for name in seen if name.startswith(state)]


def test_the_list_of_shipped_files_has_the_current_ones():
    shipped = json.loads(SHIPPED.read_text())
    for name, path in files_in(template(), FOLLOWED).items():
        mark = content_mark(path.read_bytes())
        assert mark in shipped.get(name.as_posix(), ()), (
            f"Add {mark} under {name} in {SHIPPED.name}."
        )


def test_upgrade_replaces_what_is_unedited_and_shows_the_rest(tmp_path):
    with tarfile.open(ROOT / "tests/releases/4a75a31/project.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    project = Project(tmp_path / "project")
    edited, windows = project.folder / "flows/calibrate.py", project.folder / "stages/report.py"
    edited.write_text(own := edited.read_text().replace("retries=2", "retries=7"))
    windows.write_bytes(windows.read_bytes().replace(b"\n", b"\r\n"))

    before = digest(project.folder)
    assert "Would update dvc.yaml" in project.ask("upgrade --dry-run")
    assert digest(project.folder) == before
    output = project.ask("upgrade")
    assert "-    retries=7" in output and "store.db" in output and edited.read_text() == own
    for name, original in files_in(template(), FOLLOWED).items():
        assert project.folder / name == edited or digest(project.folder / name) == digest(original)
    assert json.loads(project.ask("upgrade --json"))["updated"] == []
    assert len(project.store().checks(9)) == 1
