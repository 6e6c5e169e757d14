"""The whole of `params.yaml`, with the sections for fitting, promotion and monitoring."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from ...core.durations import seconds_in
from ...core.errors import unknown_name
from ...model.audit_sample import AuditShare
from ...model.baseline import Baseline
from ...model.calibrators.auto import DEFAULT_METHODS, Auto
from ...model.clustering import Clustering
from ...model.promises import PROMISES
from ...model.promises.costs import columns_in
from .base import Settings, declared_by
from .data import DataSettings
from .model import ComputeSettings, ModelSettings
from .multilabel import check_multilabel

Fraction = Annotated[float, Field(gt=0, lt=1)]
Count = Annotated[int, Field(ge=1)]


def _field(default: Any, description: str) -> Any:
    return Field(default=default, description=description)


class SplitSettings(Settings):
    """Which rows fit, set thresholds and test."""

    by: Literal["id", "time"] = _field(
        "id", "`id` hashes each row's id or group; `time` fits on the earliest rows."
    )
    fit: Fraction = _field(
        0.5, "The share of rows on which everything is fitted, tuned and chosen."
    )
    conformal: Fraction = _field(0.25, "The share of rows that sets thresholds. The rest test.")

    @model_validator(mode="after")
    def _leaves_test_rows(self) -> Self:
        if self.fit + self.conformal >= 1:
            raise ValueError("fit and conformal must sum to less than 1, to leave test rows.")
        return self


def _declared_by_promises(section: str, *others: Any, **defaults: Any) -> Any:
    rules = (kind.rule_type for kind in PROMISES if kind.section == section)
    return declared_by(*rules, *others, **defaults)


class ClusterSettings(declared_by(Clustering)):  # type: ignore[misc]
    """The clusters that are reported, monitored and, if asked, covered one by one."""


class FitSettings(declared_by(Auto, only=("folds",))):  # type: ignore[misc]
    """The calibrators to compare."""

    methods: dict[str, dict[str, Any] | None] = Field(
        default=DEFAULT_METHODS, min_length=1, description="Each calibrator's name and options."
    )
    max_rows: Count = _field(
        100_000, "Fits and thresholds use a seeded sample of at most this many rows."
    )

    @field_validator("methods", mode="before")
    @classmethod
    def _reject_list(cls, methods: Any) -> Any:
        if isinstance(methods, list):
            raise ValueError("write one `name: {}` per line, with any options in the braces.")
        return methods


_SELECT_KEYS = ("keep_prediction", "logits_only", "correct_segments")


class SelectSettings(declared_by(Auto, only=_SELECT_KEYS)):  # type: ignore[misc]
    """Which calibrators may be chosen."""


class ConformalSettings(_declared_by_promises("conformal", score="auto", tune=True)):  # type: ignore[misc]
    """The prediction sets. The score is tuned by default, since a bundle has fit rows for it."""

    per: str | None = _field(
        None, "Guarantee coverage in each `class`, each `cluster`, or each value of a segment."
    )

    @property
    def alphas(self) -> list[float]:
        """Every α, the default first."""
        return self.alpha if isinstance(self.alpha, list) else [self.alpha]


class DecisionSettings(_declared_by_promises("decisions", AuditShare, Baseline)):  # type: ignore[misc]
    """When to accept a prediction, what action to take, and when a row is unfamiliar."""


class EvaluateSettings(Settings):
    """The test figures."""

    bins: Count = _field(15, "The bins of ECE and of the reliability diagram.")
    ood: str | None = _field(None, "Out-of-distribution rows, in the same form as `data.path`.")


class RegistrySettings(Settings):
    """The registered model, and the gate that its versions pass."""

    name: str = Field(
        default="calibrant",
        pattern=r"^\w[\w .-]*$",
        description="The name of the MLflow experiment and model.",
    )
    approval: Literal["auto", "manual"] = _field(
        "auto", "With `manual`, a version that passes waits for `calibrant promote`."
    )
    switch: Literal["auto", "manual"] = _field(
        "auto",
        "With `manual`, a base model with a new name becomes the default only by `calibrant "
        "switch`. New projects set that.",
    )
    share_code: bool = _field(
        False,
        "An online update's MLflow model has no copy of the code that predicts, and fetches an "
        "earlier version's when it loads. New projects set that.",
    )
    confidence: Annotated[float, Field(ge=0.5, lt=1)] = _field(
        0.9, "The confidence with which a candidate must beat the champion."
    )
    tolerance: Fraction = _field(0.02, "The relative rise in NLL that still counts as no worse.")
    max_accuracy_drop: Fraction = _field(
        0.01, "A candidate that significantly loses more accuracy than this is blocked."
    )
    max_price_rise: Annotated[float, Field(gt=0)] = _field(
        0.25,
        "If a rule's efficiency (such as set size or acceptance rate) or the cost worsens by a "
        "larger share, a person decides.",
    )


class MonitorSettings(Settings):
    """Where production's rows arrive, and what counts as drift or degradation."""

    incoming: str = _field("data/incoming", "The folder for production's predictions and labels.")
    rows: Count = _field(1000, "A check reads all new rows, and older ones up to this many in all.")
    min_rows: Count = _field(200, "A check needs at least this many rows, or labels.")
    false_alarm_rate: Fraction = _field(0.05, "The chance of any false alarm in `checks` checks.")
    checks: Count = _field(100, "The number of checks that share that chance.")
    min_shift: Fraction = _field(
        0.1, "The smallest drift in a distribution that counts as a shift."
    )
    min_harm: Fraction = _field(
        0.02, "The smallest degradation in accuracy, ECE or coverage that counts."
    )
    labels: Literal["fair", "by_score", "audit"] | None = _field(
        None,
        "How rows get their labels. With null, the monitor checks that they are representative.",
    )
    mature_after: str | None = _field(
        None, "How long until a row's label is complete, such as `60d`, `12h` or `4w`."
    )
    retention: str | None = _field(
        None, "How long to keep production's rows and labels, such as `400d`. Null keeps all."
    )
    overdue_after: str | None = _field(
        None, "With no run for this long, one is overdue. Null goes by `--cron`, or else is `2d`."
    )

    @field_validator("mature_after", "retention", "overdue_after", mode="before")
    @classmethod
    def _is_a_duration(cls, text: Any) -> Any:
        if text is not None:
            seconds_in(str(text))
        return text

    @model_validator(mode="after")
    def _keeps_rows_until_mature(self) -> Self:
        kept, mature = self.retention, self.mature_after
        if kept and mature and seconds_in(kept) <= seconds_in(mature):
            raise ValueError("retention must be longer than mature_after, or no label would count.")
        return self


class RecalibrateSettings(Settings):
    """Online recalibration, the rows that a refit learns from, and where alerts go."""

    steer: bool = _field(
        False, "Recalibrate online with each batch of representative labels. New projects set it."
    )
    rows: Count = _field(2000, "A refit takes all labels since the shift, and at least this many.")
    min_labels: Count = _field(500, "With fewer labelled rows, a shift alerts and does not refit.")
    webhook: str | None = _field(
        None, "A URL to which alerts are posted as JSON. `CALIBRANT_WEBHOOK` overrides it."
    )

    @field_validator("webhook", mode="before")
    @classmethod
    def _is_a_url(cls, url: Any) -> Any:
        if url is not None and not str(url).startswith(("http://", "https://")):
            raise ValueError("It must start with http:// or https://.")  # the value is a secret
        return url


class Params(Settings):
    """Every setting of a project. Outside a project, commands use the defaults.

    It takes the keys of `params.yaml`, with a dict for each section. They are listed in
    docs/params.md. It is frozen, and refuses unknown keys.

    Example:
        >>> from calibrant.config import Params
        >>> params = Params(seed=1, conformal={"alpha": 0.05})
        >>> params.conformal.alpha, params.split.fit
        (0.05, 0.5)
    """

    seed: int = Field(default=0, ge=0, lt=2**32, description="Seeds every random choice.")
    plugins: list[str] = Field(
        default_factory=list, description="Python files that register calibrators of your own."
    )
    data: DataSettings = Field(default_factory=DataSettings)
    model: ModelSettings = Field(default_factory=ModelSettings)
    compute: ComputeSettings = Field(default_factory=ComputeSettings)
    split: SplitSettings = Field(default_factory=SplitSettings)
    cluster: ClusterSettings = Field(default_factory=ClusterSettings)
    fit: FitSettings = Field(default_factory=FitSettings)
    select: SelectSettings = Field(default_factory=SelectSettings)
    conformal: ConformalSettings = Field(default_factory=ConformalSettings)
    decisions: DecisionSettings = Field(default_factory=DecisionSettings)
    evaluate: EvaluateSettings = Field(default_factory=EvaluateSettings)
    registry: RegistrySettings = Field(default_factory=RegistrySettings)
    monitor: MonitorSettings = Field(default_factory=MonitorSettings)
    recalibrate: RecalibrateSettings = Field(default_factory=RecalibrateSettings)

    @model_validator(mode="after")
    def _reads_cost_columns(self) -> Self:
        """A user's copy of the `extract` stage passes on `data` alone."""
        columns = list(dict.fromkeys([*self.data.cost_columns, *columns_in(self.decisions.costs)]))
        if columns != self.data.cost_columns:
            vars(self)["data"] = self.data.model_copy(update={"cost_columns": columns})
        return self

    @model_validator(mode="after")
    def _sections_agree(self) -> Self:
        if self.data.is_multilabel:
            check_multilabel(self)
        if self.decisions.max_total_error and not self.data.fallback:
            raise ValueError(
                "decisions.max_total_error needs data.fallback (--fallback), the column of the "
                "second model's answers."
            )
        for name in ("costs", "min_recall", "min_precision", "review_capacity"):
            if self.decisions.max_total_error and getattr(self.decisions, name):
                raise ValueError(
                    f"decisions.max_total_error and decisions.{name} would each decide which rows "
                    "the model answers, and neither would hold. Set one."
                )
        groupings = ["class", "cluster", *self.data.segments]
        if self.conformal.per not in (None, *groupings):
            problem = unknown_name("conformal.per", self.conformal.per, groupings)
            raise ValueError(f"{problem} A segment must also be listed in data.segments.")
        if self.conformal.energy and self.conformal.entropy:
            raise ValueError("conformal.energy and conformal.entropy are alternatives. Set one.")
        if self.conformal.per == "cluster" and self.select.logits_only:
            raise ValueError(
                "conformal.per: cluster needs features, but select.logits_only is set."
            )
        if self.split.by == "time" and self.data.time is None:
            raise ValueError("split.by is time, so data.time must name a column.")
        return self
