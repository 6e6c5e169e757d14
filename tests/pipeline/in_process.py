"""What the stages and the flow do, run in this process, in the working folder."""

from pathlib import Path

import calibrant
from calibrant import pipeline
from calibrant.adapters.project.watching import Watch
from calibrant.adapters.registry.connection import open_mlflow
from calibrant.adapters.registry.registry import Registry
from calibrant.engine.fit.bundling import fit_bundle
from calibrant.engine.loop.step import Action
from calibrant.pipeline.registering import register
from tests.synthetic import as_rows, make_params, overconfident

ROWS = as_rows(*overconfident(4000, 3))
SHIFTED = as_rows(*overconfident(4000, 3, temperature=7, seed=1), prefix="shifted")


def submit(rows=ROWS, **sections):
    params, parts = make_params(**sections), Path("parts")
    pipeline.write_parts(pipeline.split_rows(lambda: [rows], params, "rows"), parts)
    fit, held = (
        pipeline.read_sample(parts / f"{name}.parquet", params) for name in ("fit", "conformal")
    )
    calibrant.save(bundle := fit_bundle(fit, held, params), "bundle")
    evaluation = pipeline.evaluate(bundle, pipeline.stream_rows(parts / "test.parquet"))
    pipeline.write_text(Path("figures/plot.png"), "")
    standing = register(Path("bundle"), parts, evaluation, Path("figures"), params)
    return standing["version"], standing["state"]


def run_watch(name=None, table=None, **sections):
    """What the flow does, with the stages' code run in this process."""
    Path("data/incoming").mkdir(parents=True, exist_ok=True)
    if table is not None:
        table.to_csv(f"data/incoming/{name}.csv", index=False)
    watch = Watch(make_params(**sections))
    with watch.alerting_on_failure():
        watch.take_in()
        if (action := watch.check()) is Action.ALERT:
            watch.offer_for_new_mix()
        return action, watch.finish()


def versions_now():
    with open_mlflow() as store:
        return Registry(store, "calibrant").overview()["versions"]
