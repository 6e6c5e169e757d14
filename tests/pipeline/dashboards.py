"""Projects with a story for the monitor's page to tell, in the working folder."""

import html
import re
import time
from pathlib import Path
from unittest.mock import patch

import numpy as np

from calibrant import pipeline
from calibrant.adapters.project import model_watch, watching
from calibrant.adapters.project.fingerprints import WINDOWS, model_id
from calibrant.adapters.project.pages import refresh_pages
from calibrant.adapters.project.state import ProjectState
from calibrant.adapters.store.local import open_store
from calibrant.core.rows import concatenate
from tests.pipeline.in_process import run_watch, submit, watch_once
from tests.synthetic import CLASSES, make_params, predictions_table

PAGE, DAY = Path("reports/monitor.html"), 86_400
STEERED = {"recalibrate": {"steer": True}}


def a_day(number, rows=1000, temperature=2.5, mislabelled=0.0, **sections):
    """Runs the loop, with any refit, on new rows of which a share have a random label."""
    table, random = (
        predictions_table(rows, number, temperature, f"{number}-"),
        np.random.default_rng(number),
    )
    is_random = random.random(rows) < mislabelled
    table.loc[is_random, "label"] = random.choice(CLASSES, is_random.sum())
    Path("data/incoming").mkdir(parents=True, exist_ok=True)
    table.to_csv(f"data/incoming/{number}.csv", index=False)
    params = make_params(**sections)

    def refit():
        [window] = WINDOWS.glob("*.parquet")
        submit(concatenate(pipeline.stream_rows(window)), **sections)

    with patch.object(model_watch, "track"), patch.object(watching, "push"):  # there is no DVC
        return watch_once(params, refit)


def unlabelled_day(number, temperature=2.5, **sections):
    table = predictions_table(1000, number, temperature, f"{number}-")
    return run_watch(str(number), table.drop(columns="label"), **sections)


def repeat_last_check(count, every=DAY, change=lambda check, number: check):
    """Replaces the checks with copies of the last, up to now, and rewrites the page."""
    store, params, now = open_store(), make_params(), time.time()
    [last] = store.checks(1)
    store.forget_checks()
    for number in range(count):
        at = now - (count - 1 - number) * every
        dated = last | {"time": time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime(at))}
        store.add_check(model_id(params), change(dated, number), at)
    refresh_pages(ProjectState.read(params), create=True)


def text_of(page):
    """What a reader sees, with every detail open."""
    body = re.sub(r"<style>.*?</style>|</?(bdi|code|b)\b[^>]*>", "", page, flags=re.DOTALL)
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", body)).split())
