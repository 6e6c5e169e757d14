"""One run of a model over its data: shards go out, and labelled rows come back in order."""

import shutil
from collections import deque
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ...core.errors import InputError, RowError
from ...core.rows import Reading, RowKeys, Rows, Schema
from ...engine.config.data import DataSettings
from ...engine.config.model import ComputeSettings, ModelSettings
from ..files.predictions.annotations import Annotator, distinct_labels, label_column
from ..files.predictions.scores import named_positive
from ..files.tables.batch import Batch
from ..system.compute import map_ordered
from . import shards
from .examples import open_examples
from .image_inputs import check_subfolders
from .model import Inputs, Outputs, choose_classes, output_schema
from .shards import Job, make_job
from .trees import own_features

_SHARD_ROWS = {"cpu": 256, "cuda": 2048, "trees": 4096}


class Shard(NamedTuple):
    """Some consecutive rows of a batch."""

    batch: Batch
    rows: slice
    inputs: Inputs


class ModelRun:
    """A loaded model and its opened data. `model_run` makes one."""

    def __init__(self, data: DataSettings, job: Job) -> None:
        self._job = job
        [self._traits] = map_ordered(shards.describe, [job], job.compute.scheduler)
        self._examples = examples = open_examples(data, job.model, self._traits, job.folder)
        self.device = self._traits.device
        self.total = examples.table.rows or sum(map(len, examples.table.batches([])))

    def rows(self) -> Iterator[Rows]:
        """Yield the rows of each shard."""
        with closing(self._run_shards()) as finished:  # an error cancels what is under way
            yield from self._annotate(finished)

    def _annotate(self, finished: Iterator[tuple[Shard, Outputs]]) -> Iterator[Rows]:
        first = next(finished)  # a plain torch model shows its number of classes only by running
        schema = self._schema(*first)
        annotator = Annotator(self._examples.table, self._examples.data, schema.classes)
        keys = RowKeys()
        for shard, outputs in chain([first], finished):
            if shard.rows.start == 0:
                no_logits = np.empty((len(shard.batch), 0))
                annotated = Rows(schema, logits=no_logits, **annotator.read(shard.batch))
            is_own = schema.feature_kind == "columns"
            features = (
                own_features(shard.inputs, self._traits.columns) if is_own else outputs.features
            )
            rows = replace(annotated[shard.rows], logits=outputs.logits, features=features)
            yield rows if annotator.id else keys.add_to(rows, shards.input_hashes(shard.inputs))
        annotator.finish()

    def _run_shards(self) -> Generator[tuple[Shard, Outputs], None, None]:
        under_way: deque[Shard] = deque()

        def send() -> Iterator[Inputs]:
            for shard in self._cut_shards():
                under_way.append(shard)
                yield shard.inputs

        run = partial(shards.run_shard, self._job)
        try:
            for outputs in map_ordered(run, send(), self._job.compute.scheduler):
                yield under_way.popleft(), outputs
        except RowError as error:
            batch, rows, _ = under_way[0]
            place = self._examples.where(batch, rows.start + error.row)
            raise InputError(f"{place}: {error.problem}") from error

    def _cut_shards(self) -> Iterator[Shard]:
        examples, job = self._examples, self._job
        usual = _SHARD_ROWS["trees" if job.model.takes == "columns" else self.device]
        size = job.compute.shard_rows or usual
        annotations = Annotator(examples.table, examples.data, classes=()).columns
        for batch in examples.table.batches([*examples.columns, *annotations]):
            inputs = examples.read(batch)
            for start in range(0, len(batch), size):
                rows = slice(start, start + size)
                yield Shard(batch, rows, inputs[rows])

    def _schema(self, shard: Shard, outputs: Outputs) -> Schema:
        examples = self._examples
        column = label_column(examples.table, examples.data)
        read_labels = partial(distinct_labels, settings=examples.data)
        labels = shard.batch.convert(column, read_labels)[0] if column else []
        classes = choose_classes(examples.data, self._traits, outputs.logits.shape[1], labels)
        if examples.subfolders:
            check_subfolders(examples.data, examples.subfolders, classes)
        width = 0 if outputs.features is None else outputs.features.shape[1]
        schema = output_schema(self._job.model, examples.columns, self._traits, classes, width)
        positive, passes = named_positive(examples.data, classes), self._job.model.passes
        reading = Reading(positive=positive, members=passes if passes > 1 else 0)
        return replace(schema, reading=reading, weight_kind=examples.data.weight_kind)


@contextmanager
def model_run(
    data: DataSettings, model: ModelSettings, compute: ComputeSettings, scratch: Path
) -> Iterator[ModelRun]:
    """Start a run. Its shards, and any that earlier runs left, are deleted if it succeeds."""
    job = make_job(model, compute, scratch / "shards")
    if compute.scheduler:
        data = data.model_copy(update={"path": str(Path(data.path).absolute())})
    try:
        yield ModelRun(data, job)
    finally:
        shards.unload()
    shutil.rmtree(job.folder, ignore_errors=True)
    with suppress(OSError):
        scratch.rmdir()
