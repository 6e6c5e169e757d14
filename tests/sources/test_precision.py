import pytest
import torch
from torch import nn

from calibrant.adapters.sources.network import Runner
from calibrant.engine.config.model import ModelSettings

IMAGES = torch.rand(4, 3, 8, 8, generator=torch.Generator().manual_seed(0))


def runner(network, precision):
    settings = ModelSettings(kind="torch", name="net.py:build", precision=precision)
    return Runner(network, settings, torch.device("cpu"), 4)


@pytest.mark.parametrize(("name", "dtype"), [("bf16", torch.bfloat16), ("fp16", torch.float16)])
def test_half_weights_give_autocasts_logits_and_leave_the_original_alone(name, dtype):
    layers = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Flatten(), nn.Linear(144, 3)
    network = nn.Sequential(*layers).eval().requires_grad_(False)
    network[1].running_var.fill_(1e5)  # beyond the range of fp16
    halved = runner(network, name)
    outputs = halved.run(range(4), lambda rows: IMAGES[rows])
    with torch.autocast("cpu", dtype):
        assert outputs.logits.tolist() == network(IMAGES).tolist()
    assert outputs.logits.dtype == outputs.features.dtype == "float32"
    types = [halved._network[at].weight.dtype for at in (0, 1, 3)]
    assert types == [dtype, torch.float32, dtype]
    assert {weight.dtype for weight in network.parameters()} == {torch.float32}


def test_a_layer_that_switches_autocast_off_still_runs():
    class ExactHead(nn.Sequential):
        def forward(self, images):
            with torch.autocast("cpu", enabled=False):
                return super().forward(images.float())

    network = ExactHead(nn.Flatten(), nn.Linear(192, 3)).requires_grad_(False)
    outputs = runner(network, "bf16").run(range(4), lambda rows: IMAGES[rows])
    assert outputs.logits == pytest.approx(network(IMAGES).numpy(), abs=0.01)
