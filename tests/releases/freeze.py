"""Keep a release for the tests: python -m tests.releases.freeze tests/releases/COMMIT

Run it with that release installed. It writes the public surface, a project that has been through
a shift and a refit, and the answers of that project's two bundles.
"""

import json
import re
import sqlite3
import sys
import tarfile
import tempfile
from contextlib import closing
from pathlib import Path

import numpy as np
import pandas as pd

import calibrant
from tests.releases.surface import surface

CLASSES = ["spam", "ham", "eggs"]
LOGITS = [f"logit_{name}" for name in CLASSES]
REBUILT = (".git", ".dvc/tmp", ".dvc/cache", "__pycache__", ".png", ".html")


def production(rows, seed, temperature):
    random = np.random.default_rng(seed)
    true = random.normal(0, 2, (rows, 3))
    labels = (true + random.gumbel(size=true.shape)).argmax(axis=1)
    table = pd.DataFrame((true * temperature).round(2), columns=LOGITS)
    table.insert(0, "id", [f"{seed}-{number}" for number in range(rows)])
    return table.assign(
        site=random.choice(["north", "south"], rows), label=np.take(CLASSES, labels)
    )


def answers(bundle):
    rows = production(40, seed=9, temperature=4)
    prediction = bundle.predict(rows[LOGITS].to_numpy(), segment=rows["site"].to_numpy())
    fields = ("probabilities", "label", "confidence", "sets", "accept", "unfamiliar")
    return {name: getattr(prediction, name).tolist() for name in fields}


def live_through_a_shift(project):
    production(2000, seed=0, temperature=2.5).to_csv(project.folder.parent / "a.csv", index=False)
    project.run("calibrant init . --predictions ../a.csv --segments site")
    project.set("fit", methods={"temperature": {}, "vector+margin": {}})
    project.set("conformal", per="site")
    project.set("decisions", max_error=0.2)
    project.run("dvc repro")
    given = [answers(calibrant.load(project.folder / "models/bundle"))]
    shifted = production(2000, seed=1, temperature=8)
    shifted.drop(columns="label").to_csv(project.folder / "data/incoming/scores.csv", index=False)
    shifted[["id", "label"]].to_csv(project.folder / "data/incoming/labels.csv", index=False)
    assert "Version 2 is the new champion" in project.run("python -m flows.recalibrate")
    return [*given, answers(calibrant.load(project.folder / "models/bundle"))]


def forget_the_machine(folder):
    """Write the project as if it had lived in /project, which its next run repairs."""
    with closing(sqlite3.connect(folder / "mlflow.db")) as database:
        script = "\n".join(database.iterdump()).replace(str(folder), "/project")
    (folder / "mlflow.db").unlink()
    with closing(sqlite3.connect(folder / "mlflow.db")) as database:
        database.executescript(script)
    for path in folder.glob("mlruns/*/artifacts/model/MLmodel"):
        path.write_text(re.sub(r": /\S*/", ": /", path.read_text()))


def kept(member):
    member.uid = member.gid = 0
    member.uname = member.gname = ""
    return None if member.name.endswith(REBUILT) else member


def main(output):
    from tests.pipeline.projects import Project

    output.mkdir(exist_ok=True)
    lines = (f"{json.dumps(name)}: {json.dumps(taken)}" for name, taken in surface().items())
    (output / "surface.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
    with tempfile.TemporaryDirectory() as scratch:
        project = Project(Path(scratch, "project"))
        (output / "answers.json").write_text(json.dumps(live_through_a_shift(project)) + "\n")
        forget_the_machine(project.folder)
        with tarfile.open(output / "project.tar.xz", "w:xz") as tar:
            tar.add(project.folder, "project", filter=kept)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
