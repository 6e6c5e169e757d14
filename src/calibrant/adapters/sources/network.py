"""Running a torch network over a shard in batches, with a layer's activations and MC dropout."""

import hashlib
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from threading import get_ident
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from ...core.errors import CalibrantError, ConfigError, unknown_name
from ...core.inputs.score_kinds import averaged, with_disagreement
from ...core.numerics import Array
from ...engine.config.model import ModelSettings
from .model import Outputs, as_logits
from .precision import HALF_TYPES, with_half_weights

AUTO = "auto"

_DROPOUTS = {
    functional.dropout,
    functional.dropout1d,
    functional.dropout2d,
    functional.dropout3d,
    functional.alpha_dropout,
    functional.feature_alpha_dropout,
}

Batch = Tensor | dict[str, Tensor]
"""A network's one argument, or its keyword arguments."""

# Only torch's own allocator raises OutOfMemoryError.
_NO_MEMORY = re.compile(r"_ALLOC(ATION)?_FAILED|out of memory|can't allocate memory")
_GPU_FAULT = re.compile(
    r"CUDA error(?!: device-side assert)|CU(BLAS|DNN)_STATUS|cuDNN error|\bMPS\b"
)


def weights_digest(network: nn.Module) -> str:
    """Hash the weights as loaded, wherever they came from."""
    total = hashlib.sha256()
    for tensor in (*network.parameters(), *network.buffers()):
        total.update(tensor.detach().cpu().reshape(-1).view(torch.uint8).numpy().data)
    return total.hexdigest()


class Runner:
    """Runs a network in evaluation mode, and gathers its logits and features.

    The GPU is synchronised only at the end of a shard, so the next batch is prepared and copied
    while the previous one is computed.
    """

    def __init__(
        self, network: nn.Module, settings: ModelSettings, device: torch.device, batch_size: int
    ) -> None:
        self._settings, self._device, self._batch_size = settings, device, batch_size
        self._dtype = HALF_TYPES.get(settings.precision)
        self._network = with_half_weights(network, self._dtype) if self._dtype else network
        self._move_to_device()
        self._hook = None if settings.layer is None else FeatureHook(self._network, settings.layer)
        self._copies = torch.cuda.Stream(device) if device.type == "cuda" else None

    def _move_to_device(self) -> None:
        try:
            self._network.to(self._device).eval()
        except RuntimeError as error:
            if not (isinstance(error, torch.OutOfMemoryError) or _NO_MEMORY.search(str(error))):
                raise self._gpu_fault(error) from error
            size = sum(weight.nbytes for weight in self._network.parameters()) / 1e9
            halve = "" if self._dtype else "Set model.precision: bf16 to halve them. "
            raise CalibrantError(
                f"The weights of {self._settings.name} take {size:.3g} GB, and do not fit in the "
                f"free memory of {self._device}. {halve}Stop other programs that use it, or set "
                "compute.device to a larger GPU or to cpu."
            ) from error

    def _gpu_fault(self, error: Exception) -> CalibrantError:
        return CalibrantError(
            f"The GPU failed to run {self._settings.name}: {error}\nThis build of torch may not "
            "support the card or its driver. Install one that does, or set compute.device: cpu."
        )

    @torch.inference_mode()
    def run(self, rows: Sequence[int], prepare: Callable[[Sequence[int]], Batch]) -> Outputs:
        """Run on the batches that `prepare` makes of these row numbers, in the order given."""
        run = self._run_with_dropout if self._settings.passes > 1 else self._run_in_batches
        # Each thread has its own current GPU, which streams and seeds follow.
        with torch.cuda.device(self._device) if self._device.type == "cuda" else nullcontext():
            return run(rows, prepare)

    def _run_in_batches(
        self, rows: Sequence[int], prepare: Callable[[Sequence[int]], Batch]
    ) -> Outputs:
        results = []
        done = 0
        while done < len(rows):
            batch_rows = rows[done : done + self._batch_size]
            try:
                results.append(self._forward(prepare(batch_rows), len(batch_rows)))
                done += len(batch_rows)
            except torch.OutOfMemoryError as error:
                self._halve_batches(len(batch_rows), error)
        logits, *features = _gathered(results)
        return Outputs(as_logits(logits), *features)

    def _run_with_dropout(
        self, rows: Sequence[int], prepare: Callable[[Sequence[int]], Batch]
    ) -> Outputs:
        results = [self._passes(prepare([row])) for row in rows]
        logits, *features = _gathered(results)
        members = as_logits(logits).reshape(len(rows), self._settings.passes, -1)
        mean, disagreement = averaged(members)
        return Outputs(mean, with_disagreement(next(iter(features), None), disagreement))

    def _passes(self, row: Batch) -> tuple[Tensor, ...]:
        """The logits of every pass and the mean features, from one batch of copies of a row."""
        count, named = self._settings.passes, {"": row} if isinstance(row, Tensor) else row
        copies = {name: torch.cat([tensor] * count) for name, tensor in named.items()}
        try:
            with _mc_dropout(named.values(), self._settings.seed, self._device) as dropout:
                logits, *features = self._forward(copies.get("", copies), count)
        except torch.OutOfMemoryError as error:
            raise CalibrantError(
                f"The model runs out of {self._device.type} memory on {count} passes. Lower "
                "model.passes."
            ) from error
        if not dropout.was_used:
            raise ConfigError(
                f"model.passes is {count}, but {self._settings.name} has no dropout, so every pass "
                "would be the same. Remove model.passes."
            )
        return logits, *(each.mean(dim=0, keepdim=True) for each in features)

    def _halve_batches(self, failed_size: int, error: Exception) -> None:
        if failed_size == 1:
            raise CalibrantError(
                f"The model runs out of {self._device.type} memory on a single row. Try "
                "model.precision: bf16, smaller inputs or compute.device: cpu."
            ) from error
        self._batch_size = failed_size // 2

    def _forward(self, batch: Batch, rows: int) -> tuple[Tensor, ...]:
        mask = None
        with torch.autocast(self._device.type, self._dtype, enabled=self._dtype is not None):
            if isinstance(batch, Tensor):
                output = self._call(self._upload(batch))
            else:
                arguments = {name: self._upload(tensor) for name, tensor in batch.items()}
                output, mask = self._call(**arguments), arguments.get("attention_mask")
        logits = self._logits(output, rows)
        kept = (logits,) if self._hook is None else (logits, self._hook.take(rows, mask))
        return tuple(map(torch.clone, kept))  # a view of one token would keep them all alive

    def _upload(self, tensor: Tensor) -> Tensor:
        if self._copies is None:
            return tensor.to(self._device)
        with torch.cuda.stream(self._copies):
            uploaded = tensor.pin_memory().to(self._device, non_blocking=True)
        torch.cuda.current_stream().wait_stream(self._copies)
        uploaded.record_stream(torch.cuda.current_stream())
        return uploaded

    def _call(self, *tensors: Tensor, **named: Tensor) -> Any:
        try:
            return self._network(*tensors, **named)
        except (torch.OutOfMemoryError, CalibrantError):
            raise
        except (RuntimeError, AssertionError, IndexError, ValueError) as error:
            if _NO_MEMORY.search(str(error)):
                raise torch.OutOfMemoryError(str(error)) from error
            if _GPU_FAULT.search(str(error)):
                raise self._gpu_fault(error) from error
            shape = tuple((*tensors, *named.values())[0].shape)
            suspects = "model.max_length" if named else "model.image_mode and the image size"
            raise ConfigError(
                f"{self._settings.name} failed on a batch of shape {shape}: {error}\n"
                f"Check {suspects} against what the model was trained on."
            ) from error

    def _logits(self, output: Any, rows: int) -> Tensor:
        logits = first_tensor(output)
        if logits is not None and rows == 1 and logits.ndim < 2:  # the model used `squeeze`
            logits = logits.reshape(1, -1)
        if logits is None or logits.shape[:1] != (rows,) or logits.shape[2:].numel() > 1:
            given = type(output).__name__ if logits is None else f"shape {tuple(logits.shape)}"
            raise ConfigError(
                f"{self._settings.name} returned {given} for {rows} rows. A classifier must "
                "return logits of shape (rows, classes), or one margin for each row."
            )
        return logits.reshape(rows, -1).float()


def _gathered(results: list[tuple[Tensor, ...]]) -> list[Array]:
    return [torch.cat(parts).cpu().numpy() for parts in zip(*results, strict=True)]


class FeatureHook:
    """Captures a named layer's output or, for `auto`, the input of the last linear layer."""

    def __init__(self, network: nn.Module, layer: str) -> None:
        self._layer = layer
        self._captured: dict[int, Tensor | None] = {}  # by thread, since they may share a network
        modules = dict(network.named_modules())
        if layer == AUTO:
            self._handles = [
                module.register_forward_pre_hook(self._capture_input)
                for module in modules.values()
                if isinstance(module, nn.Linear | nn.Conv2d)  # a head may be a 1 x 1 convolution
            ]
        elif layer in modules:
            self._handles = [modules[layer].register_forward_hook(self._capture_output)]
        else:
            shallow_first = sorted(filter(None, modules), key=lambda name: name.count("."))
            raise ConfigError(f"model.layer: {unknown_name('layer', layer, shallow_first)}")

    def take(self, rows: int, mask: Tensor | None) -> Tensor:
        """The pooled features of the latest forward pass."""
        return _pool(self._latest((rows,)), mask)

    def take_tokens(self, shape: tuple[int, ...]) -> Tensor:
        """Or those of each token, a row for each."""
        captured = self._latest(shape)
        return captured.flatten(0, 1)

    def remove(self) -> None:
        """Leave the network as it was."""
        for handle in self._handles:
            handle.remove()

    def _latest(self, shape: tuple[int, ...]) -> Tensor:
        captured = self._captured.pop(get_ident(), None)
        if captured is None or captured.shape[: len(shape)] != shape:
            raise ConfigError(
                f"model.layer is {self._layer!r}, which gave no activations with one row for each "
                "input. Name another layer that the model runs, or null for no features."
            )
        return captured.float()

    def _capture_input(self, _module: nn.Module, arguments: tuple[Any, ...]) -> None:
        self._captured[get_ident()] = first_tensor(arguments)

    def _capture_output(self, _module: nn.Module, _arguments: Any, output: Any) -> None:
        tensor = first_tensor(output)
        # The next layer may work in place.
        self._captured[get_ident()] = None if tensor is None else tensor.clone()


def first_tensor(output: Any) -> Tensor | None:
    """The main result of a module, which may return a tuple or a mapping of tensors."""
    if isinstance(output, dict):
        output = [output["logits"]] if "logits" in output else list(output.values())
    if isinstance(output, tuple | list):
        return first_tensor(output[0]) if output else None
    return output if isinstance(output, Tensor) else None


def _pool(activations: Tensor, mask: Tensor | None = None) -> Tensor:
    """Average maps (n, C, H, W) over space, and sequences (n, T, D) over their unmasked tokens."""
    if activations.ndim <= 2:
        return activations.reshape(activations.shape[0], -1)
    if activations.ndim > 3:
        return activations.flatten(2).mean(dim=2)
    if mask is None or mask.shape != activations.shape[:2]:
        return activations.mean(dim=1)
    real = mask.unsqueeze(2).bool()
    return torch.where(real, activations, 0).sum(dim=1) / real.sum(dim=1).clamp(min=1)


class _DropoutOn(TorchFunctionMode):
    """Enables dropout, in layers and in calls such as `F.dropout(x, training=self.training)`."""

    def __init__(self) -> None:
        super().__init__()
        self.was_used = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _DROPOUTS:
            kwargs = kwargs | {"training": True}
            self.was_used |= kwargs["p"] > 0
        return func(*args, **(kwargs or {}))


@contextmanager
def _mc_dropout(inputs: Iterable[Tensor], seed: int, device: torch.device) -> Iterator[_DropoutOn]:
    """Enable dropout, with masks that depend only on the seed and on this row's inputs."""
    content = hashlib.sha256(b"%d" % seed)
    for tensor in inputs:
        content.update(tensor.contiguous().view(torch.uint8).numpy().data)
    own_seed, on_gpu = int.from_bytes(content.digest()[:7]), device.type != "cpu"
    generator = torch.get_device_module(device) if on_gpu else torch.default_generator
    with torch.random.fork_rng([device] * on_gpu, device_type=device.type), _DropoutOn() as mode:
        generator.manual_seed(own_seed)
        yield mode


def has_sigmoid_head(model: nn.Module) -> bool:
    """Whether a Hugging Face model says that it is multi-label."""
    config: Any = getattr(model, "config", None)
    is_declared = getattr(config, "problem_type", None) == "multi_label_classification"
    return bool(is_declared and config.num_labels > 1)


def class_names(config: Any) -> tuple[str, ...]:
    """A Hugging Face configuration's names for its classes, unless they are placeholders."""
    names = tuple(
        str(name) for _, name in sorted((getattr(config, "id2label", None) or {}).items())
    )
    return () if len(names) < 2 or all(name.startswith("LABEL_") for name in names) else names
