"""What a reader must know before relying on a bundle, and the verdict that follows."""

from collections.abc import Iterator

from ...model.bundle.evaluation import (
    ClassFigures,
    EvaluationRecord,
    Finding,
    Gap,
    GroupFigures,
    ProbabilityFigures,
    Verdict,
)
from ...model.promises.base import State

_FEWEST_ROWS, _FEWEST_EVENTS = 200, 30
_CLEARLY_ABOVE_NOISE = 1.6  # times the floor; a calibrated model seldom shows more
_HARMFUL_ECE = 0.03
_STEEPEST = 1.3  # a slope this far from 1, either way, is harm if that is beyond luck
_MOST_NAMED = 3


def share(value: float) -> str:
    """A percentage with enough digits to tell small rates apart.

    >>> [share(value) for value in (0.5, 0.0213, 0.00042, 0)]
    ['50.0%', '2.13%', '0.042%', '0%']
    """
    if value == 0:
        return "0%"
    return f"{value:.{1 if value >= 0.1 else 2 if value >= 0.001 else 3}%}"


def is_above_noise(figures: ProbabilityFigures) -> bool:
    """Whether the ECE is clearly more than chance alone would give."""
    return figures["ece"] > _CLEARLY_ABOVE_NOISE * figures["ece_floor"]


def judge(
    evaluation: EvaluationRecord, overall: Gap, worth: float
) -> tuple[Verdict, list[Finding]]:
    """The verdict, and the findings with the worst first. The rows are `worth` so many trials."""
    on_average = list(_miscalibrated(evaluation, overall))
    in_groups, doubts = list(_failing_groups(evaluation)), list(_too_few(evaluation, worth))
    harms, notes = list(_failing_decisions(evaluation)), list(_lopsided(evaluation))
    if not evaluation["bundle"].get("has_actions"):  # then `label` and `accept` are all there is
        harms, notes = notes + harms, []
    findings = [Finding(severity="harm", text=text) for text in (*harms, *on_average, *in_groups)]
    findings += [Finding(severity="doubt", text=text) for text in doubts]
    notes += [*_mended(evaluation), *_remedies(evaluation)]
    findings += [Finding(severity="note", text=text) for text in notes]
    if on_average:
        verdict = Verdict(trust="no", text="Its probabilities cannot be trusted on these rows.")
    elif harms:
        verdict = Verdict(trust="in part", text="Do not act on its decisions as they stand.")
    elif in_groups:
        verdict = Verdict(
            trust="in part", text="Its probabilities are right on average, but not for every group."
        )
    elif doubts:
        verdict = Verdict(
            trust="unknown", text="There is too little here to say whether it can be trusted."
        )
    else:
        verdict = Verdict(trust="yes", text="Its probabilities can be trusted on rows like these.")
    return verdict, findings


def _in_words(gap: Gap, positive: str | None) -> str:
    claimed, seen = share(gap["forecast"]), share(gap["observed"])
    interval = f"95% interval {share(gap['low'])} to {share(gap['high'])}"
    if gap["of"] == "event":
        return f"forecasts {claimed} “{positive}”, and {seen} are ({interval})"
    return f"is {claimed} sure and {seen} right ({interval})"


def _miscalibrated(evaluation: EvaluationRecord, overall: Gap) -> Iterator[str]:
    after, change = evaluation["calibrated"], evaluation["changes"]["nll"]
    slope, margin = after.get("slope", 1), after.get("slope_margin", 0)
    if overall["is_off"]:
        yield f"On average it {_in_words(overall, evaluation['bundle']['positive'])}."
    elif is_above_noise(after) and after["ece"] - after["ece_floor"] > _HARMFUL_ECE:
        yield (
            f"Its confidence is off by {100 * after['ece']:.1f} points, where chance alone would "
            f"give {100 * after['ece_floor']:.1f}."
        )
    elif abs(slope - 1) > 1.5 * margin and not 1 / _STEEPEST < slope < _STEEPEST:
        how = "extreme" if slope < 1 else "timid"
        yield f"Its forecasts are too {how}: their slope is {slope:.2f} ± {margin:.2f}, and not 1."
    if change["change"] > max(1.5 * change["margin"], 0.05 * evaluation["uncalibrated"]["nll"]):
        yield f"It is worse than the uncalibrated model: NLL is higher by {change['change']:.3f}."


def _failing_decisions(evaluation: EvaluationRecord) -> Iterator[str]:
    broken = [audit for audit in evaluation["promises"] if audit["state"] == State.BROKEN]
    yield from _first_few(
        [f"A promise is broken. {audit['finding']}" for audit in broken], "broken promises"
    )
    bundle, bands = evaluation["bundle"], evaluation["bands"]
    if broken and bundle.get("weight_kind") == "sampling" and not evaluation["counting"]["weights"]:
        yield "It was fitted with sampling weights. If these rows were sampled too, give theirs."
    for promise, name in (unmet := bundle.get("out_of_reach", [])):
        result = "every row is flagged or reviewed" if promise == "recall" else "no row is flagged"
        yield f"The {promise} that was asked for “{name}” was out of reach, so {result}."
    if bundle.get("has_actions") and len(bands) == 1 and not unmet:
        yield (
            f"Every row gets the action “{bands[0]['action']}”. Check the costs and the promises, "
            "and whether many scores are tied."
        )
    costs = evaluation.get("costs")
    if costs and costs["bundle"] - costs["margin"] > costs["nothing"]:
        yield (
            f"Its actions cost {costs['bundle']:.4g} a row, and doing nothing costs "
            f"{costs['nothing']:.4g}. Check the costs, and what any promise forces it to flag."
        )


def _lopsided(evaluation: EvaluationRecord) -> Iterator[str]:
    """A promise for all rows can be kept while a small class gets nothing from it."""
    bundle, classes = evaluation["bundle"], evaluation["classes"]
    if bundle["scores"] == "confidence":  # its classes are only right and wrong
        return
    predicted = [one["name"] for one in classes if one["predicted"]]
    present = [one["name"] for one in classes if one["rows"]]
    remedy = "Set costs or min_recall, and act on `action`."
    if bundle.get("has_actions"):
        remedy = "Act on `action`, and not on `label`, `sets` or `accept`."
    only = f"It only ever predicts “{predicted[0]}”. " if len(predicted) == 1 < len(present) else ""
    texts = [
        f"{only}{_neglect(one)} {remedy} For sets, set per to class."
        for one in classes
        if one["is_neglected"]
    ]
    yield from _first_few(texts, "classes") if texts or not only else [only + remedy]


def _neglect(one: ClassFigures) -> str:
    rows = f"{one['rows']:,} “{one['name']}” rows"
    text = f"Sets hold the true label in {share(one['coverage'])} of the {rows}"
    if wrongly := one["accepted_wrongly"]:
        text += f", and {share(wrongly)} of those rows are accepted unaided as another class"
    return f"{text}."


def _failing_groups(evaluation: EvaluationRecord) -> Iterator[str]:
    tables = [*evaluation["segments"].items(), ("cluster", evaluation["clusters"])]
    places = [
        (f"In {column} “{group['name']}” ({group['rows']:,} rows)", group["calibration"])
        for column, table in tables
        for group in (table["groups"] if table else ())
    ]
    places += [(_where(group), group["calibration"]) for group in _subgroups(evaluation)]
    places += [
        (f"When it predicts “{one['name']}” ({one['predicted']:,} rows)", one["calibration"])
        for one in evaluation["classes"]
        if one["predicted"] < evaluation["calibrated"]["rows"]
    ]
    off = sorted(
        (pair for pair in places if pair[1]["is_off"]), key=lambda pair: pair[1]["p_value"]
    )
    positive = evaluation["bundle"]["positive"]
    yield from _first_few(
        [f"{place}, it {_in_words(gap, positive)}." for place, gap in off], "groups"
    )


def _remedies(evaluation: EvaluationRecord) -> Iterator[str]:
    groups = (group for table in evaluation["segments"].values() for group in table["groups"])
    is_allowed = evaluation["bundle"].get("corrects_segments", True)
    if not is_allowed and any(group["calibration"]["is_off"] for group in groups):
        yield "To mend a segment, set select.correct_segments, and send the column to predict."


def _subgroups(evaluation: EvaluationRecord) -> list[GroupFigures]:
    return evaluation["subgroups"]["groups"] if "subgroups" in evaluation else []


def _where(group: GroupFigures) -> str:
    return f"Where {group['name']} ({group['rows']:,} rows)"


def _mended(evaluation: EvaluationRecord) -> Iterator[str]:
    """The subgroups that one map gets wrong, and the bundle does not."""
    positive = evaluation["bundle"]["positive"]
    texts = [
        f"{_where(group)}, one map for all rows {_in_words(group['one_map'], positive)}. "
        f"The bundle says {share(group['after']['forecast'])}."
        for group in _subgroups(evaluation)
        if group["one_map"]["is_off"] and not group["calibration"]["is_off"]
    ]
    yield from _first_few(texts if evaluation["bundle"]["needs_features"] else [], "groups")


def _too_few(evaluation: EvaluationRecord, worth: float) -> Iterator[str]:
    after, groups = evaluation["calibrated"], evaluation["counting"]["groups"]
    rarer = min(events := after.get("events", 0), after["rows"] - events)
    if worth < _FEWEST_ROWS:
        counted = f"{after['rows']:,} rows" + (f" in {groups:,} groups" if groups else "")
        yield f"The figures rest on only {counted}, so each is rough."
    elif "events" in after and rarer < _FEWEST_EVENTS:
        yield f"The figures rest on only {rarer} rows of the rarer class, so each is rough."


def _first_few(texts: list[str], what: str) -> Iterator[str]:
    more = len(texts) - _MOST_NAMED
    yield from texts[: _MOST_NAMED - 1]
    for text in texts[_MOST_NAMED - 1 : _MOST_NAMED]:
        yield text + f" The report has {more:,} more such {what}." * (more > 0)
