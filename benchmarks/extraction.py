"""Compare `extract` with a plain torch loop, on ResNet-50 and a folder of images.

    python -m benchmarks.extraction FOLDER [--images 384]

Each side runs on the CPU in a process of its own, and is timed from loading the model to holding
every logit, decoding included and imports left out. `extract` also keeps features and writes
Parquet. A folder with too few images is cycled through.
"""

import argparse
import csv
import itertools
import multiprocessing
import resource
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pandas  # noqa: F401  (pyarrow would import it while being timed)
import PIL.Image
import timm
import torch

from calibrant.adapters.files.rows import read_rows
from calibrant.adapters.sources.extraction import extract
from calibrant.core.numerics import Array
from calibrant.engine.config.data import DataSettings
from calibrant.engine.config.model import ComputeSettings, ModelSettings

MODEL = "resnet50.a1_in1k"
PLAIN_BATCH = 64
TOLERANCE = 1e-3

Side = Callable[[list[Path]], Array]


def plain_loop(paths: list[Path]) -> Array:
    """What most people would write."""
    model = timm.create_model(MODEL, pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    logits = []
    with torch.no_grad():
        for start in range(0, len(paths), PLAIN_BATCH):
            images = map(PIL.Image.open, paths[start : start + PLAIN_BATCH])
            logits.append(model(torch.stack([transform(each.convert("RGB")) for each in images])))
    return torch.cat(logits).numpy()


def calibrant_extract(paths: list[Path]) -> Array:
    """The `extract` stage, on a CSV file of the paths."""
    with tempfile.TemporaryDirectory() as folder:
        listing, output = Path(folder, "images.csv"), Path(folder, "rows.parquet")
        with listing.open("w", newline="") as file:
            csv.writer(file).writerows([("id", "path"), *enumerate(paths)])
        data, model = DataSettings(path=str(listing)), ModelSettings(kind="timm", name=MODEL)
        extract(data, model, ComputeSettings(device="cpu"), output, Path(folder, "scratch"))
        return read_rows(output, features=False).logits


def measure(side: Side, paths: list[Path]) -> tuple[Array, float, float]:
    """The logits, the images per second, and this process's peak memory in megabytes."""
    start = time.perf_counter()
    logits = side(paths)
    speed = len(paths) / (time.perf_counter() - start)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return logits, speed, peak / (1e6 if sys.platform == "darwin" else 1e6 / 1024)


def report(title: str, side: Side, paths: list[Path]) -> tuple[Array, float]:
    """Measure one side in a new process, and print its line."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        logits, speed, peak = process.submit(measure, side, paths).result()
    print(f"{title:<22}{speed:6.1f} images/s {peak:7,.0f} MB at peak", flush=True)
    return logits, speed


def main() -> None:
    """Run both sides, and fail unless their logits agree."""
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folder", type=Path, help="a folder of JPEG images")
    parser.add_argument("--images", type=int, default=384, help="how many to run")
    options = parser.parse_args()
    files = sorted(options.folder.absolute().rglob("*"))
    found = [path for path in files if path.suffix.lower() in (".jpg", ".jpeg")]
    if not found:
        parser.error(f"{options.folder} holds no JPEG images")
    paths = list(itertools.islice(itertools.cycle(found), options.images))
    timm.create_model(MODEL, pretrained=True)  # so that neither side pays for the download

    print(f"{MODEL}, {len(paths)} images, {torch.get_num_threads()} threads")
    expected, plain_speed = report(f"plain loop, batch {PLAIN_BATCH}", plain_loop, paths)
    actual, speed = report("calibrant", calibrant_extract, paths)
    difference = np.abs(actual - expected).max()
    print(f"{speed / plain_speed:.2f} times as fast; logits differ by at most {difference:.1e}")
    if not difference <= TOLERANCE:
        sys.exit("The logits disagree.")


if __name__ == "__main__":
    main()
