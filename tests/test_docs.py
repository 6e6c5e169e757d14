"""The manual's snippets, commands and links are true."""

import json
import re
import shutil
from unittest.mock import patch

import pandas as pd
import pytest
from ruamel.yaml import YAML

from calibrant import cli
from calibrant.adapters.system.packages import LIBRARY
from calibrant.config import Params
from calibrant.model.calibrators import CALIBRATORS
from docs import write_params
from tests import manual
from tests.pipeline.projects import Project
from tests.synthetic import ROOT, overconfident

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), ROOT / "examples/README.md"]
TUTORIAL = ROOT / "docs/tutorial.md"
NAVIGATION = {
    title: pages
    for section in YAML(typ="safe").load(ROOT / "mkdocs.yml")["nav"]
    for title, pages in section.items()
}
GUIDES = [
    ROOT / "docs" / name
    for title in ("Calibrate a model", "Run in production")
    for entry in NAVIGATION[title]
    for name in entry.values()
]
QUICK = {"comparing.md", "language-models.md"}  # the other guides' commands are release tests


def blocks(page, language):
    return [code for _, code in manual.blocks(page, language)]


def continues_the_tutorial(page):
    return "continues in the [tutorial](tutorial.md)'s" in " ".join(page.read_text("utf-8").split())


def name_of(page):
    return page.relative_to(ROOT).as_posix()


@pytest.fixture
def own_calibrators():
    """Forget any calibrator that a test registers."""
    with patch.dict(CALIBRATORS):
        yield


@pytest.mark.slow
@pytest.mark.parametrize(
    "page", [p for p in PAGES if blocks(p, "python") and not continues_the_tutorial(p)], ids=name_of
)
def test_python_snippets_run(page, tmp_path, monkeypatch, own_calibrators):
    monkeypatch.chdir(tmp_path)
    exec("\n".join(blocks(page, "python")), {"__name__": __name__})


@pytest.mark.parametrize("page", [p for p in PAGES if manual.blocks(p, "yaml")], ids=name_of)
def test_settings_are_known(page):
    for code in blocks(page, "yaml"):
        if "plugins" not in (settings := YAML(typ="safe").load(code)):
            Params(**settings)


@pytest.fixture(scope="module")
def tutorial(tmp_path_factory):
    """The folder that the tutorial leaves, and what its commands printed."""
    folder = tmp_path_factory.mktemp("tutorial") / "folder"
    with manual.reading(folder) as reader:
        return folder, reader.follow(TUTORIAL)


@pytest.mark.release
def test_the_tutorial_goes_as_it_says(tutorial):
    folder, _ = tutorial
    assert (folder / "bundle/report.html").exists()
    assert (folder / "my-project/reports/monitor.html").exists()
    project = Project(folder)
    assert json.loads(project.ask("monitor shifted.csv --model bundle --json"))["shift"] is True
    assert json.loads(project.ask("monitor new.csv --model bundle --json"))["shift"] is False
    assert Project(folder / "my-project").status()["champion"] == 2


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, marks=pytest.mark.slow if page.name in QUICK else pytest.mark.release)
        for page in GUIDES
        if blocks(page, "sh")
    ],
    ids=name_of,
)
def test_a_guide_can_be_followed(page, tmp_path, request):
    folder, variables = tmp_path / "folder", {}
    if "$DATABASE_URL" in page.read_text("utf-8"):
        variables["DATABASE_URL"] = request.getfixturevalue("postgres").new_database()
    if continues_the_tutorial(page):
        shutil.copytree(request.getfixturevalue("tutorial")[0], folder)
    with manual.reading(folder, **variables) as reader:
        if continues_the_tutorial(page):
            reader.sh("cd my-project; calibrant status")  # which repairs a moved project's paths
        reader.follow(page)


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


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]+)#?([^)]*)\)", page.read_text("utf-8")):
        assert (page.parent / target).exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", (page.parent / target).read_text("utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-").lower() for h in headings]
