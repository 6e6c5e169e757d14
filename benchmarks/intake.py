"""A year of intake: 3,000 files and 10 million rows, with what a day costs as the store grows."""

import os
import resource
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import calibrant
from benchmarks.common import print_table, simulate
from calibrant.adapters.project.intake import Intake, Recipient
from calibrant.adapters.store.local import open_store
from calibrant.engine.config.data import DataSettings

_DAYS, _FILES_A_DAY, _ROWS_A_FILE = 375, 8, 3810
_LATE = 7  # days


def write_day(folder: Path, day: int) -> None:
    """Write a day's rows, with random ids, and the labels of some from a week before."""
    for part in range(_FILES_A_DAY):
        is_labels = part == _FILES_A_DAY - 1
        seed = max(day - _LATE, 0) * _FILES_A_DAY if is_labels else day * _FILES_A_DAY + part
        logits, labels = simulate(_ROWS_A_FILE, 10, seed)
        ids = np.random.default_rng(seed).integers(2**62, size=_ROWS_A_FILE).astype(str)
        scores = pa.FixedSizeListArray.from_arrays(logits.ravel(), 10)
        table = pa.table({"id": ids} | ({"label": labels} if is_labels else {"logits": scores}))
        pq.write_table(table, path := folder / f"{day}-{part}.parquet")
        os.utime(path, (time.time() - 60,) * 2)  # old enough that intake does not wait


def main() -> None:
    """Print the seconds of a day's intake, over several spans of days."""
    bundle, seconds = calibrant.fit(*simulate(4000, 10), methods=["temperature"], max_error=0.2), []
    model = Recipient("model", "model", lambda: (bundle.contract, DataSettings()))
    with TemporaryDirectory() as name:
        (incoming := Path(name, "incoming")).mkdir()
        for day in range(_DAYS):
            write_day(incoming, day)
            start = time.perf_counter()
            store = open_store(Path(name))
            Intake(incoming, store, [model]).run()
            seconds.append(time.perf_counter() - start)
        snapshot = store.snapshot("model")
        rows, labels = sum(batch.rows for batch in snapshot.batches), snapshot.new_labels
        size = sum(file.stat().st_size for file in Path(name, ".calibrant").rglob("*"))
    spans = [(1, 10), (91, 100), (191, 200), (291, 300), (_DAYS - 9, _DAYS), (1, _DAYS)]
    lines = (
        [f"{a} to {b}", np.mean(seconds[a - 1 : b]), max(seconds[a - 1 : b])] for a, b in spans
    )
    memory = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**10
    title = f"{_DAYS * _FILES_A_DAY:,} files, {rows:,} rows and {labels:,} labels: "
    print_table(
        f"{title}{size / 2**20:,.0f} MB stored, {memory:,.0f} MB of memory",
        ["Days", "Mean seconds", "Most"],
        lines,
    )


if __name__ == "__main__":
    main()
