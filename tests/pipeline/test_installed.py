"""The package as users install it: the full and the light distribution, with no extras."""

import shlex
import shutil
import subprocess
import sys
import zipfile

import pytest

from calibrant.adapters.system.packages import FULL_ONLY
from tests.pages import assert_works_offline
from tests.pipeline.projects import Project
from tests.synthetic import ROOT, predictions_table


def uv(*arguments):
    subprocess.run([sys.executable, "-m", "uv", "--quiet", *map(str, arguments)], check=True)


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree's files, as a repository of their own."""
    folder = tmp_path_factory.mktemp("repository")
    listing = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    for name in subprocess.check_output(listing, cwd=ROOT, text=True).split("\0"):
        if (ROOT / name).is_file() or (ROOT / name).is_symlink():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name, follow_symlinks=False)
    for command in (
        "init -q",
        "add -A",
        "-c user.name=test -c user.email=test@example.com commit -qm all",
    ):
        subprocess.run(["git", *command.split()], cwd=folder, check=True)
    return folder


@pytest.fixture(scope="module")
def archives(tmp_path_factory, repository):
    """Both source archives, and the wheels that were built from them."""
    folder = tmp_path_factory.mktemp("archives")
    for source in (repository, repository / "packaging/core"):
        uv("build", source, "--out-dir", folder)
    return folder


@pytest.fixture
def environment(tmp_path):
    uv("venv", "--python", sys.executable, folder := tmp_path / "environment")
    yield folder
    shutil.rmtree(folder)


def install(environment, *arguments, installer="uv"):
    arguments = ["-c", ROOT / "constraints.txt", *arguments]
    if installer == "uv":
        uv("pip", "install", "--python", environment, *arguments)
    else:
        uv("pip", "install", "--python", environment, "pip")
        subprocess.run([environment / "bin/pip", "install", "--quiet", *arguments], check=True)


def using(environment, project):
    """The project, running the environment's commands and no other copy of the library."""
    project = Project(project.folder, environment / "bin")
    for name in ("PYTHONDONTWRITEBYTECODE", "PYTHONPATH"):
        project.environment.pop(name, None)
    return project


def in_wheel(archives, name):
    [wheel] = archives.glob(f"{name}-*.whl")
    with zipfile.ZipFile(wheel) as files:
        names = (name for name in files.namelist() if name.startswith("calibrant/"))
        return {name.removeprefix("calibrant/"): files.read(name) for name in names}


def in_folder(root):
    files = (path for path in root.rglob("*") if path.is_file() and path.suffix != ".pyc")
    return {path.relative_to(root).as_posix(): path.read_bytes() for path in files}


def test_both_wheels_hold_the_whole_library_and_only_the_full_one_a_project(archives, repository):
    core, full = in_wheel(archives, "calibrant_core"), in_wheel(archives, "calibrant")
    assert core == in_folder(repository / "src/calibrant")
    assert core == {name: full[name] for name in full if not name.startswith("_project/")}
    assert {"_project/dvc.yaml", "_project/data/example/weights.safetensors"} <= full.keys()


@pytest.mark.release
def test_from_a_git_url_the_flow_runs_and_a_missing_extra_is_named(
    environment, repository, archives, tmp_path
):
    install(environment, f"git+{repository.as_uri()}")
    [installed] = environment.glob("lib/*/site-packages/calibrant")
    assert in_folder(installed) == in_wheel(archives, "calibrant")

    project = using(environment, Project(tmp_path / "example"))
    project.run("calibrant init .")
    assert (project.folder / "data/example/weights.safetensors").exists()
    assert "'calibrant[torch] @ git+file://" in project.run("dvc repro", exit_code=255)

    project = using(environment, Project.small(tmp_path / "project"))
    assert "Version 1 of project is the champion" in project.run("python -m flows.calibrate")


def core_from(origin, repository, archives):
    """What to install, and how the requirement for the full install should then start."""
    url = repository.as_uri()
    return {
        "wheel": (*archives.glob("*_core-*.whl"), f"{archives.as_uri()}/calibrant-"),
        "sdist": (*archives.glob("*_core-*.tar.gz"), f"{archives.as_uri()}/calibrant-"),
        "path": (repository / "packaging/core", url),
        "git": (f"git+{url}#subdirectory=packaging/core", f"git+{url}@"),
    }[origin]


def suggested_command(message):
    return shlex.split(message.partition("Install it with: ")[2])


@pytest.mark.release
@pytest.mark.parametrize("installer", ["uv", "pip"])
@pytest.mark.parametrize("origin", ["wheel", "sdist", "path", "git"])
def test_the_light_install_works_from_each_origin_and_names_the_full_one(
    origin, installer, environment, repository, archives, tmp_path
):
    requirement, full = core_from(origin, repository, archives)
    install(environment, "-r", repository / "packaging/core/pyproject.toml")  # quicker than pip
    install(environment, requirement, installer=installer)
    [installed] = environment.glob("lib/*/site-packages/calibrant")
    assert in_folder(installed) == in_wheel(archives, "calibrant_core")
    message = using(environment, Project(tmp_path / "work")).run("calibrant status", exit_code=2)
    suggested = suggested_command(message)[-1]
    assert suggested.startswith(f"calibrant @ {full}") and "packaging/core" not in suggested


@pytest.mark.release
@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_the_light_install_fits_reports_and_predicts_and_grows_into_the_full_one(
    origin, environment, repository, archives, tmp_path
):
    install(environment, core_from(origin, repository, archives)[0])
    packages = {path.name.split("-")[0] for path in environment.glob("lib/*/*/*.dist-info")}
    assert len(packages) < 45 and not packages & set(FULL_ONLY)

    project = using(environment, Project(tmp_path / "work"))
    predictions_table(3000).to_csv(project.folder / "scores.csv", index=False)
    project.run("calibrant fit scores.csv -o bundle --max-error 0.2")
    assert_works_offline((project.folder / "bundle/report.html").read_text(), images=6)
    project.run("calibrant predict scores.csv -o answers.csv --model bundle")
    assert len((project.folder / "answers.csv").read_text().splitlines()) == 3001

    for command in ("export -o bundle.onnx --model bundle", "init . --predictions scores.csv"):
        install(environment, suggested_command(project.run(f"calibrant {command}", 2))[-1])
        project.run(f"calibrant {command}")
