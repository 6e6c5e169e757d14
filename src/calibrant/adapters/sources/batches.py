"""Reading a data loader's batches: a model's arguments, its scores, and their labels."""

import inspect
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ...core.errors import InputError, listed
from .network import FeatureHook, first_tensor

NO_LABEL = -100
_LABEL_KEYS = ("labels", "label", "target", "y")


class Call(NamedTuple):
    """The arguments of one forward pass."""

    positional: tuple[Any, ...]
    named: dict[str, Any]

    @classmethod
    def of(cls, model: nn.Module, inputs: Any) -> "Call":
        """From a tensor, a tuple or a mapping. Keys that the model does not name are dropped."""
        if isinstance(inputs, tuple | list) and len(inputs) == 1:
            inputs = inputs[0]
        if not isinstance(inputs, Mapping):
            return cls(tuple(inputs) if isinstance(inputs, tuple | list) else (inputs,), {})
        given = {key: value for key, value in inputs.items() if key not in _LABEL_KEYS}
        known = inspect.signature(model.forward).parameters
        if named := {key: value for key, value in given.items() if key in known}:
            return cls((), named)
        tensors = {key: value for key, value in given.items() if isinstance(value, Tensor)}
        return cls(tuple(tensors.values()), {}) if len(tensors) == 1 else cls((), tensors)

    def to(self, device: torch.device) -> "Call":
        """The same, with its tensors on a device."""

        def moved(value: Any) -> Any:
            return value.to(device) if isinstance(value, Tensor) else value

        return Call(
            tuple(map(moved, self.positional)), {k: moved(v) for k, v in self.named.items()}
        )


def split_batch(model: nn.Module, batch: Any) -> tuple[Call, Tensor]:
    """A batch's inputs and labels. In a tuple, the labels come last."""
    inputs: Any
    if isinstance(batch, Mapping):
        if len(keys := [key for key in _LABEL_KEYS if key in batch]) != 1:
            raise InputError(
                f"A batch has the keys {listed(list(batch))}. It needs its labels under exactly "
                f"one of {listed(_LABEL_KEYS)}."
            )
        inputs, labels = batch, batch[keys[0]]
    elif isinstance(batch, tuple | list) and len(batch) > 1:
        *inputs, labels = batch
    else:
        raise InputError("A batch has no labels. Give (inputs, labels), or a dict with 'labels'.")
    if not isinstance(labels, Tensor):
        raise InputError(
            f"A batch's labels are a {type(labels).__name__}. Give a tensor of the classes' "
            "positions, last in a tuple, from a DataLoader that makes batches."
        )
    call = Call.of(model, inputs)
    try:
        inspect.signature(model.forward).bind(*call.positional, **call.named)
    except TypeError as error:
        raise InputError(
            f"The model does not take a batch's inputs: {error}. Give its arguments and then the "
            "labels, with nothing after those."
        ) from None
    except ValueError:  # a traced module has no signature
        pass
    return call, labels.cpu()


@contextmanager
def _evaluating(model: nn.Module) -> Iterator[None]:
    """Each layer is put back in its own mode, since some may have been frozen."""
    training = [layer for layer in model.modules() if layer.training]
    try:
        if training:
            model.eval()
        yield
    finally:
        for layer in training:
            layer.training = True


def scores_of(model: nn.Module, layer: str | None, call: Call) -> tuple[Tensor, Tensor | None]:
    """A model's logits in evaluation mode, and a layer's features for each row or token."""
    with ExitStack() as stack:
        stack.enter_context(_evaluating(model))
        hook = None if layer is None else FeatureHook(model, layer)
        if hook:
            stack.callback(hook.remove)
        output = model(*call.positional, **call.named)
    if (logits := first_tensor(output)) is None or logits.ndim > 3:
        given = type(output).__name__ if logits is None else f"shape {tuple(logits.shape)}"
        raise InputError(
            f"The model returned {given}. It must return logits of shape (rows, classes) or "
            "(rows, tokens, classes), or one margin for each row."
        )
    if hook is None:
        return logits, None
    if logits.ndim == 3:
        return logits, hook.take_tokens(logits.shape[:2])
    return logits, hook.take(logits.shape[0], call.named.get("attention_mask"))


def as_rows(logits: Tensor) -> Tensor:
    """A float32 matrix, with a row for each input or token."""
    return logits.float().reshape(-1, logits.shape[-1] if logits.ndim > 1 else 1)


def label_positions(labels: Tensor, logits: Tensor, call: Call) -> Tensor:
    """The class of each of `as_rows`, or `NO_LABEL`, which is also that of padding."""
    rows = logits.shape[:-1] if logits.ndim > 1 else logits.shape
    if labels.shape == logits.shape and logits.ndim > 1 and logits.shape[-1] > 1:
        is_missing = (labels == NO_LABEL).all(dim=-1)
        is_one_hot = ((labels == 1).sum(dim=-1) == 1) & ((labels != 0).sum(dim=-1) == 1)
        if not (is_one_hot | is_missing).all():
            raise InputError(
                "The labels have a column for each class, but are not one-hot. Give one class for "
                'each row or, if a row can have several labels, pass task="multilabel".'
            )
        labels = torch.where(is_missing, NO_LABEL, labels.float().argmax(dim=-1))
    if labels.shape not in (rows, (*rows, 1)):
        raise InputError(
            f"The labels have shape {tuple(labels.shape)}, and the logits {tuple(logits.shape)}. "
            "Give a label for each row or token, with the classes on the logits' last axis."
        )
    if (labels.double() % 1 != 0).any():
        raise InputError("Some labels are not whole numbers. Give each class's position.")
    labels = labels.long().reshape(rows)
    mask, tokens = (call.named.get(key) for key in ("attention_mask", "input_ids"))
    if isinstance(mask, Tensor) and mask.shape == rows:
        labels = torch.where(mask.cpu().bool(), labels, NO_LABEL)
    if isinstance(tokens, Tensor) and tokens.shape == rows:
        known = labels != NO_LABEL
        if known.sum() > len(labels) and (labels == tokens.cpu())[known].all():
            raise InputError(
                "The labels are the input tokens, but a causal model's logits are for the next "
                f"token. Shift the labels left by one, and end each row with {NO_LABEL}."
            )
    return labels.reshape(-1)


def label_indicators(labels: Tensor, logits: Tensor, call: Call) -> Tensor:
    """For each of `as_rows`, whether each label applies, with NaN for `NO_LABEL` and padding."""
    if labels.shape != logits.shape or logits.ndim < 2:
        raise InputError(
            f"The labels have shape {tuple(labels.shape)}, and the logits {tuple(logits.shape)}. "
            f"Give a 0 or 1 for each logit, or {NO_LABEL} where that is unknown."
        )
    is_unknown = labels.float() == NO_LABEL
    if (
        isinstance(mask := call.named.get("attention_mask"), Tensor)
        and mask.shape == labels.shape[:-1]
    ):
        is_unknown |= ~mask.cpu().bool()[..., None]
    return as_rows(torch.where(is_unknown, torch.nan, labels.float()))
