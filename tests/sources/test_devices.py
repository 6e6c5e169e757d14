"""The choice of a device. torch's probes are patched, so none of this needs a GPU."""

import warnings

import pytest
import torch
from pydantic import ValidationError

from calibrant.adapters.sources import devices
from calibrant.core.errors import CalibrantError, CalibrantWarning, ConfigError
from calibrant.engine.config.model import ComputeSettings

TOO_OLD = RuntimeError("The NVIDIA driver on your system is too old (found version 11040).")


def raising(error):
    def fail(*_):
        raise error

    return fail


def chosen(**compute):
    return str(devices.choose_device(ComputeSettings(**compute)))


@pytest.fixture
def two_gpus(monkeypatch):
    monkeypatch.setattr(torch.cuda, "init", lambda: None)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)


def test_an_old_driver_is_an_error_for_cuda_and_a_warning_for_auto(
    extract, photos, net, monkeypatch
):
    monkeypatch.setattr(torch.cuda, "init", raising(TOO_OLD))
    with pytest.raises(ConfigError, match=r"(?s)'cuda'.*too old \(found version 11040.*Install"):
        extract(photos, net, device="cuda")
    with pytest.warns(CalibrantWarning, match="runs on the CPU.*too old") as caught:
        extract(photos, net, shard_rows=3)
    assert (extract.result.device, len(caught)) == ("cpu", 1)


@pytest.mark.parametrize(
    "error",
    [
        RuntimeError("Found no NVIDIA driver on your system."),
        RuntimeError("No CUDA GPUs are available"),
        AssertionError("Torch not compiled with CUDA enabled"),
    ],
)
def test_with_no_gpu_auto_is_silent_and_cuda_gives_the_reason(monkeypatch, error):
    monkeypatch.setattr(torch.cuda, "init", raising(error))
    with warnings.catch_warnings(action="error"):
        assert chosen() == "cpu"
    with pytest.raises(ConfigError, match=str(error)):
        chosen(device="cuda:0")


def test_a_gpu_can_be_named(two_gpus):
    assert (chosen(), chosen(device="cuda"), chosen(device="cuda:1")) == ("cuda:0",) * 2 + (
        "cuda:1",
    )
    with pytest.raises(ConfigError, match=r"'cuda:2', but torch sees 2 GPU"):
        chosen(device="cuda:2")
    for name in ("gpu", "cuda:", "cuda:-1", "mps:0"):
        with pytest.raises(ValidationError, match="Choose from: auto, cpu, cuda"):
            ComputeSettings(device=name)


def test_mps_is_used_only_when_asked_for(monkeypatch):
    monkeypatch.setattr(torch.cuda, "init", raising(AssertionError("not compiled with CUDA")))
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    assert (chosen(), chosen(device="mps")) == ("cpu", "mps")
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    with pytest.raises(ConfigError, match="no Apple GPU"):
        chosen(device="mps")


@pytest.mark.skipif(not torch.backends.mps.is_available(), reason="needs an Apple GPU")
def test_mps_agrees_with_the_cpu(extract, photos, net):
    on_cpu, on_gpu = (extract(photos, net, device=device) for device in ("cpu", "mps"))
    assert extract.result.device == "mps"
    assert on_gpu.logits == pytest.approx(on_cpu.logits, abs=1e-4)
    first, again = (extract(photos, net | {"passes": 4}, device="mps") for _ in range(2))
    assert first.logits == pytest.approx(again.logits)


@pytest.mark.parametrize(
    ("error", "precision", "message"),
    [
        (torch.OutOfMemoryError(), "float32", "GB, and do not fit.*cuda:1.*precision: bf16"),
        (RuntimeError("CUDA error: out of memory"), "bf16", r"of cuda:1\. Stop other programs"),
        (RuntimeError("CUDA error: device is busy"), "float32", "GPU failed.*device is busy"),
    ],
)
def test_weights_that_do_not_reach_the_gpu_are_explained(
    extract, photos, net, two_gpus, monkeypatch, error, precision, message
):
    move = torch.nn.Module.to

    def to(network, *where, **how):
        is_gpu = where == (torch.device("cuda:1"),)
        return raising(error)() if is_gpu else move(network, *where, **how)

    monkeypatch.setattr(torch.nn.Module, "to", to)
    with pytest.raises(CalibrantError, match=message):
        extract(photos, net | {"precision": precision}, device="cuda:1")


def test_workers_take_the_gpus_that_they_see_in_turn(two_gpus, monkeypatch):
    groups = []

    def worker_number(group):
        groups.append(group)
        return groups.count(group) - 1

    def next_worker(visible, device="auto"):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
        return chosen(device=device, scheduler="tcp://scheduler:8786")

    monkeypatch.setattr(devices, "worker_number", worker_number)
    assert [next_worker(visible) for visible in ("0,1", "2,3", "0,1", "2,3", "0,1")] == [
        f"cuda:{index}" for index in (0, 0, 1, 1, 0)
    ]
    assert next_worker("0,1", "cuda:0") == "cuda:0"
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    assert next_worker("3", "cuda") == "cuda:0" and len(groups) == 5
