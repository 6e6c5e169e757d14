"""The whole pipeline on a large simulated predictions file: its time and its peak memory."""

import argparse
import os
import subprocess
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq


def simulate(path: Path, rows: int, classes: int) -> None:
    """Write the logits of an overconfident model, a batch at a time."""
    random, step = np.random.default_rng(0), max(4_000_000 // classes, 1)
    schema = pa.schema(
        {"id": pa.int64(), "label": pa.int64(), "logits": pa.list_(pa.float32(), classes)}
    )
    with pq.ParquetWriter(path, schema, use_dictionary=False) as writer:
        for start in range(0, rows, step):
            ids = np.arange(start, min(start + step, rows))
            labels = random.integers(classes, size=len(ids))
            logits = random.standard_normal((len(ids), classes), np.float32)
            logits[ids - start, labels] += np.log(classes) / 2 + 1
            column = pa.FixedSizeListArray.from_arrays(6 * logits.ravel(), classes)
            writer.write_table(pa.table([ids, labels, column], schema))


def measure(command: str, folder: Path) -> str:
    """A command's seconds, and the peak memory of the largest of its processes."""
    start = time.perf_counter()
    process = subprocess.Popen(command.split(), cwd=folder, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"{command} failed.")
    return f"{time.perf_counter() - start:.0f} s, {usage.ru_maxrss / 2**20:.1f} GB"


def main() -> None:
    """Print one row: the pipeline cold and with nothing to do, then three commands."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", type=int)
    parser.add_argument("classes", type=int)
    rows, classes = vars(parser.parse_args()).values()
    with TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "data").mkdir()
        simulate(folder / "data/scores.parquet", rows, classes)
        measure("calibrant init . --predictions data/scores.parquet", folder)
        scored = "data/scores.parquet --model models/bundle"
        commands = ["dvc repro -q"] * 2
        commands += [f"calibrant predict {scored} -o out.parquet", f"calibrant monitor {scored}"]
        commands += [f"calibrant evaluate {scored}"]
        print(f"| {rows:,} × {classes:,} | {' | '.join(measure(c, folder) for c in commands)} |")


if __name__ == "__main__":
    main()
