"""The simulated year with a new base model every four weeks, and labels nine weeks late.

It runs the flow's own steps on a real store and registry. Every figure is on all rows as served.
"""

import io
import os
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from contextlib import chdir, redirect_stdout
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pandas as pd

import calibrant
from calibrant import Bundle, CalibrantWarning, pipeline
from calibrant.adapters.registry.registry import open_registry
from calibrant.adapters.store.local import open_store
from calibrant.config import Params
from calibrant.core.rows import Rows, Schema, concatenate
from calibrant.engine.fit.bundling import fit_bundle
from calibrant.engine.loop.replay import Figures, Served
from calibrant.model.bundle.guard import Cusum
from calibrant.model.promises.capacity import ReviewBudget
from calibrant.pipeline.registering import register
from calibrant.pipeline.watching import Action, Watch

from .common import print_table
from .year import PROBLEMS, Cell

MONTH, LATE = 4, 9  # weeks; the second is the first weekly run after 60 days
_PROJECT = "calibrant"


@dataclass(frozen=True)
class Year:
    """A model is calibrated on the last four weeks that have labels, and at once made the default.

    With `backfills`, it also scores the nine weeks of rows whose labels are still to come.
    """

    cell: Cell
    backfills: bool

    def run(self) -> list[Any]:
        """A line of the table: each model's first bundle, against the loop."""
        random = np.random.default_rng(self.cell.seed)
        weeks = {n: self.cell.week(n, random) for n in range(-MONTH - LATE, self.cell.weeks)}
        frozen, looped, due = list[Served](), list[Served](), 0
        for week in range(self.cell.weeks):
            month = week // MONTH
            if week % MONTH == 0:
                first = self._retrain(month, [weeks[week - LATE - n] for n in range(MONTH, 0, -1)])
                for earlier in range(week - LATE, week) if self.backfills else ():
                    _drop(f"m{month}-{earlier}", _table(_scored(weeks[earlier], month), month))
                due += LATE * self.backfills
            rows, due = _scored(weeks[week], month), due + 1
            frozen.append(_served(first, rows))
            looped.append(_served(calibrant.load(f"models:/{_PROJECT}@champion"), rows))
            _drop(f"m{month}-{week}", _table(rows, month))
            _drop_labels(week - LATE, weeks)
            _run_flow(self._params(month))
        for week in range(self.cell.weeks - LATE, self.cell.weeks):
            _drop_labels(week, weeks)
        Watch(self._params(0)).take_in()
        labelled = sum(one.labelled for one in open_store().counts().values())
        return self._line(Figures.of(frozen), Figures.of(looped), due * len(rows) - labelled)

    def _params(self, month: int) -> Params:
        sections = {
            "data": {"time": "time"},
            "model": {"version": f"m{month}"},
            "decisions": {"max_error": PROBLEMS[self.cell.problem].max_error},
            "recalibrate": {"steer": True},
        }
        return Params.model_validate(sections)

    def _retrain(self, month: int, labelled: list[Rows]) -> Bundle:
        params, parts = self._params(month), Path("parts")
        rows = concatenate(_scored(week, month) for week in labelled)
        pipeline.write_parts(pipeline.split_rows(lambda: [rows], params, "rows"), parts)
        fit, held = (
            pipeline.read_sample(parts / f"{p}.parquet", params) for p in ("fit", "conformal")
        )
        (bundle := fit_bundle(fit, held, params)).save("bundle")
        evaluation = pipeline.evaluate(bundle, pipeline.stream_rows(parts / "test.parquet"))
        Path("figures").mkdir(exist_ok=True)
        status = register(Path("bundle"), parts, evaluation, Path("figures"), params)
        with open_registry(params) as registry:
            if status["state"] != "champion":  # a team deploys its new model whatever the gate says
                registry.promote(registry.get(status["version"]), "", by_hand=True)
            for old in registry.base_models().live[1 + LATE // MONTH + 1 :]:
                registry.retire(old.name, "Its last labels have come.")
        return bundle

    def _line(self, frozen: Figures, looped: Figures, unlabelled: int) -> list[Any]:
        sides = [{**one.observed, **one.prices} for one in (frozen, looped)]
        pairs = (
            " → ".join(f"{100 * (side[name] or 0):.1f}" for side in sides)
            for name in ("coverage", "accepted", "accepted_error")
        )
        way, change = "yes" if self.backfills else "no", f"{looped.nll / frozen.nll - 1:+.1%}"
        return [self.cell.problem, self.cell.shift, way, change, *pairs, unlabelled]


def _served(bundle: Bundle, rows: Rows) -> Served:
    """These bundles have no guard or review capacity, so no state is kept between weeks."""
    return Served.by(bundle, rows, Cusum(), ReviewBudget())


def _scored(rows: Rows, month: int) -> Rows:
    """Each model has its own scale, bias and errors, and every other one reverses the classes."""
    model, classes = np.random.default_rng(month), rows.schema.classes
    noise = np.random.default_rng([month, int(rows.identities[0])]).normal(
        0, 0.5, rows.logits.shape
    )
    logits = model.uniform(0.5, 1.5) * (rows.logits + noise) + model.normal(0, 0.5, len(classes))
    order = np.arange(len(classes))[:: -1 if month % 2 else 1]
    return replace(
        rows,
        schema=Schema(tuple(classes[at] for at in order)),
        logits=logits[:, order].astype(np.float32),
        labels=order[rows.labels],
        segments={},
    ).of_model(f"m{month}")


def _table(rows: Rows, month: int) -> pd.DataFrame:
    table = pd.DataFrame(rows.logits, columns=[f"logit_{name}" for name in rows.schema.classes])
    return table.assign(id=rows.ids, time=rows.times, model_version=f"m{month}")


def _drop_labels(week: int, weeks: dict[int, Rows]) -> None:
    _drop(f"labels-{week}", pd.DataFrame({"id": weeks[week].ids, "label": weeks[week].labels}))


def _drop(name: str, table: pd.DataFrame) -> None:
    (path := Path(f"data/incoming/{name}.parquet")).parent.mkdir(parents=True, exist_ok=True)
    table.to_parquet(path)
    os.utime(path, (time.time() - 60,) * 2)  # old enough that intake does not wait


def _run_flow(params: Params) -> None:
    """In a checkout of none of the models, so that every refit is from stored scores."""
    elsewhere = params.model.model_copy(update={"version": "another"})
    (watch := Watch(params.model_copy(update={"model": elsewhere}))).take_in()
    if watch.check() is Action.ALERT:
        watch.offer_for_new_mix()
    watch.finish()


def _in_a_new_project(year: Year) -> list[Any]:
    warnings.simplefilter("ignore", CalibrantWarning)
    os.environ.pop("MLFLOW_TRACKING_URI", None)
    with (
        TemporaryDirectory() as folder,
        chdir(folder),
        redirect_stdout(io.StringIO()),
    ):
        return year.run()


if __name__ == "__main__":
    years = [
        Year(Cell("balanced", "gradual", "all"), backfills=False),
        *(Year(Cell("balanced", shift, "all"), backfills=True) for shift in ("none", "abrupt")),
        *(Year(Cell(problem, "gradual", "all"), backfills=True) for problem in PROBLEMS),
    ]
    header = "Problem, Shift, Backfill, NLL, Coverage, Accepted, Wrong, Rows left unlabelled"
    with ProcessPoolExecutor(2) as pool:
        print_table("Monthly retraining", header.split(", "), pool.map(_in_a_new_project, years))
