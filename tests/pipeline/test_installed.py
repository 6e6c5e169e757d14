"""The package as users install it: from a wheel or a git URL, with no extras."""

import shutil
import subprocess
import sys

import pytest

from tests.pipeline.projects import Project
from tests.synthetic import ROOT


def uv(*arguments):
    subprocess.run([sys.executable, "-m", "uv", "--quiet", *map(str, arguments)], check=True)


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree's files, as a repository of their own."""
    folder = tmp_path_factory.mktemp("repository")
    listing = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    for name in subprocess.check_output(listing, cwd=ROOT, text=True).split("\0"):
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    for command in (
        "init -q",
        "add -A",
        "-c user.name=test -c user.email=test@example.com commit -qm all",
    ):
        subprocess.run(["git", *command.split()], cwd=folder, check=True)
    return folder


@pytest.fixture(scope="module")
def environment(tmp_path_factory, repository):
    folder = tmp_path_factory.mktemp("environment")
    uv("venv", "--python", sys.executable, folder)
    uv(
        "pip",
        "install",
        "--python",
        folder,
        "-c",
        ROOT / "constraints.txt",
        f"git+{repository.as_uri()}",
    )
    yield folder
    shutil.rmtree(folder)


def test_from_a_git_url_the_flow_runs_and_a_missing_extra_is_named(environment, tmp_path):
    project = Project(tmp_path / "example", environment / "bin")
    project.environment.pop("PYTHONDONTWRITEBYTECODE", None)
    project.run("calibrant init .")
    assert (project.folder / "data/example/weights.safetensors").exists()
    assert "'calibrant[torch] @ git+file://" in project.run("dvc repro", exit_code=255)

    project = Project.small(tmp_path / "project", environment / "bin")
    project.environment.pop("PYTHONDONTWRITEBYTECODE", None)
    assert "Version 1 of project is the champion" in project.run("python -m flows.calibrate")


def test_a_wheel_holds_the_same_files(environment, repository, tmp_path):
    uv("build", repository, "--out-dir", tmp_path)  # by way of the source archive
    uv(
        "pip",
        "install",
        "--no-deps",
        "--python",
        environment,
        "--target",
        tmp_path / "site",
        *tmp_path.glob("*.whl"),
    )
    [installed] = environment.glob("lib/*/site-packages/calibrant")

    def contents(root):
        files = (path for path in root.rglob("*") if path.is_file() and path.suffix != ".pyc")
        return {path.relative_to(root): path.read_bytes() for path in files}

    assert contents(tmp_path / "site/calibrant") == contents(installed)
