import io
import shutil
from pathlib import Path

import numpy as np
import PIL.Image
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_array_equal

from calibrant.adapters.sources.image_model import decode
from calibrant.core.errors import ConfigError, InputError


def encoded(image, kind="PNG", **options):
    buffer = io.BytesIO()
    image.save(buffer, kind, **options)
    return buffer.getvalue()


@pytest.fixture
def folder(pixels):
    for number, name in enumerate(["spam/a.png", "ham/deep/b.PNG", "loose.png", ".cache/c.png"]):
        Path("mail", name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(f"photos/{number}.png", Path("mail", name))
    Path("mail/spam/notes.txt").write_text("not an image")
    return {"path": "mail", "classes": ["spam", "eggs", "ham"]}


@pytest.mark.parametrize(
    ("image", "kind", "colour"),
    [
        (PIL.Image.new("L", (1, 1), 90), "PNG", (90, 90, 90)),
        (PIL.Image.new("RGBA", (1, 1), (10, 20, 30, 255)), "PNG", (10, 20, 30)),
        (PIL.Image.new("RGBA", (1, 1), (10, 20, 30, 0)), "PNG", (255, 255, 255)),
        (PIL.Image.new("CMYK", (1, 1), (0, 255, 255, 0)), "TIFF", (255, 0, 0)),
        (PIL.Image.new("I;16", (1, 1), 0x4000), "PNG", (64, 64, 64)),
    ],
)
def test_every_mode_becomes_the_colour_that_it_shows(image, kind, colour):
    assert decode(encoded(image, kind), "RGB").getpixel((0, 0)) == colour


def test_exif_rotation_is_applied(pixels):
    exif = PIL.Image.Exif()
    exif[0x0112] = 6
    upright = decode(encoded(PIL.Image.fromarray(pixels[0]), exif=exif), "RGB")
    assert_array_equal(upright, np.rot90(pixels[0], -1))


def test_bytes_paths_and_hugging_face_pairs_give_the_same_logits(extract, photos, net):
    expected = extract(photos, net).logits
    content = [Path(f"photos/{n}.png").read_bytes() for n in range(10)]
    pairs = [{"bytes": content[n] if n % 2 else None, "path": f"photos/{n}.png"} for n in range(10)]
    pq.write_table(pa.table({"image": content, "pair": pairs}), "images.parquet")
    for column in (None, "pair"):
        rows = extract({"path": "images.parquet"}, net | {"input": column})
        assert_array_equal(rows.logits, expected)


def test_subfolders_are_matched_by_name(extract, folder, net):
    rows = extract(folder, net)
    labels = dict(zip(rows.ids.tolist(), rows.labels.tolist(), strict=True))
    assert labels == {"ham/deep/b.PNG": 2, "loose.png": -1, "spam/a.png": 0}


def test_subfolders_are_never_matched_by_sort_order(extract, folder, net):
    with pytest.raises(InputError, match=r"mail/ham: .*data\.classes"):
        extract({"path": "mail"}, net)


def test_a_list_of_the_wrong_length_is_refused(extract, folder, net):
    with pytest.raises(ConfigError, match="lists 2 classes, but the model has 3"):
        extract(folder | {"classes": ["spam", "ham"]}, net)


def test_an_unreadable_image_in_a_folder_is_named(extract, folder, net):
    Path("mail/spam/cut.png").write_bytes(Path("photos/0.png").read_bytes()[:120])
    with pytest.raises(InputError, match=r"^mail/spam/cut\.png: the image cannot be read"):
        extract(folder, net)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (Path.unlink, r"line 7.*no file photos/5\.png"),
        (lambda path: path.write_text("<html>"), r"line 7 \(photos/5\.png\).*unknown format"),
        (PIL.Image.new("RGB", (9, 9)).save, r"line 7.*model\.image_size"),
    ],
)
def test_a_bad_image_in_a_table_is_named(extract, photos, net, spoil, message):
    spoil(Path("photos/5.png"))
    with pytest.raises(InputError, match=message):
        extract(photos, net, shard_rows=4)


def test_annotations_stay_with_their_rows_across_parts_and_shards(extract, pixels, own_model):
    Path("parts").mkdir()
    for part, numbers in enumerate([range(7), range(7, 10)]):
        columns = {"image": [f"../photos/{n}.png" for n in numbers], "site": list(numbers)}
        pq.write_table(pa.table(columns), f"parts/{part}.parquet")
    data = {"path": "parts", "segments": ["site"]}
    rows = extract(data, own_model("x[:, :, 0, 0] * 255"), shard_rows=3)
    assert_array_equal(rows.logits.round(), pixels[rows.segments["site"].astype(int), 0, 0])
    assert len(rows) == 10
