import inspect
import shutil
from pathlib import Path

import PIL.Image
import pytest
from numpy.testing import assert_array_equal

from calibrant.adapters.sources import shards
from calibrant.adapters.sources.image_model import ImageModel
from calibrant.core.errors import InputError
from calibrant.core.inputs.score_kinds import averaged


@pytest.fixture
def computed(extract, photos, net, monkeypatch):
    """Stop a run in its third shard, and from then on record the size of each shard computed."""
    shutil.move("photos/9.png", "kept.png")
    Path("photos/9.png").write_text("damaged")
    with pytest.raises(InputError):
        extract(photos, net, shard_rows=4)
    shutil.move("kept.png", "photos/9.png")
    sizes, predict = [], ImageModel.predict

    def counting(self, inputs):
        sizes.append(len(inputs))
        return predict(self, inputs)

    monkeypatch.setattr(ImageModel, "predict", counting)
    return sizes


def test_a_rerun_computes_only_what_is_left_and_then_tidies_up(extract, photos, net, computed):
    resumed = extract(photos, net, shard_rows=4)
    assert computed == [2]
    assert not Path("scratch").exists()
    afresh = extract(photos, net, shard_rows=4)
    assert_array_equal(resumed.logits, afresh.logits)
    assert_array_equal(resumed.features, afresh.features)


def test_a_changed_image_redoes_its_shard_alone(extract, photos, net, computed):
    PIL.Image.new("RGB", (8, 8)).save("photos/0.png")
    extract(photos, net, shard_rows=4)
    assert computed == [4, 2]


def test_a_damaged_shard_is_redone(extract, photos, net, computed):
    shard = next(Path("scratch").rglob("*.npz"))
    shard.write_bytes(shard.read_bytes()[:100])
    extract(photos, net, shard_rows=4)
    assert computed == [4, 2]


def test_a_changed_setting_redoes_everything(extract, photos, net, computed):
    extract(photos, net | {"mean": [0.5]}, shard_rows=4)
    assert computed == [4, 4, 2]


def test_changed_code_redoes_everything(extract, photos, net, computed):
    Path("net.py").write_text(Path("net.py").read_text().replace("ReLU", "SiLU"))
    extract(photos, net, shard_rows=4)
    assert computed == [4, 4, 2]


@pytest.mark.parametrize("code", [ImageModel, averaged])
def test_a_change_to_calibrants_own_code_redoes_everything(
    extract, photos, net, computed, monkeypatch, code
):
    changed, digest = Path(inspect.getfile(code)), shards.digest
    monkeypatch.setattr(
        shards, "digest", lambda path: "changed" if changed.is_relative_to(path) else digest(path)
    )
    extract(photos, net, shard_rows=4)
    assert computed == [4, 4, 2]
