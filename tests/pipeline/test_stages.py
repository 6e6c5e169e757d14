"""What `dvc repro` reruns. The tests share one project, and each starts where the last ended."""

import shutil

import pytest

from calibrant.system.imports import LIBRARY
from tests.pipeline.projects import Project
from tests.synthetic import predictions_table

AFTER_THE_BUNDLE = {"evaluate", "plot", "report"}


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    """A copy of the library, whose code the tests may edit."""
    return shutil.copytree(LIBRARY, tmp_path_factory.mktemp("library") / "calibrant")


@pytest.fixture(scope="module")
def project(tmp_path_factory, library):
    project = Project.small(tmp_path_factory.mktemp("stages") / "project")
    project.environment |= {"PYTHONPATH": str(library.parent), "PYTHONDONTWRITEBYTECODE": ""}
    assert "The rows have no features, so clustering is skipped." in project.run("dvc repro")
    return project


def edit(path):
    path.write_text(path.read_text() + "# edited\n")


def test_a_second_run_refits_nothing_and_adds_no_version(project):
    assert project.repro() == set()
    assert [version["state"] for version in project.status()["versions"]] == ["champion"]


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
    assert project.repro() == set()
    assert project.status()["champion"] == 1


def test_editing_a_plot_refits_nothing_and_editing_a_calibrator_does(project, library):
    edit(library / "reporting" / "plots.py")
    assert project.repro() == {"plot", "report"}
    edit(library / "calibrators" / "temperature.py")
    assert project.repro("select") == {"fit@temperature", "select"}


def test_changing_alpha_reruns_no_extraction_or_fit(project):
    project.set("conformal", alpha=0.05)
    assert project.repro() == {"conformalize", *AFTER_THE_BUNDLE}
    assert project.read_json("reports/metrics.json")["conformal"]["coverage"] > 0.93
    assert project.read_json("build/standing.json")["state"] == "champion"


def test_adding_a_method_fits_only_that_one(project):
    project.set("fit", methods={"temperature": {}, "smart": {}})
    assert project.repro("select") == {"fit@smart", "select"}


def test_out_of_distribution_rows_are_evaluated_and_another_models_file_is_left_raw(project):
    weak = predictions_table(300, temperature=0.05).assign(label="no such class")
    weak.to_csv(project.folder / "data/weak.csv", index=False)
    project.set("evaluate", ood="data/weak.csv")
    project.repro("evaluate")
    assert project.read_json("reports/metrics.json")["out_of_distribution"]["mean_size"] > 2.5

    (project.folder / "other.csv").write_text("prob_cat,prob_dog,label\n0.9,0.1,cat\n")
    assert "champion was not applied" in project.run("calibrant evaluate other.csv")


def test_a_misspelt_setting_stops_all_work(project):
    project.set("fit", methods={"temprature": {}})
    output = project.run("dvc repro", exit_code=255)
    assert "Did you mean 'temperature'?" in output and output.count("Running stage") == 1
