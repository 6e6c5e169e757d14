"""The whole loop, through the server: a SIMULATED drift, an alarm, a refit under load, a rollback.

Run it with a folder for the new project: python examples/drift_story.py /tmp/story

The drift is Gaussian noise, added to the example's held-out images.
"""

import argparse
import io
import itertools
import os
import re
import runpy
import subprocess
import sys
import sysconfig
import threading
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pandas as pd
import requests
import torch
from PIL import Image
from safetensors.torch import load_file

NOISE = 0.2  # the standard deviation, for pixels in [0, 1]
RECALIBRATE = "python -m flows.recalibrate"


def run(title: str, command: str, expected_exit: int = 0) -> None:
    """Print a step's title, and run its command."""
    print(f"\n=== {title}\n$ {command}", flush=True)
    if subprocess.run(command.split(), check=False).returncode != expected_exit:
        sys.exit(f"`{command}` did not exit with {expected_exit}, as expected.")


def held_out_images() -> pd.DataFrame:
    """The images that the first calibrator has not learned from, with its test rows first."""
    parts = (f"build/split/{part}.parquet" for part in ("test", "conformal"))
    ids = pd.concat(pd.read_parquet(part, columns=["id"]) for part in parts)
    return ids.merge(pd.read_parquet("data/example/images.parquet"))


def scored(images: pd.DataFrame, noise: float, seed: int = 0) -> pd.DataFrame:
    """The model's logits and features for some images."""
    model = runpy.run_path("data/example/cnn.py")["SmallCNN"]().eval()
    model.load_state_dict(load_file("data/example/weights.safetensors"))
    pixels = np.array([Image.open(io.BytesIO(png)) for png in images["image"]]) / 255
    pixels = np.clip(pixels + np.random.default_rng(seed).normal(0, noise, pixels.shape), 0, 1)
    with torch.no_grad():
        features = model.hidden(model.convolutions(torch.tensor(pixels).float()[:, None]))
        return pd.DataFrame(
            {"logits": model.head(features).tolist(), "features": features.tolist()}
        )


class Client:
    """A client of the server that records which version answered each id."""

    def __init__(self, address: str) -> None:
        self.address, self.versions, self.latest = address, dict[str, int](), 0

    def post(self, route: str, body: dict[str, list]) -> dict:
        """Post JSON, and raise on any failure."""
        answer = requests.post(f"{self.address}/{route}", json=body, timeout=60)
        answer.raise_for_status()
        return answer.json()

    def predict(self, rows: pd.DataFrame) -> None:
        """Send rows, a hundred at a time. Any without ids are given some."""
        for start in range(0, len(rows), 100):
            answer = self.post("predict", rows[start : start + 100].to_dict("list"))
            self.versions |= dict.fromkeys(answer["ids"], answer["version"])
            self.latest = answer["version"]

    def wait_until_logged(self) -> None:
        """Wait for the server to write its log, which it does every second."""
        while requests.get(f"{self.address}/health", timeout=60).json()["rows_waiting"]:
            time.sleep(0.2)

    @contextmanager
    def under_load(self, rows: pd.DataFrame, until_version: int) -> Iterator[None]:
        """Send single rows all through the block, and after it until that version answers."""
        is_over, before = threading.Event(), len(self.versions)

        def keep_asking() -> None:
            for place in itertools.cycle(range(len(rows))):
                self.predict(rows[place : place + 1])
                if is_over.wait(0.02):
                    return

        with ThreadPoolExecutor(1) as pool:
            load = pool.submit(keep_asking)
            try:
                yield
                while self.latest != until_version and not load.done():
                    time.sleep(0.1)
            finally:
                is_over.set()
            load.result()
        for version, count in Counter(list(self.versions.values())[before:]).items():
            print(f"Meanwhile version {version} answered {count:,} of the requests. None failed.")


@contextmanager
def serving() -> Iterator[Client]:
    """Run the server on a free port, and stop it cleanly."""
    print("\n=== It goes into service\n$ calibrant serve --port 0", flush=True)
    command = ["calibrant", "serve", "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            yield Client(re.findall(r"http://[\d.]+:\d+", server.stdout.readline())[0])
        finally:
            server.terminate()
            server.wait()


def main() -> None:
    """Run the steps in a new project."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="a new or empty folder")
    folder = parser.parse_args().folder
    folder.mkdir(parents=True, exist_ok=True)
    if any(folder.iterdir()):
        sys.exit(f"{folder} is not empty.")
    os.chdir(folder)
    os.environ["PATH"] = sysconfig.get_path("scripts") + os.pathsep + os.environ["PATH"]

    run("A new project", "calibrant init .")
    run("The first bundle becomes champion", "python -m flows.calibrate")
    images = held_out_images()
    with serving() as client:
        client.predict(scored(images[:1000], noise=0))
        client.wait_until_logged()
        run("Monday: clean images, and no labels", RECALIBRATE)

        ids = ("tuesday-" + images["id"]).tolist()
        client.predict(scored(images, NOISE).assign(ids=ids))
        client.wait_until_logged()
        run("Tuesday: SIMULATED camera noise, and no labels", RECALIBRATE, expected_exit=1)

        client.post("labels", {"ids": ids, "labels": images["label"].tolist()})
        with client.under_load(scored(images, NOISE, seed=1), until_version=2):
            run("Friday: Tuesday's labels have been posted", RECALIBRATE)
        with client.under_load(scored(images, noise=0), until_version=1):
            run("The camera is repaired, so go back", "calibrant rollback --reason repaired")

    run("The record", "calibrant status")
    logs = pd.concat(pd.read_parquet(log) for log in Path("data/incoming").glob("served-*"))
    if sorted(zip(logs["id"], logs["version"], strict=True)) != sorted(client.versions.items()):
        sys.exit("The logs differ from what was answered.")
    print(f"All {len(logs):,} rows that were answered are in the logs, once, with their versions.")


if __name__ == "__main__":
    main()
