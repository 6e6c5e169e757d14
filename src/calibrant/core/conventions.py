"""The table of how Calibrant and other tools name their columns. docs/input-files.md lists it."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

Kind = Literal[
    "logits", "probabilities", "log_probabilities", "percentages", "confidence", "votes", "answers"
]


@dataclass(frozen=True)
class Convention:
    """One way to name scores. Its patterns are of whole names, in any letter case."""

    pattern: str
    """Of the columns of scores. Its group `name` is a column's class."""
    kind: Kind | None
    tool: str = ""
    beside: tuple[str, ...] = ()
    """Of other columns that must be there."""
    answer: str = ""
    """Of the column with the model's own answer, if that has no usual name."""
    of_answer: bool = False
    """Whether a single score is that of the model's answer, whichever class that is."""
    is_plain: bool = False
    """Whether it is a plain name for scores, which comes before all the others."""
    positions: str = ""
    """Of a column that holds the labels' positions among the scores, and so comes first."""


def _or_per_class(stem: str) -> str:
    return rf"(?:{stem})(?:(?:_\s*|\s+)(?P<name>\S.*?))?"


_LOGITS = "logits?|margins?|log_?odds"
_LOGS = "log_?prob(?:s|a|ability|abilities)?"
_PROBABILITIES = "prob(?:s|as?|ability|abilities)?"
_MODELS = "y|(?:y_?)?pred(?:ict|icted|iction)?|y_?hat|class|model"

TRUTHS = (
    "y_?true|(?:true|actual|gold|gt|correct)_?(?:label|class|answer)s?|truth|ground_?truth",
    "targets?|actual|true|gold|y_?(?:test|val|valid)|observed|obs",
    "y|class|outcome",
)
"""The names of the true class besides `label`, the surest first."""
FLAGS = "(?:is_?|was_?)?(?:correct|right)"
ANSWERS = (
    r"\.?(?:y_?|model_?)?pred(?:ict|icted|ictions?|s)?(?:_?(?:label|class|answer)s?)?"
    "|y_?hat|(?:model_?)?answer|token"
)

CONVENTIONS = (
    Convention(_or_per_class(_LOGITS), "logits", is_plain=True),
    Convention(_LOGS, "log_probabilities", beside=("token",), of_answer=True, is_plain=True),
    Convention(_or_per_class(_LOGS), "log_probabilities", is_plain=True),
    Convention(
        _PROBABILITIES,
        "probabilities",
        "Spark",
        ("raw_?prediction",),
        is_plain=True,
        positions="indexed_?label|label_?(?:index|idx)",
    ),
    Convention(_or_per_class(_PROBABILITIES), "probabilities", is_plain=True),
    Convention("confidence", "confidence", is_plain=True),
    Convention(
        "(?:stated|verbali[sz]ed|model|pred)_?conf(?:idence)?|confidence_?score", "confidence"
    ),
    Convention(f"top_?(?:k_?)?{_LOGS}", "log_probabilities"),
    Convention("votes|votes_(?P<name>.+)", "votes"),
    Convention("(?:sampled_?)?answers|samples|(?:answer|sample)_?(?P<name>[0-9]+)", "answers"),
    Convention(
        "prediction_score",
        "probabilities",
        "PyCaret",
        beside=("prediction_label",),
        of_answer=True,
    ),
    Convention("prediction_score_(?P<name>.+)", "probabilities", "PyCaret"),
    Convention("(?-i:Score)_(?P<name>.+)", "probabilities", "PyCaret", ("(?-i:Label)",), "label"),
    Convention("(?-i:Score)", None, "PyCaret", ("(?-i:Label)",), "label"),
    Convention("score", "probabilities", "Hugging Face", ("label", TRUTHS[0]), "label", True),
    Convention("p(?P<name>-?[0-9]+)", "probabilities", "H2O", ("predict",)),
    Convention(r"\.pred_(?P<name>(?!class$).+)", "probabilities", "tidymodels"),
    Convention(_or_per_class(f"(?:{_MODELS})_?{_PROBABILITIES}"), "probabilities"),
    Convention(_or_per_class(f"(?:{_MODELS})_?(?:{_LOGITS})"), "logits"),
    Convention(f"{_PROBABILITIES}(?P<name>[0-9]+)", "probabilities"),
    Convention(_or_per_class("scores?"), None, is_plain=True),
    Convention(_or_per_class(f"(?:{_MODELS})_?scores?"), None),
)
"""In order of preference, where a table has several."""


def matching(pattern: str, columns: Sequence[str]) -> list[re.Match[str]]:
    """The columns that a pattern of this table fits. Its `_` also stands for a space.

    >>> [match.string for match in matching(TRUTHS[0], ["id", "True Label"])]
    ['True Label']
    """
    spaced = re.sub(r"_(\??)", lambda mark: r"[\s_]" + "*" * len(mark[1]), pattern)
    compiled = re.compile(rf"\s*(?:{spaced})\s*", re.IGNORECASE)
    return [match for match in map(compiled.fullmatch, columns) if match]


def named_like(pattern: str, columns: Sequence[str]) -> list[str]:
    """The names of those columns."""
    return [match.string for match in matching(pattern, columns)]
