"""The one table from a kind of model to its source, which the settings and `extract` both read."""

from dataclasses import dataclass, replace
from typing import Literal


@dataclass(frozen=True)
class ModelKind:
    """What is known of a kind of model without importing its library."""

    source: str
    """Its class under `calibrant.sources`, as `module:Class`."""
    takes: Literal["images", "texts", "columns"]
    needs: str
    """The setting that says which model it is."""
    reads: tuple[str, ...] = ()
    """The other `model` settings that apply to it."""
    extra: str = ""
    modules: tuple[str, ...] = ()
    """What that extra must have installed."""
    name_is: Literal["a name", "an import path", "a name or a folder"] = "a name"


_NETWORK = ("layer", "precision", "input")
_DROPOUT = ("passes", "seed")
_IMAGES = ModelKind(
    "images.model:ImageModel",
    takes="images",
    needs="name",
    reads=(*_NETWORK, *_DROPOUT, "weights", "transform"),
    extra="torch",
    modules=("torch", "torchvision", "timm", "safetensors", "PIL"),
)
_TREES = ModelKind("", "columns", needs="weights", reads=("features", "columns"), extra="trees")
_TEXTS = ModelKind(
    "text.model:TextModel",
    takes="texts",
    needs="name",
    reads=(*_NETWORK, *_DROPOUT, "max_length"),
    extra="text",
    modules=("torch", "transformers"),
    name_is="a name or a folder",
)
PREPROCESSING = ("image_size", "image_crop", "mean", "std")

MODEL_KINDS = {
    "torch": replace(
        _IMAGES, reads=(*_IMAGES.reads, "image_mode", *PREPROCESSING), name_is="an import path"
    ),
    "torchvision": replace(_IMAGES, reads=(*_IMAGES.reads, "options")),
    "timm": replace(
        _IMAGES, reads=(*_IMAGES.reads, "options", "image_mode"), name_is="a name or a folder"
    ),
    "xgboost": replace(
        _TREES,
        source="trees.xgboost_model:XGBoostModel",
        reads=(*_TREES.reads, "missing"),
        modules=("xgboost",),
    ),
    "lightgbm": replace(_TREES, source="trees.lightgbm_model:LightGBMModel", modules=("lightgbm",)),
    "transformers": _TEXTS,
    "causal_lm": replace(
        _TEXTS,
        source="text.causal:CausalModel",
        reads=(*_NETWORK, "max_length", "prompt", "words", "chat"),
    ),
}
