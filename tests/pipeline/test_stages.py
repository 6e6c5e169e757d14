"""What `dvc repro` reruns. Each test has its own copy of a project that has run once."""

import ast
import importlib.util
import runpy
import shutil
import subprocess
import sys
from functools import cache
from pathlib import Path

import grimp
import pytest

from calibrant import pipeline
from calibrant.adapters.files.params import read_yaml
from calibrant.adapters.project.fingerprints import CODE, code_behind
from calibrant.adapters.system.packages import LIBRARY
from calibrant.model.bundle import saving
from tests.pipeline.dvc_in_process import repro
from tests.synthetic import ROOT, predictions_table

AFTER_THE_BUNDLE = {"evaluate", "plot", "report"}


@pytest.fixture
def project(first_run, tmp_path):
    return first_run.copy(tmp_path / "project")


def edit(path):
    path.write_text(path.read_text() + "# edited\n")


def test_a_second_run_refits_nothing_and_adds_no_version(project):
    assert project.repro() == set()
    command = read_yaml(ROOT / "dvc.yaml")["stages"]["register"]["cmd"]
    again = project.run(command.replace("python", "python -X importtime"))
    assert "is the champion" in again and "mlflow" not in again
    assert [version["state"] for version in project.status()["versions"]] == ["champion"]


def test_a_run_with_no_new_file_starts_no_prefect_server_and_still_counts(project):
    assert "There are no new rows" in project.run("python -m flows.recalibrate")
    assert not list(project.folder.parent.glob("prefect/prefect.db"))
    assert project.store().run_state().finished


def test_dvc_shows_the_metrics_and_plots_and_git_sees_no_output(project):
    assert "calibrated.ece" in project.run("dvc metrics show")
    project.run("dvc plots show")
    assert "uncalibrated.json" in (project.folder / "dvc_plots/index.html").read_text()
    untracked = {line[3:] for line in project.run("git status --porcelain").splitlines()}
    assert untracked == set(
        ".dvc/ .dvcignore .gitignore data/ dvc.lock dvc.yaml flows/ params.yaml stages/".split()
    )


def test_deleting_the_database_restores_the_champion(project):
    (project.folder / "mlflow.db").unlink()
    assert repro(project) == set()
    assert project.status()["champion"] == 1


def test_editing_a_plot_refits_nothing_and_editing_a_calibrator_does(
    project, tmp_path, monkeypatch
):
    library = shutil.copytree(LIBRARY, tmp_path / "library")
    monkeypatch.setattr("calibrant.adapters.project.fingerprints.LIBRARY", library)
    edit(library / "adapters/reports/plots.py")
    assert repro(project) == {"plot", "report"}
    edit(library / "model/calibrators/temperature.py")
    assert repro(project, "select") == {"fit@temperature", "select"}


def test_changing_alpha_reruns_no_extraction_or_fit(project):
    project.set("conformal", alpha=0.05)
    assert repro(project) == {"conformalize", *AFTER_THE_BUNDLE}
    assert project.read_json("reports/metrics.json")["conformal"]["coverage"] > 0.93
    assert project.read_json("build/standing.json")["state"] == "champion"


def test_adding_a_method_fits_only_that_one(project):
    project.set("fit", methods={"temperature": {}, "smart": {}})
    assert repro(project, "select") == {"fit@smart", "select"}


def test_out_of_distribution_rows_are_evaluated_and_another_models_file_is_left_raw(
    project, run, monkeypatch
):
    weak = predictions_table(300, temperature=0.05).assign(label="no such class")
    weak.to_csv(project.folder / "data/weak.csv", index=False)
    project.set("evaluate", ood="data/weak.csv")
    repro(project, "evaluate")
    assert project.read_json("reports/metrics.json")["out_of_distribution"]["mean_size"] > 2.5

    (project.folder / "other.csv").write_text("prob_cat,prob_dog,label\n0.9,0.1,cat\n")
    monkeypatch.chdir(project.folder)
    assert "champion was not applied" in run("evaluate", "other.csv")


def test_a_misspelt_setting_stops_all_work(project):
    project.set("fit", methods={"temprature": {}})
    output = project.run("dvc repro", exit_code=255)
    assert "Did you mean 'temperature'?" in output and output.count("Running stage") == 1


def test_a_stage_may_postpone_its_annotations(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["mine.py", "a.csv", "2", "x"])
    Path("params.yaml").write_text("seed: 1")
    Path("mine.py").write_text(
        "from __future__ import annotations\n"
        "from typing import TYPE_CHECKING\n"
        "from calibrant.pipeline import run_stage\n"
        "if TYPE_CHECKING:\n"
        "    from pathlib import Path\n"
        "    from calibrant import config\n"
        "def main(params: config.Params, file: Path, count: int, word) -> None:\n"
        "    print(params.seed + count, file.suffix, word)\n"
        "run_stage(main)\n"
    )
    runpy.run_path("mine.py")
    assert capsys.readouterr().out == "3 .csv x\n"


@pytest.mark.parametrize("stage", ["fingerprint", "fit"])
def test_importing_a_stage_loads_no_heavy_library_but_pyarrow_where_it_reads_rows(stage):
    heavy = {"pyarrow", "scipy", "sklearn", "matplotlib", "pandas", "mlflow", "sqlalchemy"}
    code = f"import sys, stages.{stage}; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True).split()
    assert heavy.intersection(loaded) == ({"pyarrow"} if stage == "fit" else set())


STAGES = {
    name: stage.get("do", stage) for name, stage in read_yaml(ROOT / "dvc.yaml")["stages"].items()
}
FINGERPRINTED = [
    (name, dependency.removeprefix("build/code/"))
    for name, stage in STAGES.items()
    for dependency in stage.get("deps", ())
    if dependency.startswith("build/code/")
]


def covers(layer, file):
    return any((LIBRARY / file).is_relative_to(part) for part in code_behind(layer))


@pytest.mark.parametrize(("stage", "layer"), FINGERPRINTED)
def test_a_stages_fingerprint_covers_every_function_that_it_calls(stage, layer):
    nodes = ast.walk(ast.parse((ROOT / "stages" / f"{stage}.py").read_text()))
    names = {getattr(node, "id", None) or getattr(node, "attr", None) for node in nodes}
    # These print, start the stage or pick its input, which is fingerprinted by its own bytes.
    names -= {"run_stage", "say", "describe_figures", "current_window"}
    called = [getattr(pipeline, name) for name in names & set(pipeline.__all__)]
    called += [saving.save] * bool(names & {"save", "load"})
    modules = {one.__module__ for one in called}
    assert modules
    for module in modules.union(*map(library_imports().find_upstream_modules, modules)):
        file = Path(importlib.util.find_spec(module).origin)
        assert covers(layer, file), module


@cache
def library_imports():
    graph = grimp.build_graph("calibrant", exclude_type_checking_imports=True, cache_dir=None)
    for module in graph.find_descendants("calibrant.engine.config"):
        for imported in graph.find_modules_directly_imported_by(module):
            if imported.startswith("calibrant.model"):  # only to describe an estimator's settings
                graph.remove_import(importer=module, imported=imported)
    graph.remove_import(  # only to word an error message
        importer="calibrant.adapters.files.predictions.scores",
        imported="calibrant.model.promises.actions",
    )
    graph.remove_module("calibrant.version")
    return graph


def test_fingerprints_stop_where_results_cannot_change():
    assert all(list(LIBRARY.glob(pattern)) for patterns in CODE.values() for pattern in patterns)
    assert covers("evaluate", "adapters/sources/xgboost_model.py")  # for evaluate.ood
    for name in ("model/calibrators/linear.py", "core/statistics/metrics.py"):
        assert not covers("extract", name) and not covers("split", name)
    assert not covers("calibrate", "engine/evaluate/findings.py")
    assert [layer for layer in CODE if covers(layer, "adapters/reports/plots.py")] == ["report"]
    assert covers("split", "engine/config/params.py")  # for its defaults
