"""The fit, conformal and test rows as Parquet files."""

from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path

from ..config.params import Params
from ..core.rows import Rows
from ..io.stored_rows import stream_rows, writing_rows
from .splitting import PARTS, sample_rows


def write_parts(batches: Iterable[dict[str, Rows]], folder: Path) -> dict[str, int]:
    """Stream each part into its own file in a folder, and count its rows."""
    with ExitStack() as stack:
        writers = {n: stack.enter_context(writing_rows(folder / f"{n}.parquet")) for n in PARTS}
        for parts in batches:
            for name, rows in parts.items():
                writers[name].add(rows)
    return {name: writer.count for name, writer in writers.items()}


def read_sample(path: Path, params: Params) -> Rows:
    """The rows of one part, or a seeded sample of them if there are more than a fit needs."""
    return sample_rows(stream_rows(path), params.fit.max_rows, params.seed)
