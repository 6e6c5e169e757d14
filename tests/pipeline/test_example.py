"""The example, and its story of drift, from start to end."""

import re

import pytest

import calibrant
from tests.pages import assert_works_offline
from tests.pipeline.dvc_in_process import repro
from tests.pipeline.projects import Project
from tests.synthetic import ROOT


@pytest.fixture(scope="module")
def story(tmp_path_factory, prefect):
    project = Project(tmp_path_factory.mktemp("example") / "story")
    project.environment |= prefect
    return project, project.run(f"python {ROOT / 'examples/drift_story.py'} .")


def test_the_example_fits_with_one_method(tmp_path):
    project = Project(tmp_path / "example")
    project.ask("init .")
    project.set("fit", methods={"temperature": {}})
    repro(project, "evaluate")
    metrics = project.read_json("reports/metrics.json")
    assert metrics["calibrated"]["ece"] < metrics["uncalibrated"]["ece"] / 2
    assert 0.885 < metrics["conformal"]["coverage"] < 0.915


@pytest.mark.release
def test_the_first_bundle_halves_the_ece_and_covers(story):
    first_run = story[1].split("=== Monday")[0]
    before, after = map(float, first_run.split("] ECE")[1].split()[:2])
    coverage = float(first_run.split("true label in ")[1].split("%")[0])
    assert after < before / 2 and 88.5 < coverage < 91.5
    assert "Version 1 of fashion-mnist is the champion" in first_run


@pytest.mark.release
def test_drift_alerts_labels_bring_a_refit_and_a_rollback_undoes_it(story):
    project, output = story
    monday, tuesday, friday = (
        output.split(f"=== {day}")[1].split("===")[0] for day in ("Monday", "Tuesday", "Friday")
    )
    assert "No shift" in monday
    assert "Shift in" in tuesday and "The champion stays" in tuesday
    assert "Version 2 is the new champion" in friday
    assert re.findall(r"version (\d) answered", output) == ["1", "2", "2", "1"]
    assert "rows that were answered are in the logs" in output
    status = project.status()
    assert [version["state"] for version in status["versions"]] == ["champion", "rolled back"]
    page = (project.folder / "reports/monitor.html").read_text()
    assert "Signals over time" in page
    assert_works_offline(page, images=0)
    assert calibrant.load(project.folder / "models/bundle").classes[0] == "T-shirt"
