"""A PyTorch module in, and a calibrated one out."""

import io
import os
import tempfile
import zipfile
from collections.abc import Iterable
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from .adapters.sources import tensors  # noqa: F401  (which registers the back end)
from .adapters.sources.batches import (
    NO_LABEL,
    Call,
    as_rows,
    label_indicators,
    label_positions,
    scores_of,
    split_batch,
)
from .adapters.sources.model import check_sigmoid_head
from .adapters.sources.network import class_names, has_sigmoid_head
from .api.functions import fit
from .core.errors import ConfigError, InputError, listed
from .core.inputs.multilabel import SURE
from .core.rows import MULTILABEL
from .model.bundle.bundle import Bundle, Covariates, load_bundle
from .model.bundle.common_scores import snapped
from .model.bundle.prediction import Prediction

__all__ = ["CalibratedModule", "calibrate"]

_FOR_ARRAYS = {
    "kind",
    "features",
    "segments",
    "groups",
    "sample_weight",
    "ids",
    "times",
    "extra",
    "fallback",
    "positive",
}


class CalibratedModule(nn.Module):
    """A model and its bundle. It returns calibrated logits, in the shape of the model's own.

    The model always runs in evaluation mode, since that is what was calibrated. The `state_dict`
    holds the bundle too.

    Args:
        model: The classifier, which is shared and not copied.
        bundle: Fitted on its logits. Omit it only to call `load_state_dict` next.
        layer: The layer whose features the bundle was fitted with, if any.

    Example:
        >>> import calibrant, torch
        >>> from calibrant.torch import CalibratedModule
        >>> bundle = calibrant.fit(*calibrant.example_scores(), methods=["temperature"])
        >>> saved = CalibratedModule(torch.nn.Linear(8, 3), bundle).state_dict()
        >>> module = CalibratedModule(torch.nn.Linear(8, 3))
        >>> _ = module.load_state_dict(saved)
        >>> module(torch.ones(5, 8)).shape
        torch.Size([5, 3])
    """

    def __init__(
        self, model: nn.Module, bundle: Bundle | None = None, layer: str | None = None
    ) -> None:
        super().__init__()
        self.model, self._bundle, self.layer = model, bundle, layer

    @property
    def bundle(self) -> Bundle:
        """The calibrator, the thresholds and the test figures."""
        if self._bundle is None:
            raise InputError("This module has no bundle yet. Call load_state_dict first.")
        if self._bundle.contract.segment_names or self._bundle.schema.scores != "logits":
            raise InputError("A module needs a bundle that was fitted on logits, without segments.")
        return self._bundle

    def forward(self, *inputs: Any, **named: Any) -> Tensor:
        """The calibrated logits, as float32. A margin's or a label's goes through a sigmoid.

        Args:
            *inputs: The model's own arguments.
            **named: Its keyword arguments.
        """
        bundle, layer = self.bundle, self._needed_layer
        own, features = scores_of(self.model, layer, Call(inputs, named))
        place = "cpu" if own.device.type == "mps" else own.device  # which has no float64
        logits: Any = _by_class(own).to(place).double()
        if logits.shape[1] != len(bundle.classes):
            raise InputError(
                f"The model gives {logits.shape[1]} logits, and the bundle has "
                f"{len(bundle.classes)} classes."
            )
        if bundle.schema.is_multilabel:
            logits = logits.nan_to_num(torch.nan, SURE, -SURE)
        if bundle.common_scores is not None:
            logits = snapped(logits, bundle.common_scores)
        given: Any = None if features is None else features.to(place).double()
        for transform in bundle.transforms:
            logits = transform(logits, Covariates(given, {}))
        if as_rows(own).shape[1] == 1:
            logits = logits[:, 1] - logits[:, 0]
        calibrated: Tensor = logits.float().to(own.device).reshape(own.shape)
        return calibrated

    @torch.no_grad()
    def predict(self, inputs: Any, alpha: float | None = None) -> Prediction:
        """The bundle's whole answer, with sets and decisions, for each row or each token in turn.

        Args:
            inputs: A tensor, or a tuple or mapping of the model's arguments, on any device.
            alpha: One of those that were fitted; the default is the first.
        """
        call = Call.of(self.model, inputs).to(_device_of(self.model))
        logits, features = scores_of(self.model, self._needed_layer, call)
        given = None if features is None else features.cpu().numpy()
        return self.bundle.predict(_by_class(logits).cpu().numpy(), given, alpha=alpha)

    def export_onnx(self, path: str | os.PathLike[str], example: Any) -> None:
        """Write the model and its bundle as one ONNX file, with the outputs of `calibrant export`.

        Args:
            path: The file to write.
            example: Some inputs, as `predict` takes. The file takes any number of rows.
        """
        from .adapters.onnx.network import write_with_network

        call = Call.of(self.model, example).to(_device_of(self.model))
        scorer = _Scorer(self.model, self._needed_layer, call)
        write_with_network(self.bundle, Path(path), scorer, scorer.example)

    def get_extra_state(self) -> Tensor:
        """The bundle's files as bytes, so that `weights_only` and safetensors can load them."""
        with tempfile.TemporaryDirectory() as folder:
            self.bundle.save(folder)
            with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
                archive.comment = (self.layer or "").encode()
                for file in sorted(Path(folder).iterdir()):
                    archive.write(file, file.name)
        return torch.frombuffer(bytearray(content.getvalue()), dtype=torch.uint8)

    def set_extra_state(self, state: Tensor) -> None:
        """Take the bundle and the layer's name from a `state_dict`.

        Args:
            state: What `get_extra_state` returned.
        """
        content = io.BytesIO(state.cpu().numpy().tobytes())
        with tempfile.TemporaryDirectory() as folder, zipfile.ZipFile(content) as archive:
            archive.extractall(folder)
            self._bundle, self.layer = load_bundle(folder), archive.comment.decode() or None

    @property
    def _needed_layer(self) -> str | None:
        if self.bundle.needs_features and self.layer is None:
            raise InputError("This bundle needs features. Name the `layer` that they came from.")
        return self.layer if self.bundle.needs_features else None


class _Scorer(nn.Module):
    """Gives what a bundle's ONNX graph takes, from the tensors among a model's arguments."""

    def __init__(self, model: nn.Module, layer: str | None, call: Call) -> None:
        super().__init__()
        self.model, self._layer, self._count = model, layer, len(call.positional)
        self.training = False  # unlike `eval`, this leaves the model's own mode alone
        names = (f"input_{at}" if at else "input" for at in range(self._count))
        self._arguments = dict(zip(names, call.positional, strict=True)) | call.named
        self.example = {k: v for k, v in self._arguments.items() if isinstance(v, Tensor)}

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        given = list((self._arguments | dict(zip(self.example, inputs, strict=True))).items())
        call = Call(tuple(value for _, value in given[: self._count]), dict(given[self._count :]))
        logits, features = scores_of(self.model, self._layer, call)
        return (_by_class(logits),) if features is None else (_by_class(logits), features)


def calibrate(
    model: nn.Module, loader: Iterable[Any], *, layer: str | None = None, **settings: Any
) -> CalibratedModule:
    """Fit a bundle on a model's logits. The model's mode and weights stay as they were.

    Args:
        model: A classifier that returns logits, alone, first in a tuple, or under `logits`. They
            have the shape (rows, classes), (rows, tokens, classes), or (rows,) for one margin.
        loader: Batches that it was not trained on, as `(inputs..., labels)` or a mapping with
            `labels`. A label is a position, one-hot, or -100 for none. The tokens of one sequence
            form a group. For `task="multilabel"`, each logit has a 0, a 1 or -100.
        layer: A layer whose output gives features, or `auto` for the last linear layer's input.
        **settings: As `calibrant.fit` takes, such as `classes`, `alpha` or `max_error`. A
            Hugging Face model's configuration gives the default `task` and `classes`.

    Returns:
        A module around the same model, on its device.

    Example:
        >>> import calibrant, torch
        >>> from calibrant.torch import calibrate
        >>> inputs, labels = map(torch.as_tensor, calibrant.example_scores())
        >>> module = calibrate(torch.nn.Identity(), [(inputs, labels)], methods=["temperature"])
        >>> module.predict(torch.tensor([[0.0, 9.0, 0.0]])).label_names
        ['1']
    """
    if refused := sorted(_FOR_ARRAYS & settings.keys()):
        raise ConfigError(
            f"A module takes no {listed(refused)}. Collect its logits, and use calibrant.fit."
        )
    columns: dict[str, list[Tensor]] = {"scores": [], "labels": [], "features": [], "groups": []}
    settings = _configured(model) | settings
    device, sequences, is_multilabel = _device_of(model), 0, settings.get("task") == MULTILABEL
    for batch in loader:
        call, labels = split_batch(model, batch)
        with torch.no_grad():
            logits, features = scores_of(model, layer, call.to(device))
        if logits.ndim < 2 and len(labels) == 1:  # the model used `squeeze`
            logits = logits.reshape(1, -1)
        if is_multilabel:
            is_labelled = ~(labels := label_indicators(labels, logits, call)).isnan().all(dim=1)
        else:
            is_labelled = (labels := label_positions(labels, logits, call)) != NO_LABEL
        groups = None
        if logits.ndim == 3:
            groups = (sequences + torch.arange(len(logits))).repeat_interleave(logits.shape[1])
            sequences += len(logits)
        for name, values in zip(
            columns, (_by_class(logits), labels, features, groups), strict=True
        ):
            if values is not None:
                columns[name].append(values.cpu()[is_labelled])
    if not sum(map(len, columns["labels"])):
        raise InputError("The loader gave no labelled row. If it is an iterator, it may be spent.")
    given: dict[str, Any] = {
        name: torch.cat(parts).numpy() for name, parts in columns.items() if parts
    }
    if is_multilabel:
        check_sigmoid_head(given["scores"])
    return CalibratedModule(model, fit(**given, **settings), layer)


def _configured(model: nn.Module) -> dict[str, Any]:
    """The task and the classes that a Hugging Face model's configuration gives."""
    names = class_names(getattr(model, "config", None))
    return ({"task": MULTILABEL} if has_sigmoid_head(model) else {}) | (
        {"classes": names} if names else {}
    )


def _by_class(logits: Tensor) -> Tensor:
    """A column for each class. A margin is the second class's logit, against 0."""
    rows = as_rows(logits)
    return torch.cat([torch.zeros_like(rows), rows], dim=1) if rows.shape[1] == 1 else rows


def _device_of(model: nn.Module) -> torch.device:
    return next(chain(model.parameters(), model.buffers()), torch.empty(0)).device
