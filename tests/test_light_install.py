"""`calibrant-core`, simulated by hiding packages. tests/pipeline/test_installed.py installs it."""

import json
import os
import shlex
import shutil
import subprocess
import sys
import tomllib
from importlib.metadata import distribution
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from calibrant import ConfigError
from calibrant.adapters.system import packages
from tests.synthetic import ROOT, customers

FULL, CORE = (
    tomllib.loads((folder / "pyproject.toml").read_text())["project"]
    for folder in (ROOT, ROOT / "packaging/core")
)
FOR_PROJECTS_ONLY = {
    *packages.FULL_ONLY,
    *"croniter filelock httptools pandas prometheus-client psutil requests uvicorn uvloop".split(),
}

ON_FILES = [
    "evaluate scores.csv --json",
    "fit scores.csv -o bundle --features age,plan --method platt --method boosted --json",
    "predict scores.csv -o answers.csv --model bundle --json",
    "monitor scores.csv --model bundle --json",
    "replay scores.csv --initial 1500 --window 500 --json",
    "export -o bundle.onnx --model bundle --json",
]
NEEDING_MORE = [
    *("init new", "upgrade", "status", "promote 1", "rollback", "reproduce 1", "servers", "serve"),
    "predict scores.csv -o out.csv --model models:/spam@champion",
]
PYTHON_API = """
import calibrant, calibrant.config, calibrant.pipeline
from calibrant.sklearn import CalibratedClassifier
logits, labels = calibrant.example_scores(1200)
bundle = calibrant.fit(logits, labels, methods=["temperature"], max_error=0.2)
model = CalibratedClassifier(methods=["temperature"]).fit(logits, labels)
print(calibrant.evaluate(bundle, logits, labels), calibrant.monitor(bundle, logits, labels))
print(model.predict_proba(logits[:3]).tolist())
"""
CALLS_NEEDING_MORE = [
    "import calibrant.serving",
    "import calibrant.orchestration",
    "import calibrant.pipeline.watching",
    "from calibrant.pipeline.registering import register; register(*[None] * 5)",
    "import calibrant; calibrant.load('models:/spam@champion')",
]
CHAMPION = "evaluate ../scores.csv"

RUNNER = """
import contextlib, io, json, sys
from calibrant.adapters.reports import plots
plots.as_png = lambda axes: b"unrendered"  # as in the `run` fixture
for name, code in json.load(sys.stdin).items():
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        try:
            exec(code)
            end = 0
        except (SystemExit, ImportError) as error:
            end = getattr(error, "code", str(error))
    print(json.dumps([name, {"end": end, "out": out.getvalue(), "err": err.getvalue()}]))
"""


def as_code(command):
    return f"from calibrant import cli; sys.argv[1:] = {command.split()}; cli.main()"


def with_dependencies(requirements):
    """The installed distributions that these requirements bring."""
    found, waiting = {}, list(requirements)
    while waiting:
        wanted = Requirement(waiting.pop())
        if wanted.name not in found and (not wanted.marker or wanted.marker.evaluate()):
            found[wanted.name] = distribution(wanted.name)
            waiting += found[wanted.name].requires or []
    return found.values()


def record_install(site, name, origin):
    """Write what an installer would, for a distribution that came from `origin`."""
    (folder := site / f"{name.replace('-', '_')}-0.1.0.dist-info").mkdir()
    (folder / "METADATA").write_text(f"Name: {name}\nVersion: 0.1.0\n")
    if origin:
        (folder / "direct_url.json").write_text(json.dumps(origin))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("light")
    table = customers(2000, effect=3)[["logit", "age", "plan", "label"]]
    table.to_csv(folder / "scores.csv", index=False)
    shutil.copytree(ROOT / "stages", folder / "project/stages")
    (folder / "project/params.yaml").write_text("seed: 0")
    return folder


@pytest.fixture(scope="module")
def light(folder, tmp_path_factory):
    """The outcome of each command and snippet, where only `calibrant-core[onnx]` is importable."""
    site = tmp_path_factory.mktemp("site")
    entries = {"calibrant": packages.LIBRARY}
    for one in with_dependencies(CORE["dependencies"] + CORE["optional-dependencies"]["onnx"]):
        tops = {line.split(",")[0].split("/")[0] for line in one.read_text("RECORD").splitlines()}
        entries |= {top: one.locate_file(top) for top in tops - {"..", "__pycache__"}}
    for name, target in entries.items():
        (site / name).symlink_to(target)
    record_install(site, "calibrant-core", {"url": (ROOT / "packaging/core").as_uri()})

    work = {command: as_code(command) for command in (*ON_FILES, *NEEDING_MORE)}
    work |= {code: code for code in (PYTHON_API, *CALLS_NEEDING_MORE)}
    work["flow"] = f"import runpy; runpy.run_path({str(ROOT / 'flows/__init__.py')!r})"
    work[CHAMPION] = f"with contextlib.chdir('project'): {as_code(CHAMPION)}"
    done = subprocess.run(
        [sys.executable, "-S", "-c", RUNNER],  # -S leaves out site-packages
        input=json.dumps(work),
        cwd=folder,
        env=os.environ | {"PYTHONPATH": str(site)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return dict(map(json.loads, done.stdout.splitlines()))


def test_the_two_distributions_differ_only_in_what_projects_need():
    kept = [one for one in FULL["dependencies"] if Requirement(one).name not in FOR_PROJECTS_ONLY]
    assert CORE["dependencies"] == kept
    assert {Requirement(one).name for one in FULL["dependencies"]} > FOR_PROJECTS_ONLY
    extras = FULL["optional-dependencies"]
    assert CORE["optional-dependencies"] == {
        k: v for k, v in extras.items() if k not in ("s3", "postgres")
    }
    assert all(CORE[key] == FULL[key] for key in ("license", "requires-python", "scripts"))
    assert (ROOT / "packaging/core/LICENSE").read_text() == (ROOT / "LICENSE").read_text()


def test_results_are_those_of_the_full_install(light, folder, run, capsys):
    shutil.copy(folder / "scores.csv", "scores.csv")
    for command in ON_FILES:
        assert light[command]["end"] == 0, light[command]
        assert json.loads(light[command]["out"]) == run(*command.split())
    assert "boosted" in json.loads(light[ON_FILES[1]]["out"])["method"]
    for name in ("bundle/calibrant.json", "answers.csv", "bundle.onnx"):
        assert (folder / name).read_bytes() == Path(name).read_bytes()
    exec(PYTHON_API)
    assert light[PYTHON_API]["out"] == capsys.readouterr().out


def ends_with_the_install_command(message):
    installer, _, requirement = message.strip().partition("Install it with: ")[2].partition(" '")
    return "pip install" in installer and requirement == f"calibrant @ {ROOT.as_uri()}'"


@pytest.mark.parametrize("command", [*NEEDING_MORE, CHAMPION])
def test_a_command_that_needs_more_says_what_to_install(light, command):
    assert light[command]["end"] == 2 and ends_with_the_install_command(light[command]["err"])


@pytest.mark.parametrize("code", [*CALLS_NEEDING_MORE, "flow"])
def test_an_import_or_call_that_needs_more_says_what_to_install(light, code):
    assert ends_with_the_install_command(light[code]["end"])


GIT = {"url": "https://example.com/c.git", "vcs_info": {"vcs": "git", "commit_id": "abc"}}
AT_COMMIT = "git+https://example.com/c.git@abc"
WHEEL = "{here}/calibrant%s-0.1.0-py3-none-any.whl"


@pytest.mark.parametrize(
    ("name", "origin", "for_extra", "for_full"),
    [
        ("calibrant", GIT, f"calibrant[onnx] @ {AT_COMMIT}", f"calibrant @ {AT_COMMIT}"),
        (
            "calibrant-core",
            GIT | {"subdirectory": "packaging/core"},
            f"calibrant-core[onnx] @ {AT_COMMIT}#subdirectory=packaging/core",
            f"calibrant @ {AT_COMMIT}",
        ),
        (
            "calibrant-core",
            GIT | {"subdirectory": "lib/packaging/core"},
            f"calibrant-core[onnx] @ {AT_COMMIT}#subdirectory=lib/packaging/core",
            f"calibrant @ {AT_COMMIT}#subdirectory=lib",
        ),
        (
            "calibrant-core",
            {"url": "{here}/packaging/core", "dir_info": {"editable": True}},
            "-e {here}/packaging/core[onnx]",
            "-e {here}",
        ),
        (
            "calibrant-core",
            {"url": WHEEL % "_core", "archive_info": {}},
            f"calibrant-core[onnx] @ {WHEEL % '_core'}",
            f"calibrant @ {WHEEL % ''}",
        ),
        (
            "calibrant-core",
            {"url": "{here}/calibrant_core-0.1.0.tar.gz", "archive_info": {}},
            "calibrant-core[onnx] @ {here}/calibrant_core-0.1.0.tar.gz",
            "/path/to/calibrant",
        ),
        ("calibrant-core", None, "/path/to/calibrant/packaging/core[onnx]", "/path/to/calibrant"),
    ],
    ids=["full", "git", "vendored", "editable", "both wheels", "lone archive", "unknown"],
)
def test_the_install_command_names_where_this_copy_came_from(
    name, origin, for_extra, for_full, tmp_path, monkeypatch
):
    (site := tmp_path / "a site").mkdir()
    (site / "calibrant-0.1.0-py3-none-any.whl").touch()
    record_install(site, name, json.loads(json.dumps(origin).replace("{here}", site.as_uri())))
    with monkeypatch.context() as patch:
        patch.setattr(sys, "path", [str(site)])
        commands = [packages.install_command(extra) for extra in ("onnx", "")]
    for command, expected in zip(commands, (for_extra, for_full), strict=True):
        assert " ".join(shlex.split(command)).endswith(" " + expected.format(here=site.as_uri()))


def test_a_missing_extra_is_a_config_error_and_an_import_error():
    with pytest.raises(ConfigError, match=r"pip install .*file://.*\[trees\]") as caught:
        packages.require("trees", "a_module_that_is_absent")
    assert isinstance(caught.value, ImportError)
