"""Streaming a model's outputs, or a predictions file, into Calibrant's Parquet format."""

import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from time import monotonic

from ...core.rows import NO_LABEL, Rows
from ...engine.config.data import DataSettings
from ...engine.config.model import ComputeSettings, ModelSettings
from ..system.console import remark, with_progress
from .dependencies import check

_FIRST_WAIT_SECONDS = 15.0
_LONGEST_WAIT_SECONDS = 300.0


@dataclass(frozen=True)
class Extraction:
    """What was written."""

    rows: int
    unlabelled: int
    device: str | None
    """Where the model ran, `cpu`, `cuda` or `mps`; None for a predictions file."""


def extract(
    data: DataSettings, model: ModelSettings, compute: ComputeSettings, output: Path, scratch: Path
) -> Extraction:
    """Write every example's id, label, logits and features to `output`, in the data's order.

    A model's finished shards are kept under `scratch` until the output is complete, so a run that
    was interrupted, or that stopped at a bad row, resumes where it stopped.

    Args:
        data: `params.data`: the input, and what its columns mean.
        model: `params.model`: the model to run, if the input does not hold predictions.
        compute: `params.compute`: where and how to run it.
        output: The Parquet file to write.
        scratch: A folder for the shards.

    Returns:
        The counts of `rows` and of `unlabelled` ones, and the `device` that the model ran on.

    Example:
        >>> from pathlib import Path
        >>> import numpy as np
        >>> from calibrant import config, example_scores, pipeline
        >>> logits, labels = example_scores(500)
        >>> np.savez("scores.npz", logits=logits, labels=labels)
        >>> params, path = config.Params(data={"path": "scores.npz"}), Path("rows.parquet")
        >>> done = pipeline.extract(params.data, params.model, params.compute, path, Path("shards"))
        >>> done.rows, done.unlabelled
        (500, 0)
    """
    check(data, model)
    if model.source is None:
        from ..files.predictions.advice import advising
        from ..files.predictions.reader import stream_predictions

        data = data.model_copy(update={"model_version": model.version or None})
        with advising(Path(data.path), data):
            rows = stream_predictions(Path(data.path), data, keyed=True, tell=remark)
            return _write(output, _log_progress(rows, "Reading predictions"), device=None)
    from .run import model_run

    with model_run(data, model, compute, scratch) as run:
        named = (rows.of_model(model.version) for rows in run.rows())
        return _write(output, _log_progress(named, "Running the model", run.total), run.device)


def _write(output: Path, batches: Iterable[Rows], device: str | None) -> Extraction:
    from ..files.rows import writing_rows

    unlabelled = 0
    with writing_rows(output) as writer:
        for rows in batches:
            writer.add(rows)
            unlabelled += int((rows.labels == NO_LABEL).sum())
    return Extraction(writer.count, unlabelled, device)


def _log_progress(batches: Iterable[Rows], title: str, total: int | None = None) -> Iterator[Rows]:
    """Show a progress bar on a terminal, and elsewhere log lines at growing intervals."""
    wait, done = _FIRST_WAIT_SECONDS, 0
    due = monotonic() + wait
    for rows in with_progress(batches, title, total):
        done += len(rows)
        if monotonic() >= due and done != total and not sys.stderr.isatty():
            out_of = f" of {total:,}" if total else ""
            print(f"{title}: {done:,}{out_of} rows", file=sys.stderr, flush=True)
            wait = min(2 * wait, _LONGEST_WAIT_SECONDS)
            due = monotonic() + wait
        yield rows
