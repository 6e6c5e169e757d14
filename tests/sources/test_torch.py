"""A PyTorch module in, and a calibrated one out."""

import numpy as np
import onnxruntime
import pytest
import safetensors.torch
import torch
import transformers
from numpy.testing import assert_allclose, assert_array_equal
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import calibrant
from calibrant import ConfigError, InputError
from calibrant.torch import CalibratedModule, calibrate
from tests.synthetic import tagged

pytestmark = pytest.mark.filterwarnings("ignore::calibrant.CalibrantWarning")

QUICK = {"methods": ["temperature"], "score": "lac", "tune": False, "folds": 2}
X = 8 * torch.randn(1600, 6, generator=torch.Generator().manual_seed(0))


def network(classes=3, seed=0):
    torch.manual_seed(seed)
    layers = nn.Linear(6, 12), nn.BatchNorm1d(12), nn.ReLU(), nn.Dropout(), nn.Linear(12, classes)
    return nn.Sequential(*layers).eval()


def drawn(logits):
    """Labels for which these logits are twice too large."""
    torch.manual_seed(1)
    return torch.distributions.Categorical(logits=logits / 2).sample()


def uneven(model):
    """Labels whose miscalibration depends on the features, so that trees and clusters matter."""
    feature = model[:-1](X)[:, :1]
    return drawn(model(X) * torch.where(feature > feature.median(), 4, 0.2))


def loader(*tensors):
    return DataLoader(TensorDataset(*tensors), batch_size=533)


Y = drawn(network()(X))


def run_onnx(path, **inputs):
    session = onnxruntime.InferenceSession(path)
    values = session.run(None, {name: one.numpy() for name, one in inputs.items()})
    return dict(zip((one.name for one in session.get_outputs()), values, strict=True))


def test_the_module_the_bundle_and_every_export_agree(tmp_path):
    model = network()
    module = calibrate(
        model, loader(X, uneven(model)), layer="auto", **QUICK | {"methods": ["boosted"]}
    )
    assert module.bundle.needs_features
    with torch.no_grad():
        expected = module.bundle.predict(model(X).numpy(), model[:-1](X).numpy())
        rows = {"inputs": ({0: torch.export.Dim("rows", max=10**6)},)}
        exported = torch.export.export(module, (X[:5],), dynamic_shapes=rows, strict=False).module()
        for one in module, exported:
            assert_allclose(one(X).softmax(-1), expected.probabilities, atol=1e-5)
    assert_array_equal(module.predict(X).sets, expected.sets)
    module.export_onnx(tmp_path / "a.onnx", X[:2])
    found = run_onnx(tmp_path / "a.onnx", input=X)
    assert_allclose(found["probabilities"], expected.probabilities, atol=1e-4)

    safetensors.torch.save_file(module.state_dict(), tmp_path / "a.safetensors")
    again = CalibratedModule(network(seed=5))
    again.load_state_dict(safetensors.torch.load_file(tmp_path / "a.safetensors"))
    assert torch.equal(again(X), module(X))
    assert module.to("meta")(X.to("meta")).device.type == "meta"


def test_the_model_is_left_as_it_was_and_runs_in_evaluation_mode(tmp_path):
    model = network().train()
    model[1].eval()
    before = {name: value.clone() for name, value in model.state_dict().items()}
    module = calibrate(model, loader(X, Y), layer="2", **QUICK)
    assert_allclose(
        module(X).detach().softmax(-1), (network()(X) / 2).detach().softmax(-1), atol=0.06
    )
    module.export_onnx(tmp_path / "a.onnx", X[:2])
    found = run_onnx(tmp_path / "a.onnx", input=X)["probabilities"]
    assert_allclose(found, module.predict(X).probabilities, atol=1e-4)
    assert [layer.training for layer in model] == [True, False, True, True, True]
    assert all(torch.equal(value, before[name]) for name, value in model.state_dict().items())
    assert not any(layer._forward_hooks for layer in model)


@pytest.mark.parametrize(
    "batches",
    [
        [(X, nn.functional.one_hot(Y).float())],
        [{"image": X, "label": Y[:, None]}],
        [({"input": X, "index": Y}, Y), (X + 1, torch.full_like(Y, -100))],
    ],
)
def test_the_usual_batches_give_the_same_fit(batches):
    expected = calibrant.fit(network()(X).detach().numpy(), Y.numpy(), **QUICK)
    found = calibrate(network(), batches, **QUICK)
    assert_allclose(found.predict(X).confidence, expected.predict(network()(X).detach()).confidence)


def test_one_margin_stays_one_margin():
    model = nn.Sequential(network(1), nn.Flatten(0))
    labels = drawn(torch.stack([0 * model(X), model(X)], dim=1)).float()
    module = calibrate(model, loader(X, labels), **QUICK)
    assert_allclose(module(X).detach().sigmoid(), module.predict(X).probabilities[:, 1], atol=1e-6)


def test_a_hugging_face_tagger_counts_sequences_and_skips_padding(tmp_path):
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "num_attention_heads": 1, "num_hidden_layers": 1, "vocab_size": 50}
    config = transformers.BertConfig(
        intermediate_size=8, num_labels=3, initializer_range=1.0, **sizes
    )
    model = transformers.BertForTokenClassification(config).eval()
    tokens, mask = torch.randint(50, (1200, 6)), (torch.arange(6) < 4).long().expand(1200, 6)
    inputs = {"input_ids": tokens, "attention_mask": mask}
    logits = model(**inputs).logits.detach()
    labels = drawn(logits)
    module = calibrate(model, [inputs | {"labels": labels * mask}], **QUICK)
    kept, groups = (logits[:, :4].flatten(0, 1), labels[:, :4].flatten()), np.arange(4800) // 4
    expected = calibrant.fit(*kept, groups=groups, **QUICK).predict(logits.flatten(0, 1))
    found = module(**inputs).detach().softmax(-1)
    assert_allclose(found, expected.probabilities.reshape(1200, 6, 3), atol=1e-5)
    module.export_onnx(tmp_path / "a.onnx", {name: one[:2, :5] for name, one in inputs.items()})
    found = run_onnx(
        tmp_path / "a.onnx", **{name: one.contiguous() for name, one in inputs.items()}
    )
    assert_allclose(found["probabilities"], expected.probabilities, atol=1e-4)
    with pytest.raises(InputError, match="Shift the labels"):
        calibrate(model, [inputs | {"labels": tokens}])


@pytest.mark.parametrize(
    ("batches", "told"),
    [
        ([X], "no labels"),
        ([], "no labelled row"),
        ([{"x": X}], "under exactly one of"),
        ([(X, torch.ones(1600, 3))], "not one-hot"),
        ([(X, Y[:5])], "labels have shape"),
        ([(X, Y / 2)], "not whole numbers"),
    ],
)
def test_batches_that_cannot_be_read_are_told(batches, told):
    with pytest.raises(InputError, match=told):
        calibrate(network(), batches)


def test_a_value_for_each_row_is_refused_since_a_loader_may_shuffle():
    with pytest.raises(ConfigError, match="takes no 'sample_weight'"):
        calibrate(network(), loader(X, Y), sample_weight=np.ones(1600))


def test_a_bundle_exports_itself(tmp_path):
    logits = network()(X).detach()
    bundle = calibrant.fit(logits, Y, **QUICK)
    bundle.export_onnx(tmp_path / "a.onnx")
    assert_array_equal(
        run_onnx(tmp_path / "a.onnx", logits=logits)["sets"], bundle.predict(logits).sets
    )


def test_a_sigmoid_head_agrees_with_its_bundle_and_its_onnx_file(tmp_path):
    logits, marks, chances = map(torch.as_tensor, tagged(3000))
    marks[::3, 1] = -100
    loader = DataLoader(TensorDataset(logits.float(), marks.float()), 500)
    with pytest.raises(calibrant.InputError, match="task="):
        calibrate(nn.Identity(), loader)
    module = calibrate(nn.Identity(), loader, task="multilabel", min_recall={0: 0.9})
    answer = module.predict(some := logits[:200].float())
    assert np.abs(answer.probabilities - chances[:200].numpy()).mean() < 0.02
    assert_allclose(module(some).sigmoid(), answer.probabilities, atol=1e-5)
    module.export_onnx(path := tmp_path / "model.onnx", some[:2])
    session = onnxruntime.InferenceSession(path)
    probabilities, label = session.run(["probabilities", "label"], {"input": some.numpy()})
    assert_allclose(probabilities, answer.probabilities, atol=1e-5)
    assert (label == answer.label).all()
