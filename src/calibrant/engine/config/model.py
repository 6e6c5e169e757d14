"""The `model` and `compute` sections: what makes the logits, and where it runs."""

import re
from dataclasses import dataclass, replace
from typing import Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from ...core.errors import unknown_name
from .base import Settings

PREDICTIONS = "predictions"
PLACEHOLDER = re.compile(r"\{(\w[\w .-]*)\}")
"""A placeholder for a column in a prompt."""


@dataclass(frozen=True)
class ModelKind:
    """What is known of a kind of model without importing its library."""

    source: str
    """Its class under `adapters/sources/`, as `module:Class`."""
    takes: Literal["images", "texts", "columns"]
    needs: str
    """The setting that says which model it is."""
    reads: tuple[str, ...] = ()
    """The other `model` settings that apply to it."""
    extra: str = ""
    modules: tuple[str, ...] = ()
    """The modules of that extra which it imports."""
    name_is: Literal["a name", "an import path", "a name or a folder"] = "a name"


_NETWORK = ("layer", "precision", "input")
_DROPOUT = ("passes", "seed")
_IMAGES = ModelKind(
    "image_model:ImageModel",
    takes="images",
    needs="name",
    reads=(*_NETWORK, *_DROPOUT, "weights", "transform"),
    extra="torch",
    modules=("torch", "torchvision", "timm", "safetensors", "PIL"),
)
_TREES = ModelKind("", "columns", needs="weights", reads=("features", "columns"), extra="trees")
_TEXTS = ModelKind(
    "text_model:TextModel",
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
        source="xgboost_model:XGBoostModel",
        reads=(*_TREES.reads, "missing"),
        modules=("xgboost",),
    ),
    "lightgbm": replace(_TREES, source="lightgbm_model:LightGBMModel", modules=("lightgbm",)),
    "transformers": _TEXTS,
    "causal_lm": replace(
        _TEXTS,
        source="causal_model:CausalModel",
        reads=(*_NETWORK, "max_length", "prompt", "words", "chat"),
    ),
}


class ModelSettings(Settings):
    """The base model, which `extract` runs unless the data holds its scores."""

    kind: str = Field(
        default=PREDICTIONS,
        description=f"The model's library ({', '.join(MODEL_KINDS)}), or `predictions` when the "
        "data already holds its scores.",
    )
    name: str | None = Field(
        default=None,
        description="For `torch`, what builds the model, as `package.module:factory` or "
        "`path/to/file.py:factory`; otherwise the library's name for the model, or its folder.",
    )
    weights: str | None = Field(
        default=None,
        description="A safetensors file, a torch state dict, or a tree model's native file.",
    )
    version: str = Field(
        default="",
        description="The base model's name, which requests and files give as `model_version`. "
        "Change it at each retraining.",
    )
    layer: str | None = Field(
        default="auto",
        description="The layer whose pooled activations are the features: `auto` takes what "
        "enters the last linear layer, and null keeps no features.",
    )
    precision: Literal["float32", "bf16", "fp16"] = Field(
        default="float32",
        description="The arithmetic that a network runs in, and the type of most of its weights; "
        "logits are stored as float32.",
    )
    passes: int = Field(
        default=1,
        ge=1,
        description="Run a network this many times with dropout on, and average its probabilities. "
        "With 1, dropout is off.",
    )
    seed: int = Field(default=0, ge=0, description="The seed of that dropout.")
    options: dict[str, Any] = Field(
        default_factory=dict,
        description="Arguments that a torchvision or timm architecture was built with.",
    )
    input: str | None = Field(
        default=None,
        description="The column of images, image paths or texts, when it has no usual name "
        "such as `image`, `path` or `text`.",
    )
    image_mode: Literal["RGB", "L"] = Field(
        default="RGB", description="Whether the model takes colour (`RGB`) or grey (`L`) images."
    )
    image_size: int | list[int] | None = Field(
        default=None,
        description="Resize images to `[height, width]`, or to one number for the shorter side, "
        "followed by a square crop of the centre.",
    )
    image_crop: int | None = Field(
        default=None, ge=1, description="The side of the central square to keep after resizing."
    )
    mean: list[float] | None = Field(
        default=None, description="Subtracted from each channel, after scaling pixels to [0, 1]."
    )
    std: list[float] | None = Field(
        default=None, description="Divides each channel, after subtracting `mean`."
    )
    transform: str | None = Field(
        default=None,
        description="The import path of your own function from a PIL image to a tensor, "
        "which replaces all other preprocessing.",
    )
    max_length: int | None = Field(
        default=None,
        ge=1,
        description="Texts are cut to this many tokens; null means the model's own limit.",
    )
    prompt: str | None = Field(
        default=None,
        description="What a language model is asked. `{text}` stands for each row's text, and "
        "`{name}` for another column.",
    )
    words: dict[str, list[str]] | None = Field(
        default=None,
        description="For each class, the word that a language model answers with, or a list of "
        "words that add up.",
    )
    chat: bool = Field(
        default=False, description="Send the prompt as a user's turn, in the model's chat template."
    )
    features: Literal["shap", "columns", "leaves", "none"] = Field(
        default="shap",
        description="A tree model's features: SHAP values, its input columns, leaves or none.",
    )
    columns: list[str] | None = Field(
        default=None,
        description="The table's columns in a tree model's order, when the model stores no "
        "names or other ones.",
    )
    missing: float | Literal["blank"] | None = Field(
        default=None,
        description="The value that XGBoost took for missing in training, such as -999, or 0 if it "
        "was trained on a sparse matrix. `blank` confirms that there was none.",
    )

    @property
    def source(self) -> ModelKind | None:
        """The kind of model to run, or None if the data already holds its scores."""
        return MODEL_KINDS.get(self.kind)

    @property
    def takes(self) -> str | None:
        """Whether the model takes `images`, `texts` or `columns`."""
        return self.source.takes if self.source else None

    @property
    def name_is(self) -> str | None:
        """How `name` is interpreted for this kind of model."""
        return self.source.name_is if self.source else None

    @field_validator("version", mode="before")
    @classmethod
    def _version_is_text(cls, name: Any) -> str:
        if type(name) not in (str, int):  # 1.10 would become 1.1
            raise ValueError(f'Write the name in quotation marks, such as "{name}".')
        return str(name)

    @field_validator("kind")
    @classmethod
    def _check_kind(cls, kind: str) -> str:
        if kind != PREDICTIONS and kind not in MODEL_KINDS:
            raise ValueError(unknown_name("value", kind, [PREDICTIONS, *MODEL_KINDS]))
        return kind

    @field_validator("words", mode="before")
    @classmethod
    def _words_as_lists(cls, words: Any) -> Any:
        if not isinstance(words, dict):
            return words
        lists = {str(name): w if isinstance(w, list) else [w] for name, w in words.items()}
        return {name: [str(w) if type(w) is int else w for w in lists[name]] for name in lists}

    @model_validator(mode="after")
    def _check_settings_apply_to_kind(self) -> Self:
        for setting in filter(self._is_changed, type(self).model_fields):
            kinds = [name for name, k in MODEL_KINDS.items() if setting in (k.needs, *k.reads)]
            if kinds and self.kind not in kinds:
                raise ValueError(
                    f"model.{setting} does not apply to kind {self.kind!r}, only to "
                    f"{', '.join(kinds)}. Remove it, or change model.kind."
                )
        if self.source and not getattr(self, self.source.needs):
            raise ValueError(
                f"Kind {self.kind!r} needs model.{self.source.needs}, to say which model to run."
            )
        return self

    @model_validator(mode="after")
    def _check_prompt_and_words(self) -> Self:
        if not (self.source and "prompt" in self.source.reads):
            return self
        if not PLACEHOLDER.search(self.prompt or ""):
            raise ValueError("model.prompt needs a place for each row's text. Put {text} in it.")
        words = (self.words or {}).values()
        if len(words) < 2 or not all(each and all(map(str.strip, each)) for each in words):
            raise ValueError(
                "model.words needs a word for each of two or more classes, as in "
                "{ham: fine, spam: [spam, junk]}."
            )
        return self

    @model_validator(mode="after")
    def _check_import_paths(self) -> Self:
        name = self.name if self.name_is == "an import path" else None
        paths = {"name": name, "transform": self.transform}
        for setting, path in paths.items():
            if path is not None and not all(path.rpartition(":")):
                raise ValueError(
                    f"model.{setting} is {path!r}, which is not an import path. "
                    "Write package.module:name or path/to/file.py:name."
                )
        return self

    @model_validator(mode="after")
    def _check_preprocessing(self) -> Self:
        if self.transform and (given := list(filter(self._is_changed, PREPROCESSING))):
            raise ValueError(f"model.transform replaces model.{given[0]}. Remove one of them.")
        size = self.image_size
        if size is not None:
            sides = [size, size] if isinstance(size, int) else size
            if len(sides) != 2 or min(sides) < 1:
                raise ValueError("model.image_size must be a positive number or [height, width].")
            if self.image_crop and self.image_crop > min(sides):
                raise ValueError("model.image_crop must be no larger than model.image_size.")
        for setting, values in (("mean", self.mean), ("std", self.std)):
            if values is not None and len(values) not in (1, len(self.image_mode)):
                raise ValueError(
                    f"model.{setting} has {len(values)} numbers. Give one, or one for each "
                    f"channel of model.image_mode {self.image_mode!r}."
                )
        if self.std and min(self.std) <= 0:
            raise ValueError("Every number in model.std must be positive.")
        return self

    def _is_changed(self, setting: str) -> bool:
        default = type(self).model_fields[setting].get_default(call_default_factory=True)
        return bool(getattr(self, setting) != default)


class ComputeSettings(Settings):
    """Where and how fast the model runs. None of this changes the result beyond rounding."""

    device: str = Field(
        default="auto",
        description="Where a network runs: `cpu`, `cuda`, one GPU such as `cuda:1`, or Apple's "
        "`mps`. `auto` takes CUDA when it works, and otherwise the CPU.",
    )
    batch_size: int | None = Field(
        default=None,
        ge=1,
        description="Images or texts in one pass of a network; null picks it by device and input.",
    )
    workers: int | None = Field(
        default=None, ge=1, description="Threads that decode images; null means one for each core."
    )
    shard_rows: int | None = Field(
        default=None,
        ge=1,
        description="Rows in each piece of work that is saved for resuming or sent to a Dask "
        "worker; null picks it by model and device.",
    )
    scheduler: str | None = Field(
        default=None,
        description="A Dask scheduler's address, such as `tcp://10.0.0.5:8786`, to spread the "
        "work over its workers.",
    )

    @field_validator("device")
    @classmethod
    def _check_device(cls, device: str) -> str:
        if not re.fullmatch(r"auto|cpu|mps|cuda(:[0-9]+)?", device):
            choices = ["auto", "cpu", "cuda", "cuda:0", "cuda:1", "mps"]
            raise ValueError(unknown_name("value", device, choices))
        return device
