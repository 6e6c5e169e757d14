"""The manual's snippets, commands and links are true."""

import re
from unittest.mock import patch

import numpy as np
import pandas as pd
import pytest

import calibrant
from calibrant import cli
from calibrant.adapters.system.packages import LIBRARY
from calibrant.model.calibrators import CALIBRATORS
from docs import write_params
from tests.pipeline.projects import Project
from tests.synthetic import ROOT, make_bundle, overconfident, predictions_table

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), ROOT / "examples/README.md"]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


@pytest.fixture
def own_calibrators():
    """Forget any calibrator that a test registers."""
    with patch.dict(CALIBRATORS):
        yield


@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p, "python")], ids=lambda p: p.name)
@pytest.mark.slow
def test_python_snippets_run(page, tmp_path, monkeypatch, own_calibrators):
    monkeypatch.chdir(tmp_path)
    calibrant.save(make_bundle(), "bundle")
    (logits, labels), (new_logits, new_labels) = (
        overconfident(600, 3),
        overconfident(2000, 3, seed=1),
    )
    for snippet in blocks(page, "python"):
        exec(snippet, {"__name__": __name__, "features": np.tanh(logits), **locals()})


@pytest.mark.slow
def test_the_readmes_commands_run_on_a_file(tmp_path):
    project = Project(tmp_path / "folder")
    predictions_table(1000).to_csv(project.folder / "scores.csv", index=False)
    predictions_table(500, 1).drop(columns="label").to_csv(project.folder / "new.csv", index=False)
    [commands] = [block for block in blocks(PAGES[0], "sh") if "calibrant evaluate" in block]
    outputs = [project.run(line.split("#")[0]) for line in commands.splitlines()]
    assert "Its confidence is off by" in outputs[0] and "No shift" in outputs[-2]
    assert "with 95% intervals" in outputs[-1]
    assert (project.folder / "bundle/report.html").exists()


@pytest.mark.slow
def test_the_manuals_plugin_is_fitted_and_served(first_run, runner, tmp_path, own_calibrators):
    project = runner(first_run.copy(tmp_path / "project").folder)
    (project.folder / "mlflow.db").unlink()
    [plugin] = blocks(ROOT / "docs/contributing.md", "python")
    (project.folder / "class_bias.py").write_text(plugin)
    params = project.folder / "params.yaml"
    params.write_text(params.read_text().replace("plugins: []", "plugins: [class_bias.py]"))
    project.set("fit", methods={"temperature+class_bias": {}})
    assert "is the champion" in project.run("dvc repro register")
    served = "import mlflow; model = mlflow.pyfunc.load_model('models:/project@champion')\n"
    (project.folder / "serve.py").write_text(served + "print(model.predict([[0, 9, 0]])['label'])")
    assert "['ham']" in project.run("python serve.py")


def add_module(library, marker):
    [code] = (b for b in blocks(ROOT / "docs/contributing.md", "py") if b.startswith(f"# {marker}"))
    (library / code.split()[1]).write_text(code)


@pytest.mark.release
def test_the_manuals_promise_and_source_are_one_module_and_one_entry_each(tmp_path):
    project = Project.small(tmp_path / "project")
    library = project.own_library()
    add_module(library, "model/promises/")
    with (library / "model/promises/__init__.py").open("a") as table:
        table.write("from .review_load import ReviewLoad\nPROMISES += (ReviewLoad,)\n")
    add_module(library, "adapters/sources/")
    with (library / "engine/config/model.py").open("a") as table:
        table.write(f"MODEL_KINDS |= {{{blocks(ROOT / 'docs/contributing.md', 'py')[-1]}}}\n")

    logits, labels = overconfident(4000, 2)
    table = pd.DataFrame({"a": logits[:, 0], "b": logits[:, 1], "label": labels})
    table.to_csv(project.folder / "data/scores.csv", index=False)
    (project.folder / "weights.json").write_text('{"b": 1, "a": -1}')
    project.set("model", kind="linear", weights="weights.json")
    project.set("decisions", max_review=0.2)
    assert re.search(
        r"\[kept\] (1[89]|2[01])\.\d% of rows get a second look", project.run("dvc repro")
    )
    assert (
        "At most 20% of rows get a second look"
        in (project.folder / "reports/report.html").read_text()
    )

    doubtful = pd.DataFrame({"logit": (table["b"] - table["a"]) / 9, "label": labels})
    doubtful.to_csv(project.folder / "new.csv", index=False)
    assert "get a second look" in project.run("calibrant monitor new.csv")
    project.run("calibrant predict new.csv -o out.csv")
    assert pd.read_csv(project.folder / "out.csv")["second_look"].mean() > 0.8
    assert "review load" in project.run("calibrant replay new.csv --initial 3000 --window 1000")


def test_the_architecture_shows_every_part_of_the_package():
    page = (ROOT / "docs/architecture.md").read_text("utf-8")
    for path in LIBRARY.glob("[a-z]*"):
        assert path.name == "py.typed" or f"`{path.name}{'/' * path.is_dir()}`" in page


def test_the_params_page_follows_the_schema():
    assert write_params.PAGE.read_text(encoding="utf-8") == write_params.page()


def test_every_command_and_calibrator_is_in_the_manual():
    for command in cli.app.registered_commands:
        assert f"`calibrant {command.callback.__name__}" in write_params.PAGE.read_text("utf-8")
    for name in CALIBRATORS:
        assert f"`{name}`" in (ROOT / "docs/calibrators.md").read_text("utf-8")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]+)#?([^)]*)\)", page.read_text("utf-8")):
        assert (page.parent / target).exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", (page.parent / target).read_text("utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-").lower() for h in headings]
