"""Which settings a multi-label task has no use for."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from ...core.errors import ConfigError
from ...model.calibrators.auto import DEFAULT_METHODS
from ...model.calibrators.multilabel import METHOD

BY_SCORE = (
    "monitor.labels cannot be by_score when task is multilabel. Set decisions.audit_rate, and "
    "label the rows marked `audit`."
)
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
    "recalibrate": {"steer": " A multi-label bundle is refitted, and never updated online."},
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


def check_multilabel(params: Any) -> None:
    """Refuse what differs from its default, since a `params.yaml` may spell those out."""

    def changed(section: Any) -> Iterator[str]:
        usual = type(section)()
        return (key for key, value in section if value != getattr(usual, key))

    refuse_for_multilabel({name: changed(getattr(params, name)) for name in SINGLE_LABEL})
    if params.monitor.labels == "by_score":
        raise ConfigError(BY_SCORE)
    methods = {name: options or {} for name, options in params.fit.methods.items()}
    if methods not in (DEFAULT_METHODS, {METHOD: {}}):
        raise ConfigError(
            f"When task is multilabel, the only method is {METHOD}, with no options: the others "
            "have no multi-label form."
        )
