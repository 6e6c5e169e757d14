"""The `data` section: where the input is, and what its columns mean."""

from typing import Any, Literal

from pydantic import Field, field_validator

from ...core.inputs.columns import Kind
from ...core.inputs.wording import checked_pattern
from ...core.rows import MULTILABEL
from .base import Settings


def option(setting: str) -> str:
    """Name a setting in a way that suits both `params.yaml` and the command line.

    >>> option("score_kind")
    '`score_kind` (--score-kind)'
    """
    return f"`{setting}` (--{setting.replace('_', '-')})"


class DataSettings(Settings):
    """How to read the input. The commands take the same settings as options."""

    path: str = Field(default="", description="The input file, or a folder of Parquet files.")
    task: Literal["multiclass", "multilabel"] = Field(
        default="multiclass",
        description="With `multilabel`, a row may have any number of labels, and each score is the "
        "logit or probability of one label. Otherwise a row has one of two or more classes.",
    )
    model_version: str | None = Field(
        default=None,
        description="The base model that made the scores. If a `model_version` column names "
        "several, only this one's rows are read. In `params.yaml` this is `model.version`.",
    )
    label: str | None = Field(
        default=None,
        description="The column of true classes, if it has no usual name such as `label`. A "
        "pattern such as `is_*` names one-hot columns, or a column for each label.",
    )
    label_file: str | None = Field(
        default=None,
        description="Another file that holds the labels, by id or else in the rows' order.",
    )
    predicted: str | None = Field(
        default=None,
        description="The column of the model's own answers, if the one score is its confidence "
        "in them.",
    )
    fallback: str | None = Field(
        default=None,
        description="The column of a second model's answers, for a cascade. See `max_total_error`.",
    )
    id: str | None = Field(
        default=None, description="The column that identifies each row, if not `id`."
    )
    classes: list[str] | None = Field(
        default=None,
        description="The class names, in the order of a list of scores and of all results.",
    )
    other_classes: list[str] = Field(
        default_factory=list,
        description="Real classes that the model has no score for. A row with such a label counts "
        "as an error, and as a miss of its set.",
    )
    weight: str | None = Field(default=None, description="A column of weights.")
    weight_kind: Literal["counts", "sampling"] = Field(
        default="counts",
        description="With `counts`, a weight of 2 is two rows. With `sampling`, weights say how "
        "much of the population each row stands for: the promises are then about that population.",
    )
    group: str | None = Field(
        default=None,
        description="A column, such as a patient, whose rows are not independent and count as one.",
    )
    time: str | None = Field(
        default=None, description="A column of dates, times or numbers that orders the rows."
    )
    segments: list[str] = Field(
        default_factory=list,
        description="Columns to report on and correct by, such as country or device.",
    )
    features: list[str] = Field(
        default_factory=list,
        description="The feature columns, as names or patterns such as `shap_*`, in order.",
    )
    feature_kind: Literal["values", "columns", "shap", "leaves"] = Field(
        default="values",
        description="Whether the features are plain values, a table's own columns, SHAP values or "
        "tree leaves. Categories or missing values imply `columns`.",
    )
    categorical: list[str] = Field(
        default_factory=list,
        description="Features that are categories, though most of their values look like numbers.",
    )
    cost_columns: list[str] = Field(
        default_factory=list,
        description="The columns of amounts to read. Those that `decisions.costs` names are added.",
    )
    score_columns: list[str] = Field(
        default_factory=list,
        description="The scores: a list column, one binary score, or a column per class (`p_*`). "
        "A path such as `result.scores` names a field within a column.",
    )
    score_kind: Kind | None = Field(
        default=None, description="What the scores are, where their names do not say."
    )
    answer_field: str | None = Field(
        default=None, description="The field that holds the answer, where a model replies in JSON."
    )
    answer_pattern: str | None = Field(
        default=None,
        description="A regular expression that finds the answer in a model's text. Its last match "
        "counts, or that match's group.",
    )
    masks: bool = Field(
        default=False,
        description="A log-probability of -inf rules its class out, rather than meaning that "
        "it is outside the top k.",
    )
    members_first: bool = Field(
        default=False, description="An ensemble's array has the shape (members, rows, classes)."
    )
    positive: str | None = Field(
        default=None,
        description="The positive one of two classes. A single score is high for it.",
    )
    first_label: int | None = Field(
        default=None,
        ge=0,
        le=1,
        description="Read labels as class positions that count from this number, 0 or 1.",
    )
    label_map: dict[str, str] = Field(
        default_factory=dict,
        description="Labels, or a model's tokens and answers, to rename to a class, or to an "
        "empty text for none.",
    )
    ignore_labels: bool = Field(default=False, description="Read every row as unlabelled.")
    date_order: Literal["day_first", "month_first"] | None = Field(
        default=None,
        description="How to read 01/02/2024, if no other date in the file shows the order.",
    )
    columns: list[str] = Field(
        default_factory=list,
        description="Names for all the columns of a CSV file with no header, or of a .npy file.",
    )
    header_line: int | None = Field(
        default=None,
        ge=1,
        description="The line that holds a CSV file's header, counting from 1, if it is not found.",
    )
    delimiter: str | None = Field(
        default=None,
        pattern=r"^(tab|[\t !#-~])$",
        description="The character between a CSV file's cells, or `tab`, if it is not found.",
    )
    decimal: Literal[".", ","] | None = Field(
        default=None,
        description="The decimal mark, if the file's other numbers leave 1,234 ambiguous.",
    )
    literal_quotes: bool = Field(
        default=False, description="Read quotation marks in a CSV file as ordinary characters."
    )
    encoding: str | None = Field(
        default=None,
        description="A text file's encoding, if not UTF-8, UTF-16, UTF-32 or Windows-1252.",
    )

    @property
    def is_multilabel(self) -> bool:
        """Whether `task` is `multilabel`."""
        return self.task == MULTILABEL

    @field_validator("classes", "other_classes", "positive", "label_map", mode="before")
    @classmethod
    def _class_names_are_text(cls, value: Any) -> Any:
        if isinstance(value, dict):
            return {_as_text(old): _as_text(new) for old, new in value.items()}
        return [_as_text(name) for name in value] if isinstance(value, list) else _as_text(value)

    @field_validator("answer_pattern")
    @classmethod
    def _is_a_pattern(cls, pattern: str | None) -> str | None:
        return pattern and checked_pattern(pattern).pattern

    @field_validator("classes")
    @classmethod
    def _classes_differ(cls, classes: list[str] | None) -> list[str] | None:
        if classes is not None and not 2 <= len(classes) == len(set(classes)):
            raise ValueError("give two or more class names, each once")
        return classes


def _as_text(name: Any) -> Any:
    """YAML reads the class names 0 and true as an integer and a boolean."""
    return str(name) if isinstance(name, int) else name
