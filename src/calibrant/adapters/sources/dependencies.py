"""The files and packages that an extraction needs, found without loading the model."""

from pathlib import Path

from ...core.errors import ConfigError, InputError
from ...engine.config.data import DataSettings
from ...engine.config.model import ModelSettings
from ..system.packages import require
from .import_paths import source_file


def check(data: DataSettings, model: ModelSettings) -> None:
    """Raise unless the data and the model's files exist, and the model's extra is installed."""
    if not data.path:
        raise ConfigError("data.path is not set. Give the path of your data.")
    if not Path(data.path).exists():
        raise InputError(f"data.path is {data.path}, which does not exist.")
    if data.label_file and not Path(data.label_file).exists():
        raise InputError(f"data.label_file is {data.label_file}, which does not exist.")
    if model.source is None:
        return
    if data.label_file or data.predicted:
        setting = "label_file" if data.label_file else "predicted"
        raise ConfigError(f"data.{setting} is for a predictions file, not for a model. Remove it.")
    require(model.source.extra, *model.source.modules)
    if data.features:
        raise ConfigError(
            f"data.features names columns of a predictions file, but a model of kind "
            f"{model.kind!r} makes its own features. Remove data.features."
        )
    if model.words and data.classes not in (None, list(model.words)):
        raise ConfigError("model.words names the classes, in their order. Remove data.classes.")
    if model.weights and not Path(model.weights).is_file():
        raise InputError(f"model.weights is {model.weights}, which is not a file.")
    model_files(model)  # raises if the user's code is not found


def model_files(model: ModelSettings) -> list[Path]:
    """The local weights, source files and folders that make up the model."""
    files = [Path(model.weights)] if model.weights else []
    if model.name_is == "an import path":
        files.append(source_file(str(model.name), "model.name"))
    elif (folder := model_folder(model)) is not None:
        files.append(folder)
    if model.transform:
        files.append(source_file(model.transform, "model.transform"))
    return list(dict.fromkeys(files))


def model_folder(model: ModelSettings) -> Path | None:
    """The folder that `model.name` names, unless it is a name in the library."""
    is_folder = model.name_is == "a name or a folder" and Path(str(model.name)).is_dir()
    return Path(str(model.name)) if is_folder else None


def referenced_files(data: DataSettings, model: ModelSettings) -> list[Path]:
    """The image files that a table refers to, without repeats."""
    if model.takes != "images":
        return []
    from .examples import image_files  # imports pyarrow

    return list(dict.fromkeys(image_files(data, model)))
