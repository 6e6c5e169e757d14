import os
from pathlib import Path

import numpy as np
import PIL.Image
import pytest

from calibrant.adapters.files.rows import read_rows
from calibrant.adapters.sources import extraction
from calibrant.engine.config.data import DataSettings
from calibrant.engine.config.model import ComputeSettings, ModelSettings

os.environ.setdefault("DO_NOT_TRACK", "true")
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")

NETWORK = """
import torch
from torch import nn

def build():
    torch.manual_seed(1)
    network = nn.Sequential()
    network.conv = nn.Conv2d(3, 4, 3)
    network.norm = nn.BatchNorm2d(4)
    network.relu = nn.ReLU(inplace=True)
    network.pool = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten())
    network.dropout = nn.Dropout(0.5)
    network.head = nn.Linear(4, 3)
    network.norm.running_mean.uniform_(-0.3, 0.3)
    network.norm.running_var.uniform_(0.01, 0.1)
    return network.train()
"""


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def extract():
    """Extract with these sections of params.yaml, and read the rows back."""

    def extract(data, model, **compute):
        settings = DataSettings(**data), ModelSettings(**model), ComputeSettings(**compute)
        extract.result = extraction.extract(*settings, Path("rows.parquet"), Path("scratch"))
        return read_rows(Path("rows.parquet"))

    return extract


@pytest.fixture
def pixels():
    """Ten images, saved as photos/0.png and so on, and listed in photos/labels.csv."""
    pixels = np.random.default_rng(0).integers(0, 256, (10, 8, 8, 3), np.uint8)
    Path("photos").mkdir()
    for number, image in enumerate(pixels):
        PIL.Image.fromarray(image).save(f"photos/{number}.png")
    lines = [f"{number}.png,{number % 3}\n" for number in range(10)]
    Path("photos/labels.csv").write_text("path,label\n" + "".join(lines))
    return pixels


@pytest.fixture
def photos(pixels):
    return {"path": "photos/labels.csv"}


@pytest.fixture
def net():
    """A small network with batch norm and dropout, handed over in training mode."""
    Path("net.py").write_text(NETWORK)
    return {"kind": "torch", "name": "net.py:build"}


@pytest.fixture
def own_model():
    """Write a module whose forward pass is this expression of the images `x`."""

    def own_model(expression):
        Path("own.py").write_text(
            "import os, torch\n"
            "class Own(torch.nn.Module):\n"
            f"    def forward(self, x): return {expression}\n"
            "def build(): return Own()\n"
        )
        return {"kind": "torch", "name": "own.py:build", "layer": None}

    return own_model
