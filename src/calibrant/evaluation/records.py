"""An evaluation as it is written to JSON, and read by the report, MLflow and users' stages."""

from typing import Any, NotRequired, TypedDict

from ..calibrators.selection import Selection
from ..core.formats import StoredFormat
from ..promises.audit import AuditRecord

EVALUATION_FORMAT = StoredFormat([lambda evaluation: {"promises": []} | evaluation])
"""Version 2 adds the audit of each promise. Version 1 has no `format_version`."""


class ProbabilityFigures(TypedDict):
    """How good some probabilities are."""

    rows: int
    accuracy: float
    confidence: float
    ece: float
    ece_floor: float
    nll: float
    brier: float
    auc: NotRequired[float]


class Change(TypedDict):
    """A paired change in a mean, with the half-width of its 95% interval."""

    change: float
    margin: float


class SetFigures(TypedDict):
    """The prediction sets at one α."""

    alpha: float
    coverage: float
    coverage_low: float
    coverage_high: float
    mean_size: float
    empty_rate: float
    single_rate: float
    class_coverage_gap: float
    size_stratified_gap: float


class DecisionFigures(TypedDict):
    """The shares of rows that were accepted and flagged."""

    accepted_rate: float
    unfamiliar_rate: float
    accepted_error: NotRequired[float]


class ForeignFigures(DecisionFigures):
    """The same on out-of-distribution rows."""

    rows: int
    mean_size: float
    empty_rate: float
    energy_auroc: NotRequired[float]


class ReliabilityPoint(TypedDict):
    """One bin of confidence, with the 95% interval of its accuracy."""

    confidence: float
    accuracy: float
    rows: float
    low: float
    high: float


class RiskPoint(TypedDict):
    """What one threshold of confidence accepts."""

    accepted: float
    error: float
    threshold: float


class TemperaturePoint(TypedDict):
    """The quartiles of the temperature at one logit gap."""

    gap: float
    low: float
    temperature: float
    high: float


class RangeFigures(TypedDict):
    """The rows in one range of set sizes or of ranks."""

    range: str
    rows: int
    coverage: float
    mean_size: float


class ClassFigures(TypedDict):
    """The sets of one class's rows."""

    name: str
    rows: int
    coverage: float
    mean_size: float


class ForecastAndRate(TypedDict):
    """The mean forecast, and how often it came true."""

    forecast: float
    observed: float


class GroupFigures(TypedDict):
    """One cluster, or one value of a segment."""

    name: str
    rows: int
    before: ForecastAndRate
    after: ForecastAndRate
    coverage: float
    classes: list[list[Any]]
    """The most common ones, each as its name and share."""
    features: NotRequired[list[list[Any]]]
    """Those that set it apart, each as its name and shift."""


class GroupTable(TypedDict):
    """The largest of some groups, and the cluster ECE over all of them."""

    count: int
    before: float
    after: float
    groups: list[GroupFigures]


class BundleFacts(TypedDict):
    """What the report says of the bundle itself."""

    classes: int
    positive: str | None
    scores: str
    precision: str
    method: str
    selection: Selection | None
    keeps_prediction: bool
    needs_features: bool
    recipes: list[str]
    per: str | None
    conformal_rows: int
    set_notes: list[str]
    escalation: str
    max_error: float
    threshold: float | None
    false_alarm_rate: float | None
    warnings: list[str]


class Headline(TypedDict):
    """The single numbers: what goes in `reports/metrics.json`."""

    uncalibrated: ProbabilityFigures
    calibrated: ProbabilityFigures
    conformal: SetFigures
    decisions: DecisionFigures
    out_of_distribution: NotRequired[ForeignFigures]


class EvaluationRecord(Headline):
    """All that is known of a bundle on some labelled rows."""

    format_version: int
    promises: list[AuditRecord]
    changes: dict[str, Change]
    alphas: list[SetFigures]
    bundle: BundleFacts
    reliability: dict[str, list[ReliabilityPoint]]
    risk_coverage: list[RiskPoint]
    temperature: list[TemperaturePoint]
    sizes: list[RangeFigures]
    ranks: list[RangeFigures]
    classes: list[ClassFigures]
    clusters: GroupTable | None
    segments: dict[str, GroupTable]


def current(evaluation: EvaluationRecord) -> EvaluationRecord:
    """An evaluation that any release wrote, as this one would."""
    version = evaluation.get("format_version", 1)
    return EVALUATION_FORMAT.upgraded(evaluation, version, "The evaluation")
