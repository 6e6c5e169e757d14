"""One run of a model over its data: splitting it into shards, and labelling the outputs."""

import shutil
from collections import Counter, deque
from collections.abc import Collection, Generator, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ...core.errors import ConfigError, InputError, RowError, listed, warn
from ...core.inputs.score_kinds import DISAGREEMENT
from ...core.names import class_order
from ...core.rows import MULTILABEL, Reading, RowKeys, Rows, Schema, ScoreKind
from ...engine.config.data import DataSettings
from ...engine.config.model import ComputeSettings, ModelSettings
from ..files.predictions.annotations import Annotator, distinct_labels, label_column
from ..files.predictions.scores import named_positive
from ..files.tables.batch import Batch
from ..system.compute import map_with_warnings
from . import shards
from .examples import open_examples
from .image_inputs import check_subfolders
from .model import Inputs, Outputs, Traits, check_sigmoid_head
from .trees import column_features

_SHARD_ROWS = {"cpu": 256, "cuda": 2048, "mps": 1024, "trees": 4096}


class Shard(NamedTuple):
    """Some consecutive rows of a batch."""

    batch: Batch
    rows: slice
    inputs: Inputs


class ModelRun:
    """A loaded model and its opened data. `model_run` makes one."""

    def __init__(self, data: DataSettings, job: shards.Job) -> None:
        self._job = job
        [self._traits] = map_with_warnings(shards.describe, [job], job.compute.scheduler)
        if self._traits.is_multilabel and not data.is_multilabel:
            raise ConfigError(
                f"The model {job.model.name} is multi-label. Set data.task to multilabel."
            )
        self._examples = examples = open_examples(data, job.model, self._traits, job.folder)
        self.device = self._traits.device
        self.total = examples.table.rows or sum(map(len, examples.table.batches([])))

    def rows(self) -> Iterator[Rows]:
        """Yield the rows of each shard."""
        with closing(self._run_shards()) as finished:  # an error cancels pending shards
            yield from self._annotate(finished)

    def _annotate(self, finished: Iterator[tuple[Shard, Outputs]]) -> Iterator[Rows]:
        first = next(finished)  # a plain torch model must run to reveal its number of classes
        schema = self._schema(*first)
        annotator = Annotator(self._examples.table, self._examples.data, schema.classes)
        keys = RowKeys()
        for shard, outputs in chain([first], finished):
            if shard.rows.start == 0:
                no_logits = np.empty((len(shard.batch), 0))
                annotated = Rows(schema, logits=no_logits, **annotator.read(shard.batch))
            uses_columns = schema.feature_kind == "columns"
            features = (
                column_features(shard.inputs, self._traits.columns)
                if uses_columns
                else outputs.features
            )
            rows = replace(annotated[shard.rows], logits=outputs.logits, features=features)
            yield rows if annotator.id else keys.add_to(rows, shards.input_hashes(shard.inputs))
        annotator.finish()

    def _run_shards(self) -> Generator[tuple[Shard, Outputs], None, None]:
        pending: deque[Shard] = deque()

        def send() -> Iterator[Inputs]:
            for shard in self._split_into_shards():
                pending.append(shard)
                yield shard.inputs

        run = partial(shards.run_shard, self._job)
        try:
            for outputs in map_with_warnings(run, send(), self._job.compute.scheduler):
                yield pending.popleft(), outputs
        except RowError as error:
            batch, rows, _ = pending[0]
            place = self._examples.where(batch, rows.start + error.row)
            raise InputError(f"{place}: {error.problem}") from error

    def _split_into_shards(self) -> Iterator[Shard]:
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
        if is_multilabel := examples.data.is_multilabel:
            check_sigmoid_head(outputs.logits)
        column = None if is_multilabel else label_column(examples.table, examples.data)
        read_labels = partial(distinct_labels, settings=examples.data)
        labels = shard.batch.convert(column, read_labels)[0] if column else []
        classes = _choose_classes(examples.data, self._traits, outputs.logits.shape[1], labels)
        if examples.subfolders:
            check_subfolders(examples.data, examples.subfolders, classes)
        width = 0 if outputs.features is None else outputs.features.shape[1]
        schema = _output_schema(self._job.model, examples.columns, self._traits, classes, width)
        positive, passes = named_positive(examples.data, classes), self._job.model.passes
        reading = Reading(positive=positive, members=passes if passes > 1 else 0)
        schema = replace(schema, reading=reading, weight_kind=examples.data.weight_kind)
        return schema.with_setting("task", is_multilabel and MULTILABEL)


@contextmanager
def model_run(
    data: DataSettings, model: ModelSettings, compute: ComputeSettings, scratch: Path
) -> Iterator[ModelRun]:
    """Start a run. Its shards, and any that earlier runs left, are deleted if it succeeds."""
    job = shards.make_job(model, compute, scratch / "shards")
    if compute.scheduler:
        data = data.model_copy(update={"path": str(Path(data.path).absolute())})
    try:
        yield ModelRun(data, job)
    finally:
        shards.unload()
    shutil.rmtree(job.folder, ignore_errors=True)
    with suppress(OSError):
        scratch.rmdir()


def _choose_classes(
    data: DataSettings, traits: Traits, count: int, labels: Collection[str]
) -> tuple[str, ...]:
    """`data.classes`, or the model's own names that match most labels, or else numbers."""
    if data.classes is not None:
        if len(data.classes) != count:
            raise ConfigError(
                f"data.classes lists {len(data.classes)} classes, but the model has {count}. "
                "List every class, in the order of the model's outputs."
            )
        for names in traits.namings:
            if class_order(names, data.classes) not in (None, list(range(count))):
                warn(
                    f"data.classes renames the model's outputs, which it calls {listed(names)}, "
                    "and has the same names in another order. If the model is right, remove it."
                )
        return tuple(data.classes)
    namings = [_unique_names(names) for names in traits.namings if len(names) == count]
    numbers = tuple(map(str, range(count)))
    return max(namings, key=lambda names: len(set(names) & set(labels)), default=numbers)


def _unique_names(names: Sequence[str]) -> tuple[str, ...]:
    """Append its position to each repeated name. ImageNet has two classes called `crane`.

    >>> _unique_names(["crane", "stork", "crane"])
    ('crane (0)', 'stork', 'crane (2)')
    """
    counts = Counter(names)
    return tuple(name if counts[name] == 1 else f"{name} ({i})" for i, name in enumerate(names))


def _output_schema(
    model: ModelSettings,
    columns: Sequence[str],
    traits: Traits,
    classes: tuple[str, ...],
    width: int,
) -> Schema:
    """The schema of the outputs of a model that reads `columns` and gives `width` features."""
    if model.takes != "columns" or model.features == "none":
        scores: ScoreKind = "log_probabilities" if model.words else "logits"
        only = (DISAGREEMENT,) if model.passes > 1 and width == 1 else ()
        return Schema(classes, scores, only, precision=model.precision)
    if model.features == "leaves":
        return Schema(classes, feature_kind="leaves")
    if model.features == "columns":
        pairs = zip(columns, traits.columns, strict=True)
        categories = {
            name: tuple(map(str, one.categories)) for name, one in pairs if one.categories
        }
        return Schema(
            classes, feature_names=tuple(columns), feature_kind="columns", categories=categories
        )
    names = columns
    if width > len(names):
        names = [f"{name} (class {each})" for each in classes for name in columns]
    return Schema(classes, feature_names=tuple(names), feature_kind="shap")
