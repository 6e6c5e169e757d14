"""An evaluation as it is written to JSON, and read by the report, MLflow and users' stages."""

from typing import Any, Literal, NotRequired, TypedDict

from ...core.persistence import StoredFormat
from ..calibrators.selection import Selection
from ..promises.base import PromiseRecord


def _add_verdict(evaluation: Any) -> Any:
    """Version 2 adds the verdict and the tests of promises. Version 1 has no `format_version`."""
    verdict = {
        "trust": "unknown",
        "text": "An earlier Calibrant made these figures. Run: dvc repro",
    }
    counting = {"weights": None, "groups": None, "cross_fitted": False}
    lists = dict.fromkeys(("promises", "findings", "trade_offs", "bands"), ())
    return {"verdict": verdict, "counting": counting, **lists, **evaluation}


EVALUATION_FORMAT = StoredFormat([_add_verdict])

Severity = Literal["harm", "doubt", "note"]
Topic = Literal[
    "input", "promises", "targets", "classes", "calibration", "groups", "sample", "corrected"
]
"""What a finding is about, which decides the next step. `corrected` is a success."""

Trust = Literal["yes", "in part", "no", "unknown"]

GapKind = Literal["confidence", "event", "labels"]
"""Whose probability a gap is in: the prediction's, one class's, or those of many labels."""


class ProbabilityFigures(TypedDict):
    """The metrics of one set of probabilities."""

    rows: int
    accuracy: float
    confidence: float
    ece: float
    ece_floor: float
    nll: float
    brier: float
    auc: NotRequired[float]
    # With two classes, the rest describe the positive one. Bounds are of 95% intervals.
    events: NotRequired[int]
    forecast_rate: NotRequired[float]
    event_rate: NotRequired[float]
    event_rate_low: NotRequired[float]
    event_rate_high: NotRequired[float]
    average_precision: NotRequired[float]
    slope: NotRequired[float]
    slope_margin: NotRequired[float]
    intercept: NotRequired[float]
    intercept_margin: NotRequired[float]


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
    class_coverage_gap: NotRequired[float]
    size_stratified_gap: NotRequired[float]


class DecisionFigures(TypedDict):
    """The shares of rows that were accepted and flagged."""

    accepted_rate: float
    unfamiliar_rate: float
    accepted_error: NotRequired[float]


class OutOfDistributionFigures(DecisionFigures):
    """The same on out-of-distribution rows."""

    rows: int
    mean_size: float
    empty_rate: float
    energy_auroc: NotRequired[float]


class ReliabilityPoint(TypedDict):
    """One bin of a reliability diagram, with the 95% interval of its observed rate."""

    confidence: float
    accuracy: float
    rows: float
    low: float
    high: float


class RiskPoint(TypedDict):
    """One point of the risk-coverage curve of selective classification."""

    accepted: float
    error: float
    threshold: float


class CascadePoint(TypedDict):
    """A cascade's total error when a share of the rows is deferred."""

    deferred: float
    error: float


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
    """One class: the sets and decisions of its own rows, and the rows predicted to be of it."""

    name: str
    rows: int
    coverage: float
    coverage_high: NotRequired[float]
    """The upper end of its 95% interval."""
    confused_with: NotRequired[list[list[Any]]]
    """The classes in most of its errors, in either direction, each as its name and share."""
    mean_size: float
    accepted_wrongly: float
    """The share of its rows that were accepted as another class."""
    is_neglected: bool
    """Whether its coverage is under half the target, and significantly below the target."""
    predicted: int
    calibration: "Gap"


class LabelFigures(TypedDict):
    """One label of multi-label rows, on the rows where it is known."""

    name: str
    rows: int
    before: float
    """The model's own mean probability."""
    calibration: "Gap"
    coverage: float | None
    """The share of the rows that have it whose sets hold it."""
    recall: float | None
    precision: float | None
    """These two are of the labels that are assigned."""


class Gap(TypedDict):
    """The mean predicted probability of some rows, against their observed rate."""

    of: GapKind
    forecast: float
    observed: float
    low: float
    high: float
    p_value: float
    """With a Bonferroni correction for the number of groups."""
    is_off: bool
    """Whether the gap is both statistically significant and large."""


class ForecastAndRate(TypedDict):
    """The mean predicted probability, and the observed rate."""

    forecast: float
    observed: float


class GroupFigures(TypedDict):
    """One cluster, one subgroup, or one value of a segment."""

    name: str
    rows: int
    before: ForecastAndRate
    after: ForecastAndRate
    calibration: Gap
    """After calibration. With two classes, the positive one's, unless only confidence is off."""
    coverage: float
    classes: list[list[Any]]
    """The most common ones, each as its name and share."""
    features: NotRequired[list[list[Any]]]
    """The most distinctive features, each as its name and its shift from the mean."""
    one_map: NotRequired[Gap]
    """For a subgroup, the gap left by a global calibrator, which sees no features."""


class GroupTable(TypedDict):
    """The most miscalibrated groups, and the cluster ECE over all of them."""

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
    segments: NotRequired[list[str]]
    """The segment columns that it needs in order to predict."""
    corrects_segments: NotRequired[bool]
    recipes: list[str]
    per: str | None
    conformal_rows: int
    set_notes: list[str]
    task: NotRequired[str]
    """It is `multilabel` if it is there, and the next four are then absent."""
    escalation: NotRequired[str]
    max_error: NotRequired[float]
    threshold: NotRequired[float | None]
    false_alarm_rate: NotRequired[float | None]
    warnings: list[str]
    has_actions: NotRequired[bool]
    is_default_limit: NotRequired[bool]
    """Whether `max_error` has its default value, and so is no target of the user's."""
    out_of_reach: NotRequired[list[list[str]]]
    """Each unattainable promise of recall or precision, as its name and its class."""
    weight_kind: NotRequired[str]


class Band(TypedDict):
    """The rows that get one action."""

    action: str
    rows: int
    share: float
    event_rate: float | None
    """The rate of the positive class or, with more classes, of the action's own class."""
    low: float | None
    high: float | None
    share_of_events: float | None


class CostFigures(TypedDict):
    """The mean cost of a row."""

    bundle: float
    margin: float
    """The half-width of its 95% interval."""
    uncalibrated: float
    """The cost of the cheapest actions under the model's own probabilities."""
    nothing: float
    """The cost of flagging no row or, with more classes, of the cheapest constant class."""


class Counting(TypedDict):
    """How the rows were weighted, grouped and held out."""

    weights: str | None
    groups: int | None
    cross_fitted: bool
    """Whether each row was scored by a bundle that was fitted without it."""


class Finding(TypedDict):
    """Something that a reader must know before relying on the bundle."""

    severity: Severity
    text: str
    topic: NotRequired[Topic]


class Verdict(TypedDict):
    """Whether the bundle can be trusted."""

    trust: Trust
    text: str
    probabilities: NotRequired[Trust]
    """The same of its probabilities alone, if its decisions are what lowers `trust`."""


class Headline(TypedDict):
    """The scalar metrics: what goes in `reports/metrics.json`."""

    uncalibrated: ProbabilityFigures
    calibrated: ProbabilityFigures
    conformal: SetFigures
    decisions: DecisionFigures
    costs: NotRequired[CostFigures]
    out_of_distribution: NotRequired[OutOfDistributionFigures]


class EvaluationRecord(Headline):
    """The full evaluation of a bundle on some labelled rows."""

    format_version: int
    verdict: Verdict
    findings: list[Finding]
    """The worst first."""
    counting: Counting
    promises: list[PromiseRecord]
    trade_offs: list[PromiseRecord]
    """The same promises at other targets."""
    bands: list[Band]
    event_reliability: NotRequired[dict[str, list[ReliabilityPoint]]]
    changes: dict[str, Change]
    alphas: list[SetFigures]
    bundle: BundleFacts
    reliability: dict[str, list[ReliabilityPoint]]
    risk_coverage: list[RiskPoint]
    cascade: NotRequired[list[CascadePoint]]
    temperature: list[TemperaturePoint]
    sizes: list[RangeFigures]
    ranks: list[RangeFigures]
    classes: list[ClassFigures]
    labels: NotRequired[list[LabelFigures]]
    """In place of `classes`, for multi-label rows."""
    clusters: GroupTable | None
    segments: dict[str, GroupTable]
    subgroups: NotRequired[GroupTable]
    """The groups that a global calibrator leaves miscalibrated, the worst first."""


def is_by_default(evaluation: EvaluationRecord, test: PromiseRecord) -> bool:
    """Whether this is a promise about `accept`, in a bundle that acts by another rule."""
    bundle = evaluation["bundle"]
    is_unasked = bundle.get("has_actions", False) and bundle.get("is_default_limit", False)
    return test["name"] == "accepted_error" and is_unasked


def current(evaluation: EvaluationRecord) -> EvaluationRecord:
    """Upgrade an evaluation that any release wrote to the current format."""
    version = evaluation.get("format_version", 1)
    return EVALUATION_FORMAT.upgraded(evaluation, version, "The evaluation")
