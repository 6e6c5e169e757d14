"""Choosing the device that a network runs on, and saying why a GPU cannot be used."""

import os
import re
import socket

import torch

from ...core.errors import ConfigError, warn
from ...engine.config.model import ComputeSettings
from ..system.compute import worker_number

_NO_GPU = re.compile(r"Found no NVIDIA driver|No \w+ GPUs are available|not compiled with CUDA")


def choose_device(compute: ComputeSettings) -> torch.device:
    """The device that the settings ask for. A CUDA device always has its index."""
    if compute.device == "cpu":
        return torch.device("cpu")
    if compute.device == "mps":
        return _mps()
    if (fault := _cuda_fault()) is None:
        torch.backends.cudnn.allow_tf32 = False  # TF32 keeps only ten bits of mantissa
        return torch.device("cuda", _cuda_index(compute))
    problem = f"torch {torch.__version__} cannot use CUDA on {socket.gethostname()}: {fault}\n"
    remedy = "Install a driver and a build of torch that suit each other, or set compute.device"
    if compute.device != "auto":
        raise ConfigError(f"compute.device is {compute.device!r}, but {problem}{remedy} to 'cpu'.")
    if not _NO_GPU.search(fault):
        warn(f"The model runs on the CPU, since {problem}{remedy} to 'cpu'.")
    return torch.device("cpu")


def _cuda_fault() -> str | None:
    """Why CUDA does not start, if it does not.

    `is_available` gives the reason only as a warning, once in a process, and with
    PYTORCH_NVML_BASED_CUDA_CHECK it does not try the driver at all. `init` raises it every time.
    """
    try:
        torch.cuda.init()
    except (RuntimeError, AssertionError, torch.cuda.DeferredCudaCallError) as error:
        return str(error).partition("\n")[0]
    return None


def _cuda_index(compute: ComputeSettings) -> int:
    """The GPU that is named, or else one for each Dask worker in turn."""
    count, host = torch.cuda.device_count(), socket.gethostname()
    if named := compute.device.partition(":")[2]:
        if int(named) >= count:
            raise ConfigError(
                f"compute.device is {compute.device!r}, but torch sees {count} GPU(s) on {host}, "
                "numbered from 0. Name one of those, or check CUDA_VISIBLE_DEVICES."
            )
        return int(named)
    if compute.scheduler and count > 1:
        return worker_number(f"{host} {os.environ.get('CUDA_VISIBLE_DEVICES')}") % count
    return torch.cuda.current_device()


def _mps() -> torch.device:
    if not torch.backends.mps.is_available():
        raise ConfigError(
            f"compute.device is 'mps', but torch finds no Apple GPU on {socket.gethostname()}. It "
            "needs a recent macOS and a build of torch with MPS. Set it to 'auto' or 'cpu'."
        )
    return torch.device("mps")
