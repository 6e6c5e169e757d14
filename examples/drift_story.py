"""The whole loop on the example: a champion, a SIMULATED drift, an alarm, a refit and a rollback.

Run it with a folder for the new project: python examples/drift_story.py /tmp/story

The drift is Gaussian noise, added to the example's held-out images.
"""

import argparse
import io
import os
import runpy
import subprocess
import sys
import sysconfig
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from PIL import Image
from safetensors.torch import load_file

NOISE = 0.2  # the standard deviation, for pixels in [0, 1]


def run(title: str, command: str, expected_exit: int = 0) -> None:
    """Tell one step of the story, and run its command."""
    print(f"\n=== {title}\n$ {command}", flush=True)
    if subprocess.run(command.split(), check=False).returncode != expected_exit:
        sys.exit(f"`{command}` did not exit with {expected_exit}, as the story has it.")


def held_out_images() -> pd.DataFrame:
    """The images that the first bundle has not learned from."""
    test_ids = pd.read_parquet("build/split/test.parquet", columns=["id"])["id"]
    images = pd.read_parquet("data/example/images.parquet")
    return images[images["id"].isin(test_ids)]


def predictions(images: pd.DataFrame, day: str, noise: float) -> pd.DataFrame:
    """What production would log for some images: an id, the logits and the features."""
    model = runpy.run_path("data/example/cnn.py")["SmallCNN"]().eval()
    model.load_state_dict(load_file("data/example/weights.safetensors"))
    pixels = np.array([Image.open(io.BytesIO(png)) for png in images["image"]]) / 255
    pixels = np.clip(pixels + np.random.default_rng(0).normal(0, noise, pixels.shape), 0, 1)
    with torch.no_grad():
        features = model.hidden(model.convolutions(torch.tensor(pixels).float()[:, None]))
        columns = {"logits": list(model.head(features).numpy()), "features": list(features.numpy())}
    return pd.DataFrame({"id": f"{day}-" + images["id"], **columns})


def main() -> None:
    """Tell the story."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="a new or empty folder")
    folder = parser.parse_args().folder
    folder.mkdir(parents=True, exist_ok=True)
    if any(folder.iterdir()):
        sys.exit(f"{folder} is not empty.")
    os.chdir(folder)
    os.environ["PATH"] = sysconfig.get_path("scripts") + os.pathsep + os.environ["PATH"]
    recalibrate = "python -m flows.recalibrate"

    run("A new project", "calibrant init .")
    run("The first bundle becomes champion", "python -m flows.calibrate")
    images, incoming = held_out_images(), Path("data/incoming")

    predictions(images[:1000], "monday", noise=0).to_parquet(incoming / "monday.parquet")
    run("Monday: clean images, and no labels", recalibrate)

    noisy = predictions(images, "tuesday", NOISE)
    noisy.to_parquet(incoming / "tuesday.parquet")
    run("Tuesday: SIMULATED camera noise, and no labels", recalibrate, expected_exit=1)

    labels = pd.DataFrame({"id": noisy["id"], "label": images["label"]})
    labels.to_csv(incoming / "labels.csv", index=False)
    run("Friday: Tuesday's labels arrive", recalibrate)

    run("The camera is repaired, so go back", "calibrant rollback --reason repaired")
    run("The record", "calibrant status")
    print(f"Monitor: {folder / 'reports/monitor.html'}")


if __name__ == "__main__":
    main()
