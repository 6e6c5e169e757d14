import importlib.util
import itertools
import subprocess
import sys
from pathlib import Path

import pytest
from pydantic import ValidationError

from calibrant.adapters.sources import extraction
from calibrant.adapters.sources.dependencies import check, model_files, referenced_files
from calibrant.core.errors import CalibrantError
from calibrant.engine.config.data import DataSettings
from calibrant.engine.config.model import ModelSettings

TORCH = {"kind": "torch", "name": "net.py:build"}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"weights": "model.pt"}, "does not apply to kind 'predictions'"),
        ({"kind": "timm"}, "needs model.name"),
        ({"kind": "xgboost"}, "needs model.weights"),
        ({"kind": "lightgbm", "weights": "model.txt", "precision": "bf16"}, "does not apply"),
        (TORCH | {"name": "net.py"}, "not an import path"),
        (TORCH | {"transform": "a:b", "image_size": 8}, "replaces model.image_size"),
        (TORCH | {"image_size": [1, 2, 3]}, "height, width"),
        (TORCH | {"image_size": 8, "image_crop": 9}, "no larger"),
        (TORCH | {"image_mode": "L", "mean": [0.5, 0.5, 0.5]}, "has 3 numbers"),
        (TORCH | {"std": [0]}, "must be positive"),
    ],
)
def test_settings_that_do_not_fit_are_refused(settings, message):
    with pytest.raises(ValidationError, match=message):
        ModelSettings(**settings)


@pytest.mark.parametrize(
    ("data", "model", "message"),
    [
        ({"path": "nowhere.csv"}, {}, "nowhere.csv, which does not exist"),
        ({}, {"weights": "lost.pt"}, "lost.pt, which is not a file"),
        ({}, {"transform": "lost.module:f"}, "lost.module, which was not found"),
        ({"features": ["f_*"]}, {}, "makes its own features"),
    ],
)
def test_check_finds_errors_before_any_work(photos, net, data, model, message):
    with pytest.raises(CalibrantError, match=message):
        check(DataSettings(**photos | data), ModelSettings(**net | model))


def test_check_names_a_missing_extra(photos, net, monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(CalibrantError, match="'torch' extra"):
        check(DataSettings(**photos), ModelSettings(**net))


def test_model_files_are_found_without_running_them(net):
    Path("shop/vision").mkdir(parents=True)
    for name in ("shop/__init__.py", "shop/vision/prepare.py"):
        Path(name).write_text("raise SystemExit")
    model = ModelSettings(**net, weights="net.pt", transform="shop.vision.prepare:crop")
    assert model_files(model) == [Path("net.pt"), Path("net.py"), Path("shop/vision/prepare.py")]
    assert model_files(ModelSettings(kind="transformers", name="shop")) == [Path("shop")]
    assert model_files(ModelSettings(kind="timm", name="resnet18")) == []


def test_referenced_files_are_the_images_of_a_table(photos, net):
    files = referenced_files(DataSettings(**photos), ModelSettings(**net))
    assert files == [Path(f"photos/{n}.png") for n in range(10)]
    assert referenced_files(DataSettings(**photos), ModelSettings()) == []


def test_no_models_library_is_imported_until_it_runs(photos, net):
    script = f"""
import sys
from calibrant.adapters.sources import dependencies, extraction, run
from calibrant.engine.config import data, model
settings = data.DataSettings(**{photos}), model.ModelSettings(**{net})
dependencies.check(*settings), dependencies.referenced_files(*settings)
heavy = "torch transformers timm xgboost lightgbm pandas PIL distributed".split()
print(sorted(sys.modules.keys() & heavy))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[]\n"


def test_a_predictions_file_needs_no_model(extract):
    Path("scores.csv").write_text("label,logit_spam,logit_ham\nham,1,2\n,3,4\n")
    rows = extract({"path": "scores.csv"}, {})
    assert (rows.logits.tolist(), rows.labels.tolist()) == ([[1, 2], [3, 4]], [1, -1])
    assert (extract.result.unlabelled, extract.result.device) == (1, None)


def test_long_work_leaves_a_few_lines_in_a_log(monkeypatch, capsys):
    monkeypatch.setattr(extraction, "monotonic", itertools.count().__next__)
    list(extraction._log_progress([[0]] * 100, "Running", 100))
    assert capsys.readouterr().err == "Running: 15 of 100 rows\nRunning: 45 of 100 rows\n"
