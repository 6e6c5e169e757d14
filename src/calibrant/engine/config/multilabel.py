"""Which settings a multi-label task has no use for."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from ...core.errors import ConfigError

_PER_LABEL = " To decide each label, set min_recall or min_precision."
SINGLE_LABEL: dict[str, dict[str, str]] = {
    "data": dict.fromkeys(
        "predicted fallback answer_field answer_pattern masks members_first positive".split(), ""
    )
    | {
        "other_classes": " To drop a label that the model lacks, rename it to a blank in label_map."
    },
    "model": dict.fromkeys(("passes", "words"), ""),
    "select": {"keep_prediction": ""},
    "conformal": dict.fromkeys(
        "score energy entropy tune goal allow_empty randomized".split(), " Sets take only alpha."
    )
    | {"per": " For a guarantee on each label, set min_recall."},
    "decisions": dict.fromkeys(
        "max_error costs review_capacity max_total_error".split(), _PER_LABEL
    )
    | dict.fromkeys(("guard", "false_alarm_rate"), " The monitor watches for drift."),
    "evaluate": {"ood": ""},
}
"""By section, each with any advice."""


def refuse_for_multilabel(given: Mapping[str, Iterable[str]]) -> None:
    """Raise if any of these keys, by section, assumes one class for each row."""
    found = {
        f"{section}.{key}": SINGLE_LABEL[section][key]
        for section, keys in given.items()
        for key in keys
        if key in SINGLE_LABEL.get(section, ())
    }
    if found:
        advice = "".join(dict.fromkeys(found.values()))
        raise ConfigError(f"{' and '.join(found)} cannot be set when task is multilabel.{advice}")


def changed_keys(sections: Any) -> dict[str, Iterator[str]]:
    """Those that differ from their defaults, which a `params.yaml` may spell out."""

    def changed(section: Any) -> Iterator[str]:
        usual = type(section)()
        return (key for key, value in section if value != getattr(usual, key))

    return {name: changed(getattr(sections, name)) for name in SINGLE_LABEL}
