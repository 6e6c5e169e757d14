"""An evaluation's findings, which a reader must know before relying on it, and its verdict."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np

from ...core.numerics import Array
from ...core.statistics import two_sample
from ...core.statistics.sampling import Sampling
from ...model.bundle.evaluation import (
    ClassFigures,
    EvaluationRecord,
    Finding,
    Gap,
    GroupFigures,
    ProbabilityFigures,
    Severity,
    Topic,
    Trust,
    Verdict,
    is_by_default,
)
from ...model.promises.base import PromiseRecord, State
from ...model.promises.costs import REVIEW
from .outcomes import Scored

OF_PROBABILITIES: dict[Trust, str] = {
    "yes": "Its probabilities can be trusted on rows like these.",
    "in part": "Its probabilities cannot be trusted in every group.",
    "no": "Its probabilities cannot be trusted on these rows.",
    "unknown": "There is too little data to say whether its probabilities can be trusted.",
}
VERDICT_ERROR_RATE = 0.01
"""The most often that calibrated probabilities are said not to be trusted."""
MAY_BE_MISREAD = (
    "Whether its probabilities can be trusted is unknown: the scores or labels may be misread."
)

_LEVEL = VERDICT_ERROR_RATE / 5  # for each test, counting both gaps of two classes
_ONLY_ACCEPT = "Do not use `accept`, whose promise is broken. That does not affect `action`."
_FEWEST_ROWS, _FEWEST_EVENTS = 200, 30
_CLEARLY_ABOVE_NOISE = 1.6  # times the floor; a calibrated model seldom shows more
_LARGE_ECE = 0.03
_LARGE_SLOPE = 1.3  # or its inverse; the slope must also differ significantly from 1
_LARGE_RISE = 0.05  # of the model's own NLL
_LARGE_GAP = 0.15  # of the rate
_MANY_REVIEWS = 0.2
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
    """Whether the ECE is clearly more than sampling noise alone would give."""
    return figures["ece"] > _CLEARLY_ABOVE_NOISE * figures["ece_floor"]


def judge(
    evaluation: EvaluationRecord,
    rows: Scored,
    overall: Gap,
    effective_size: float,
    by_amount: Iterable[str] = (),
) -> tuple[Verdict, list[Finding]]:
    """The verdict, and the findings with the worst first."""
    signs = list(_signs_of_miscalibration(evaluation, rows, overall))
    clear = [text for text, p_value in signs if p_value < _LEVEL]
    unclear = [f"{text} That may be chance." for text, p_value in signs if p_value >= _LEVEL]
    in_groups = [*by_amount, *_failing_groups(evaluation)]
    too_few = [*_small_sample(evaluation, effective_size), *_possibly_worse(evaluation), *unclear]
    in_decisions = [
        *_findings("harm", "promises", _broken_promises(evaluation)),
        *_findings("harm", "targets", _missed_targets(evaluation)),
    ]
    of_accept = _broken(evaluation, by_default=True)
    neglected, notes = list(_neglected_classes(evaluation)), list[Finding]()
    if evaluation["bundle"].get("has_actions"):
        notes = _findings("note", "classes", neglected)
    else:  # then `label` and `accept` are all there is
        in_decisions = _findings("harm", "classes", neglected) + in_decisions
    findings = [
        *in_decisions,
        *_findings("harm", "calibration", clear),
        *_findings("harm", "groups", in_groups),
        *_findings("doubt", "sample", too_few),
        *notes,
        *_findings("note", "promises", (f"{_ONLY_ACCEPT} {t['finding']}" for t in of_accept)),
        *_findings("note", "targets", _many_reviews(evaluation)),
        *_findings("note", "corrected", _corrected_subgroups(evaluation)),
        *_findings("note", "groups", _remedies(evaluation)),
    ]
    trust: Trust = "no" if clear else "in part" if in_groups else "unknown" if too_few else "yes"
    text = OF_PROBABILITIES[trust]
    if in_decisions and not clear:
        text = f"{text} Its decisions need attention."
        return Verdict(trust="in part", text=text, probabilities=trust), findings
    return Verdict(trust=trust, text=text), findings


def _findings(severity: Severity, topic: Topic, texts: Iterable[str]) -> list[Finding]:
    return [Finding(severity=severity, text=text, topic=topic) for text in texts]


def allow_for_label_bias(evaluation: EvaluationRecord, bias: str | None) -> None:
    """If the labelled rows are not representative, nothing that they show is known of the rest."""
    if bias:
        text = (
            "Whether its probabilities can be trusted is unknown: the labels are a biased sample."
        )
        evaluation["verdict"] = Verdict(trust="unknown", text=text)
        evaluation["findings"].insert(0, Finding(severity="doubt", text=bias, topic="input"))
        for test in (*evaluation["promises"], *evaluation["trade_offs"]):
            test["state"] = str(State.UNKNOWN)


def allow_for_misreading(evaluation: EvaluationRecord, problems: Iterable[str]) -> None:
    """If the scores and labels are implausible together, figures that look good prove nothing."""
    for problem in problems:
        evaluation["findings"].insert(0, Finding(severity="doubt", text=problem, topic="input"))
        if evaluation["verdict"]["trust"] != "no":
            evaluation["verdict"] = Verdict(trust="unknown", text=MAY_BE_MISREAD)


def gaps_by_amount(rows: Scored, amounts: Mapping[str, Array]) -> Iterator[str]:
    """Errors on large amounts cost most, so calibration is also tested with those as weights."""
    for name, values in amounts.items():
        weighting = Sampling(np.abs(values) * rows.weight, rows.group)
        forecast, observed = weighting.mean(rows.forecast), weighting.mean(rows.happened)
        if not (shares := weighting.weigh(np.ones(len(rows)))).any():
            continue
        noise = np.sqrt((shares / shares.sum()) ** 2 @ (rows.forecast * (1 - rows.forecast)))
        noise = max(noise, weighting.mean_and_error(rows.happened - rows.forecast)[1])
        if abs(observed - forecast) > max(3 * noise, _LARGE_GAP * min(forecast, 1 - forecast)):
            yield (
                f"Weighted by “{name}”, the mean probability is {share(forecast)} and the observed "
                f"rate is {share(observed)}, so the costs are misjudged. Give it as a feature too."
            )


def _many_reviews(evaluation: EvaluationRecord) -> Iterator[str]:
    names = {test["name"] for test in evaluation["promises"]}
    if evaluation["bundle"].get("has_actions") and not names & {"review_share", "total_error"}:
        for band in evaluation["bands"]:
            if band["action"] == REVIEW and band["share"] > _MANY_REVIEWS:
                yield f"It reviews {band['share']:.0%} of rows. To cap that, set `review_capacity`."


def amounts_as_weights(rows: Scored) -> Iterator[str]:
    """How few rows the intervals rest on, if the weights cannot be taken for counts of rows."""
    if rows.has_amounts:
        yield (
            "The weights look like amounts, and not counts of rows. So the intervals are those of "
            f"{len(rows):,} rows, whose effective sample size is "
            f"{rows.weighting.size(len(rows)):,.0f}."
        )


def other_classes(rows: Scored, classes: Sequence[str]) -> Iterator[str]:
    """How many labelled rows are of a class that the model lacks, if any are."""
    if (is_other := rows.label >= len(classes)).any():
        yield (
            f"{share(rows.mean(is_other))} of the labelled rows are of a class that the model "
            "lacks. Each counts as an error, and as a miss of its set. Only retraining fixes that."
        )


def _describe_gap(gap: Gap, positive: str | None) -> str:
    predicted, observed = share(gap["forecast"]), share(gap["observed"])
    interval = f"95% interval {share(gap['low'])} to {share(gap['high'])}"
    if gap["of"] == "labels":
        return f"of the labels with a probability near {predicted}, {observed} apply ({interval})"
    if gap["of"] == "event":
        return (
            f"the mean probability is {predicted} for “{positive}” and the observed rate is "
            f"{observed} ({interval})"
        )
    return f"mean confidence is {predicted} and accuracy is {observed} ({interval})"


def _signs_of_miscalibration(
    evaluation: EvaluationRecord, rows: Scored, overall: Gap
) -> Iterator[tuple[str, float]]:
    """The clearest flaw of the probabilities that is large, and any rise in NLL, with p-values."""
    from scipy.special import ndtr

    after, change, found = evaluation["calibrated"], evaluation["changes"]["nll"], []
    slope, margin = after.get("slope", 1), after.get("slope_margin", 0)
    if overall["is_off"]:
        text = f"Over all rows, {_describe_gap(overall, evaluation['bundle']['positive'])}."
        found.append((text, overall["p_value"]))
    if is_above_noise(after) and after["ece"] - after["ece_floor"] > _LARGE_ECE:
        text = (
            f"Its confidence is off by {100 * after['ece']:.1f} points (ECE), where sampling noise "
            f"alone would give {100 * after['ece_floor']:.1f}."
        )
        some = rows.as_representative()
        found.append((text, two_sample.calibration_test(some.confidence, some.correct)))
    if abs(slope - 1) > 1.5 * margin and not 1 / _LARGE_SLOPE < slope < _LARGE_SLOPE:
        how = "overconfident" if slope < 1 else "underconfident"
        text = f"It is {how}: the calibration slope is {slope:.2f} ± {margin:.2f}, and should be 1."
        found.append((text, 2 * ndtr(-1.96 * abs(slope - 1) / (margin or 1e-9))))
    yield from sorted(found, key=lambda sign: sign[1] >= _LEVEL)[:1]
    if change["change"] > max(
        1.5 * change["margin"], _LARGE_RISE * evaluation["uncalibrated"]["nll"]
    ):
        text = f"It is worse than the uncalibrated model: NLL is higher by {change['change']:.3f}."
        yield text, ndtr(-1.96 * change["change"] / (change["margin"] or 1e-9))


def _broken(evaluation: EvaluationRecord, by_default: bool) -> list[PromiseRecord]:
    broken = (test for test in evaluation["promises"] if test["state"] == State.BROKEN)
    return [test for test in broken if is_by_default(evaluation, test) == by_default]


def _broken_promises(evaluation: EvaluationRecord) -> Iterator[str]:
    broken = _broken(evaluation, by_default=False)
    yield from _first_few(
        [f"A promise is broken. {test['finding']}" for test in broken], "broken promises"
    )
    was_sampled = evaluation["bundle"].get("weight_kind") == "sampling"
    if broken and was_sampled and not evaluation["counting"]["weights"]:
        yield "It was fitted with sampling weights. If these rows were sampled too, give theirs."


def _missed_targets(evaluation: EvaluationRecord) -> Iterator[str]:
    bundle, bands = evaluation["bundle"], evaluation["bands"]
    unmet = bundle.get("out_of_reach", [])
    results = {"recall": "every row is flagged or reviewed", "precision": "no row is flagged"}
    yield from _first_few(
        [f"The target {p} for “{name}” is out of reach, so {results[p]}." for p, name in unmet],
        "targets",
    )
    if "cascade" in evaluation and all(
        test["name"] != "total_error" for test in evaluation["promises"]
    ):
        yield "The limit on the cascade's total error is out of reach, so nothing bounds it."
    if bundle.get("has_actions") and len(bands) == 1 and not (unmet or "cascade" in evaluation):
        yield (
            f"Every row gets the action “{bands[0]['action']}”. Check the costs and the promises, "
            "and whether many scores are tied."
        )
    costs = evaluation.get("costs")
    if costs and costs["bundle"] - costs["margin"] > costs["nothing"]:
        yield (
            f"Its actions cost {costs['bundle']:.4g} per row, and doing nothing costs "
            f"{costs['nothing']:.4g}. Check the costs, and what any promise forces it to flag."
        )


def _neglected_classes(evaluation: EvaluationRecord) -> Iterator[str]:
    """A marginal guarantee can hold while a rare class has almost no coverage."""
    bundle, classes = evaluation["bundle"], evaluation["classes"]
    if bundle["scores"] == "confidence":  # its classes are only right and wrong
        return
    predicted = [one["name"] for one in classes if one["predicted"]]
    present = [one["name"] for one in classes if one["rows"]]
    remedy = "Set `costs` or `min_recall`, and act on `action`."
    if bundle.get("has_actions"):
        remedy = "This affects `label`, `sets` and `accept`, but not `action`."
    only = f"It only ever predicts “{predicted[0]}”. " if len(predicted) == 1 < len(present) else ""
    texts = [
        f"{only}{_describe_neglect(one)} {remedy} For sets, set `per` to `class`."
        for one in classes
        if one["is_neglected"]
    ]
    yield from _first_few(texts, "classes") if texts or not only else [only + remedy]


def _describe_neglect(one: ClassFigures) -> str:
    rows = f"{one['rows']:,} “{one['name']}” rows"
    text = f"Sets hold the true label in {share(one['coverage'])} of the {rows}"
    if wrongly := one["accepted_wrongly"]:
        text += f", and {share(wrongly)} of those rows are wrongly accepted as another class"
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
        (f"On rows predicted as “{one['name']}” ({one['predicted']:,} rows)", one["calibration"])
        for one in evaluation["classes"]
        if one["predicted"] < evaluation["calibrated"]["rows"]
    ]
    off = sorted(
        (pair for pair in places if pair[1]["is_off"]), key=lambda pair: pair[1]["p_value"]
    )
    positive = evaluation["bundle"]["positive"]
    yield from _first_few(
        [f"{place}, {_describe_gap(gap, positive)}." for place, gap in off], "groups"
    )
    labels = [one for one in evaluation.get("labels", ()) if one["calibration"]["is_off"]]
    yield from _first_few(
        [
            f"On {one['rows']:,} rows, {_describe_gap(one['calibration'], one['name'])}."
            for one in labels
        ],
        "labels",
    )


def _remedies(evaluation: EvaluationRecord) -> Iterator[str]:
    groups = (group for table in evaluation["segments"].values() for group in table["groups"])
    is_allowed = evaluation["bundle"].get("corrects_segments", True)
    if not is_allowed and any(group["calibration"]["is_off"] for group in groups):
        yield "To correct a segment, set `select.correct_segments`, and send its column too."


def _subgroups(evaluation: EvaluationRecord) -> list[GroupFigures]:
    return evaluation["subgroups"]["groups"] if "subgroups" in evaluation else []


def _where(group: GroupFigures) -> str:
    return f"Where {group['name']} ({group['rows']:,} rows)"


def _corrected_subgroups(evaluation: EvaluationRecord) -> Iterator[str]:
    """The subgroups that are miscalibrated with a global calibrator, but not with the bundle."""
    texts = [
        f"Corrected: {_where(group)[0].lower()}{_where(group)[1:]}, the observed rate is "
        f"{share(group['one_map']['observed'])} and the bundle predicts "
        f"{share(group['after']['forecast'])}. A global calibrator would predict "
        f"{share(group['one_map']['forecast'])}."
        for group in _subgroups(evaluation)
        if group["one_map"]["is_off"] and not group["calibration"]["is_off"]
    ]
    yield from _first_few(texts if evaluation["bundle"]["needs_features"] else [], "groups")


def _small_sample(evaluation: EvaluationRecord, effective_size: float) -> Iterator[str]:
    after, groups = evaluation["calibrated"], evaluation["counting"]["groups"]
    rarer = min(events := after.get("events", 0), after["rows"] - events)
    if effective_size < _FEWEST_ROWS:
        counted = f"{after['rows']:,} rows" + (f" in {groups:,} groups" if groups else "")
        yield f"The metrics are based on only {counted}, so they are imprecise."
    elif "events" in after and rarer < _FEWEST_EVENTS:
        yield f"The rarer class has only {rarer} rows, so the metrics are imprecise."


def _possibly_worse(evaluation: EvaluationRecord) -> Iterator[str]:
    """A large rise in NLL from a few rows is not significant, but is no ground for trust."""
    before, change = evaluation["uncalibrated"]["nll"], evaluation["changes"]["nll"]
    if _LARGE_RISE * before < change["change"] <= 1.5 * change["margin"]:
        yield (
            f"It may be worse than the uncalibrated model: NLL went from {before:.3f} to "
            f"{before + change['change']:.3f}, though on too few errors to be sure."
        )


def _first_few(texts: list[str], what: str) -> Iterator[str]:
    more = len(texts) - _MOST_NAMED
    yield from texts[: _MOST_NAMED - 1]
    for text in texts[_MOST_NAMED - 1 : _MOST_NAMED]:
        yield f"{text} The report has {more:,} more such {what}." if more > 0 else text
