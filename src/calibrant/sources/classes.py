"""Naming a model's outputs: its classes, and its features."""

from collections import Counter
from collections.abc import Collection, Sequence

from ..config.data import DataSettings
from ..config.model import ModelSettings
from ..core.errors import ConfigError, caution, listed
from ..core.members import DISAGREEMENT
from ..core.names import class_order
from ..core.rows import Schema
from ..core.score_kinds import ScoreKind
from .model import Traits


def choose_classes(
    data: DataSettings, traits: Traits, count: int, labels: Collection[str]
) -> tuple[str, ...]:
    """The user's list, or the model's own naming that most labels use, or else numbers."""
    if data.classes is not None:
        if len(data.classes) != count:
            raise ConfigError(
                f"data.classes lists {len(data.classes)} classes, but the model has {count}. "
                "List every class, in the order of the model's outputs."
            )
        for names in traits.namings:
            if class_order(names, data.classes) not in (None, list(range(count))):
                caution(
                    f"data.classes renames the model's outputs, which it calls {listed(names)}, "
                    "and has the same names in another order. If the model is right, remove it."
                )
        return tuple(data.classes)
    namings = [made_unique(names) for names in traits.namings if len(names) == count]
    numbers = tuple(map(str, range(count)))
    return max(namings, key=lambda names: len(set(names) & set(labels)), default=numbers)


def made_unique(names: Sequence[str]) -> tuple[str, ...]:
    """Add its position to each name that occurs twice, as ImageNet's bird and machine do.

    >>> made_unique(["crane", "stork", "crane"])
    ('crane (0)', 'stork', 'crane (2)')
    """
    counts = Counter(names)
    return tuple(name if counts[name] == 1 else f"{name} ({i})" for i, name in enumerate(names))


def output_schema(
    model: ModelSettings,
    columns: Sequence[str],
    traits: Traits,
    classes: tuple[str, ...],
    width: int,
) -> Schema:
    """Describe the outputs of a model that makes `width` features of these columns."""
    if model.takes != "columns" or model.features == "none":
        scores: ScoreKind = "log_probabilities" if model.words else "logits"
        only = (DISAGREEMENT,) if model.passes > 1 and width == 1 else ()
        return Schema(classes, scores, only, precision=model.precision)
    if model.features == "leaves":
        return Schema(classes, feature_kind="leaves")
    if model.features == "columns":
        pairs = zip(columns, traits.columns, strict=True)
        categories = {
            name: tuple(map(str, one.categories)) for name, one in pairs if one.categories
        }
        return Schema(
            classes, feature_names=tuple(columns), feature_kind="columns", categories=categories
        )
    names = columns
    if width > len(names):
        names = [f"{name} (class {each})" for each in classes for name in columns]
    return Schema(classes, feature_names=tuple(names), feature_kind="shap")
