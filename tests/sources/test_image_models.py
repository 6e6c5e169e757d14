import runpy
from pathlib import Path

import numpy as np
import PIL.Image
import pytest
import safetensors.torch
import torch
from numpy.testing import assert_allclose, assert_array_equal
from torch import nn

from calibrant.adapters.sources.image_model import accelerated
from calibrant.adapters.sources.network import Runner
from calibrant.core.errors import CalibrantError, CalibrantWarning, ConfigError, InputError
from calibrant.engine.config.model import ModelSettings

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


@pytest.fixture
def network(net):
    return runpy.run_path("net.py")["build"]().eval().requires_grad_(False)


@pytest.fixture
def images(pixels):
    return torch.from_numpy(pixels).permute(0, 3, 1, 2) / 255


def transformed(transform):
    return torch.stack([transform(PIL.Image.open(f"photos/{n}.png")) for n in range(10)])


def test_a_model_in_training_mode_gives_its_evaluation_logits(
    extract, photos, net, network, images
):
    rows = extract(photos, net, batch_size=3, shard_rows=4, device="cpu")
    assert_allclose(rows.logits, network(images), atol=1e-5)
    assert_allclose(rows.features, network[:-1](images), atol=1e-5)
    assert rows.ids.tolist() == [f"{n}.png" for n in range(10)]
    assert rows.labels.tolist() == [n % 3 for n in range(10)]
    assert rows.schema.classes == ("0", "1", "2")
    assert vars(extract.result) == {
        "rows": 10,
        "unlabelled": 0,
        "device": "cpu",
    }
    first = Path("rows.parquet").read_bytes()
    extract(photos, net, batch_size=3, shard_rows=4, device="cpu")
    assert Path("rows.parquet").read_bytes() == first


@pytest.mark.parametrize(("layer", "depth"), [("conv", 1), ("norm", 2), ("pool", 4)])
def test_a_named_layer_is_pooled_as_it_was(extract, photos, net, network, images, layer, depth):
    expected = network[:depth](images).reshape(10, 4, -1).mean(2)
    assert_allclose(extract(photos, net | {"layer": layer}).features, expected, atol=1e-5)


def test_one_output_is_a_margin_and_no_layer_keeps_no_features(extract, pixels, own_model, images):
    Path("photos/labels.csv").write_text("path\n" + "".join(f"{n}.png\n" for n in range(10)))
    model = own_model("x.mean((1, 2, 3)).squeeze()")
    rows = extract({"path": "photos/labels.csv"}, model, batch_size=3)
    assert_allclose(rows.logits, np.c_[np.zeros(10), images.mean((1, 2, 3))], atol=1e-6)
    assert extract.result.unlabelled == 10


def test_preprocessing_is_torchvisions(extract, photos, net, network):
    from torchvision import transforms as t

    mean, std = [0.1, 0.2, 0.3], [0.5]
    recipe = t.Compose([t.Resize(6), t.CenterCrop(4), t.ToTensor(), t.Normalize(mean, std)])
    rows = extract(photos, net | {"image_size": 6, "image_crop": 4, "mean": mean, "std": std})
    assert_allclose(rows.logits, network(transformed(recipe)), atol=1e-5)


def test_a_transform_replaces_the_preprocessing(extract, photos, net, network):
    Path("prepare.py").write_text("import torch\ndef blank(image): return torch.ones(3, 5, 5)\n")
    rows = extract(photos, net | {"transform": "prepare.py:blank"})
    assert_allclose(rows.logits, network(torch.ones(10, 3, 5, 5)), atol=1e-5)


@pytest.mark.parametrize("name", ["weights.safetensors", "checkpoint.pt"])
def test_weights_are_loaded(extract, photos, net, network, images, name):
    network.head.bias += 5
    safetensors.torch.save_file(network.state_dict(), "weights.safetensors")
    wrapped = {f"module.{key}": value for key, value in network.state_dict().items()}
    torch.save({"epoch": 3, "state_dict": wrapped}, "checkpoint.pt")
    assert_allclose(extract(photos, net | {"weights": name}).logits, network(images), atol=1e-5)


def test_unusable_weights_are_refused(extract, photos, net, network):
    torch.save(network, "pickled.pt")
    with pytest.raises(InputError, match="A pickled model is never loaded"):
        extract(photos, net | {"weights": "pickled.pt"})
    torch.save(network[:-1].state_dict(), "headless.pt")
    with pytest.raises(InputError, match=r"do not fit.*head\.weight"):
        extract(photos, net | {"weights": "headless.pt"})


def test_a_class_with_no_weights_gives_a_warning(extract, photos, own_model):
    with pytest.warns(CalibrantWarning, match="may be untrained"):
        extract(photos, own_model("x.mean((2, 3))") | {"name": "own.py:Own"})


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"layer": "pol"}, "Did you mean 'pool'"),
        ({"name": "net.py:biuld"}, "Did you mean 'build'"),
        ({"name": "builtins.py:dict"}, "was not found"),
        ({"name": "collections:OrderedDict"}, "returned a OrderedDict"),
        ({"name": "torch.nn:Linear"}, "takes no arguments"),
        ({"image_mode": "L"}, r"shape \(10, 1, 8, 8\)"),
        ({"kind": "timm", "name": "resnet18x"}, "Did you mean 'resnet18"),
        ({"kind": "torchvision", "name": "resnet18.V9"}, "IMAGENET1K_V1"),
    ],
)
def test_a_wrong_setting_is_explained(extract, photos, net, settings, message):
    with pytest.raises(ConfigError, match=message):
        extract(photos, net | settings)


def test_an_output_that_is_not_logits_is_refused(extract, photos, own_model):
    with pytest.raises(ConfigError, match=r"returned shape \(10, 3, 8, 8\)"):
        extract(photos, own_model("x"))


def test_nan_logits_name_the_row(extract, photos, own_model):
    PIL.Image.new("RGB", (8, 8)).save("photos/6.png")
    with pytest.raises(InputError, match=r"line 8 \(photos/6\.png\).*NaN"):
        extract(photos, own_model("x.mean((2, 3)) / x.mean((2, 3))"), shard_rows=4)
    assert not Path("rows.parquet").exists()


def test_reduced_precision_is_recorded_and_stored_as_float32(extract, photos, net, network, images):
    rows = extract(photos, net | {"precision": "bf16"})
    assert (rows.schema.precision, rows.logits.dtype) == ("bf16", np.float32)
    assert 1e-5 < np.abs(rows.logits - network(images).numpy()).max() < 0.1


def test_batches_shrink_when_memory_runs_out(extract, photos, own_model, images):
    fail = "exec('raise torch.OutOfMemoryError()')"
    rows = extract(photos, own_model(f"x.mean((2, 3)) if len(x) < 3 else {fail}"), batch_size=8)
    assert_allclose(rows.logits, images.mean((2, 3)), atol=1e-6)
    with pytest.raises(CalibrantError, match="memory on a single row"):
        extract(photos, own_model(fail))


def test_batch_norm_is_folded_unless_that_changes_the_output(network, images):
    class Reuses(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv, self.norm = network.conv, network.norm

        def forward(self, x):
            raw = self.conv(x)
            return (self.norm(raw) + raw).mean((2, 3))

    class Views(Reuses):
        def forward(self, x):
            return self.conv(x).view(len(x), -1)

    assert isinstance(accelerated(network, images[:1], None).norm, nn.Identity)
    for awkward in (Reuses(), Views()):
        assert accelerated(awkward, images[:1], None) is awkward


def test_a_fine_tuned_timm_model_uses_its_own_preprocessing(extract, photos):
    import timm

    network = timm.create_model("test_resnet", num_classes=3).eval().requires_grad_(False)
    torch.save(network.state_dict(), "tuned.pt")
    rows = extract(photos, {"kind": "timm", "name": "test_resnet", "weights": "tuned.pt"})
    batch = transformed(timm.data.create_transform(**timm.data.resolve_model_data_config(network)))
    assert_allclose(rows.logits, network(batch), atol=1e-4)
    pooled = network.forward_head(network.forward_features(batch), pre_logits=True)
    assert_allclose(rows.features, pooled, atol=1e-4)


def test_imagenet_classes_take_the_form_of_the_labels(extract, pixels):
    import timm

    timm.models.save_for_hf(timm.create_model("test_resnet"), "saved", safe_serialization=True)
    for label, first in (("goldfish", "tench"), ("n01443537", "n01440764"), ("1", "tench")):
        Path("one.csv").write_text(f"path,label\nphotos/0.png,{label}\n")
        rows = extract({"path": "one.csv"}, {"kind": "timm", "name": "saved"})
        assert (rows.labels[0], rows.schema.classes[0]) == (1, first)
        assert len(set(rows.schema.classes)) == 1000


def test_a_fine_tuned_torchvision_model_uses_its_own_preprocessing(extract, photos):
    from torchvision import models

    network = models.squeezenet1_1(num_classes=3).eval().requires_grad_(False)
    torch.save(network.state_dict(), "tuned.pt")
    rows = extract(photos, {"kind": "torchvision", "name": "squeezenet1_1", "weights": "tuned.pt"})
    batch = transformed(models.SqueezeNet1_1_Weights.DEFAULT.transforms())[:2]
    assert_allclose(rows.logits[:2], network(batch), atol=1e-4)
    assert rows.features.shape == (10, 512)


@needs_cuda
@pytest.mark.parametrize(("precision", "error"), [("float32", 1e-4), ("bf16", 0.1), ("fp16", 0.02)])
def test_cuda_agrees_with_the_cpu(extract, photos, net, precision, error):
    on_cpu = extract(photos, net, device="cpu")
    on_gpu = extract(photos, net | {"precision": precision}, batch_size=3)
    assert extract.result.device == "cuda"
    assert_array_equal(on_gpu.ids, on_cpu.ids)
    assert_allclose(on_gpu.logits, on_cpu.logits, atol=error)
    assert_allclose(on_gpu.features, on_cpu.features, atol=error)


def test_passes_with_dropout_average_as_torchs_own_do(extract, photos, net, network, images):
    rows = extract(photos, net | {"passes": 3000})
    network.dropout.train()  # and batch norm stays as it was
    each = network[3:](network[:3](images).mean((2, 3), True).repeat(3000, 1, 1, 1))
    each = each.softmax(1).reshape(3000, 10, 3)
    assert_allclose(torch.tensor(rows.logits).softmax(1), each.mean(0), atol=0.025)
    spread = torch.special.entr(each.mean(0)).sum(1) - torch.special.entr(each).sum(2).mean(0)
    assert_allclose(rows.features[:, -1], spread, rtol=0.15)
    assert (rows.features.shape, rows.schema.reading.members) == ((10, 5), 3000)


def test_passes_depend_only_on_the_seed(extract, photos, own_model):
    model = own_model("torch.nn.functional.dropout(x.mean((2, 3)), training=self.training)")
    first = extract(photos, model | {"passes": 4})
    assert first.schema.feature_names == ("disagreement",)
    again = extract(photos, model | {"passes": 4}, batch_size=2, shard_rows=3)
    assert_array_equal(again.logits, first.logits)
    assert not np.allclose(extract(photos, model | {"passes": 4, "seed": 1}).logits, first.logits)
    with pytest.raises(ConfigError, match="has no dropout"):
        extract(photos, own_model("x.mean((2, 3))") | {"passes": 4})


@pytest.mark.parametrize(
    ("name", "has_heads"),
    [
        ("googlenet", True),
        pytest.param("googlenet", False, marks=pytest.mark.release),
        pytest.param("inception_v3", True, marks=pytest.mark.release),
        pytest.param("inception_v3", False, marks=pytest.mark.release),
    ],
)
def test_fine_tuned_inceptions_give_their_own_logits(extract, photos, name, has_heads):
    from torchvision import models

    network = models.get_model(name, transform_input=True, aux_logits=has_heads, init_weights=False)
    network.fc = nn.Linear(network.fc.in_features, 3)
    inputs = transformed(models.get_model_weights(name).DEFAULT.transforms())[:2]
    for norm in (layer for layer in network.modules() if isinstance(layer, nn.BatchNorm2d)):
        norm.momentum = 1.0
    network.requires_grad_(False)(inputs)  # so that the input still shows at the end
    torch.save(network.eval().state_dict(), "tuned.pt")
    Path(photos["path"]).write_text("path\n0.png\n1.png\n")
    with pytest.warns(CalibrantWarning, match="transform_input"):
        rows = extract(photos, {"kind": "torchvision", "name": name, "weights": "tuned.pt"})
    assert_allclose(rows.logits, network(inputs), atol=2e-3)


def test_a_network_that_views_a_whole_batch_runs(extract, photos, images):
    Path("views.py").write_text(
        "import torch\n"
        "class Views(torch.nn.Conv2d):\n"
        "    def forward(self, x):\n"
        "        return super().forward(x).view(-1, 36).mean(1).view(-1, 3)\n"
        "def build():\n"
        "    torch.manual_seed(0)\n"
        "    return Views(3, 3, 3)\n"
    )
    rows = extract(photos, {"kind": "torch", "name": "views.py:build", "layer": None})
    assert_allclose(
        rows.logits, runpy.run_path("views.py")["build"]()(images.contiguous()).detach(), atol=1e-5
    )


def test_one_tokens_features_do_not_keep_the_rest_alive():
    class FirstToken(nn.Module):
        def forward(self, tokens):
            return tokens[:, 0]

    network, settings = nn.Sequential(FirstToken(), nn.Linear(4, 2)), ModelSettings()
    _, features = Runner(network, settings, torch.device("cpu"), 2)._forward(
        torch.ones(2, 99, 4), 2
    )
    assert features.untyped_storage().nbytes() == 2 * 4 * 4


def test_a_gpus_own_faults_are_not_blamed_on_the_images(extract, photos, own_model, images):
    def failing(text):
        return f"exec('raise RuntimeError(\"CUDA error: {text}\")')"

    fail = failing("CUBLAS_STATUS_ALLOC_FAILED when calling cublasCreate")
    rows = extract(photos, own_model(f"x.mean((2, 3)) if len(x) < 3 else {fail}"), batch_size=8)
    assert_allclose(rows.logits, images.mean((2, 3)), atol=1e-6)
    with pytest.raises(CalibrantError, match="may not support the card"):
        extract(photos, own_model(failing("no kernel image is available")))
