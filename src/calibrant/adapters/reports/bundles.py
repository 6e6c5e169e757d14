"""A bundle in words: its summary, its promises, and how they have held online."""

from collections import Counter
from collections.abc import Iterator

from ...model.bundle.bundle import Bundle
from ...model.bundle.evaluation import is_by_default
from ...model.promises.base import PromiseTest
from ...model.promises.costs import is_about_positive

_SUMMARY_METRICS = {"accuracy": "accuracy", "ece": "ECE", "nll": "NLL"}


def describe_bundle(bundle: Bundle) -> Iterator[str]:
    """What it takes, does and promises, how it tested, and what its fit warned of."""
    what = "labels" if bundle.schema.is_multilabel else "classes"
    yield f"Calibrant bundle of {len(bundle.classes):,} {what}"
    if bundle.evaluation:
        yield f"  Verdict: {bundle.evaluation['verdict']['text']}"
        yield from (f"    {finding['text']}" for finding in bundle.evaluation["findings"])
    if bundle.model_version:
        yield f"  Base model: {bundle.model_version}"
    yield f"  Takes: {bundle.contract}"
    yield f"  Method: {bundle.method}"
    if bundle.actions and bundle.actions.costs:
        yield f"  Costs: {bundle.actions.costs}" + f", with {bundle.positive} as positive" * (
            is_about_positive(bundle.actions.costs)
        )
    if bundle.audit_share:
        yield f"  Audit: {100 * (bundle.audit_share.audit_rate or 0):g}% of rows, by their ids"
    if bundle.is_guarded:
        yield "  Guard: on in the service, the commands and calibrant.Guard"
    if bundle.steering:
        yield "  Promises, which online recalibration holds over time and not on each batch:"
    else:
        yield "  Promises, on rows like those that it was fitted on:"
    yield from (f"    {line}" for line in describe_promises(bundle))
    yield from (f"    {line}" for line in describe_online_results(bundle))
    if evaluation := bundle.evaluation:
        before, after = dict(evaluation["uncalibrated"]), dict(evaluation["calibrated"])
        top = dict.fromkeys(("accuracy", "ece"), "top-label " * bundle.schema.is_multilabel)
        changes = (
            f"{top.get(key, '')}{title} {before[key]:.4f} -> {after[key]:.4f}"
            for key, title in _SUMMARY_METRICS.items()
        )
        rows = "cross-fitted rows" if evaluation["counting"]["cross_fitted"] else "test rows"
        rows += ", weighted" * bool(evaluation["counting"]["weights"])
        yield f"  On {after['rows']:,} {rows}: {', '.join(changes)}"
        if costs := evaluation.get("costs"):
            yield f"    Cost: {costs['bundle']:.4f} a row; {costs['nothing']:.4f} doing nothing."
        for test in evaluation["promises"]:
            if test["per"] is None and not is_by_default(evaluation, test):
                yield f"    [{test['state']}] {test['finding']}"
    yield from (f"  Warning: {note}" for note in bundle.notes)


def describe_promises(bundle: Bundle) -> Iterator[str]:
    """A line for each promise, which counts any narrower scopes that have it too."""
    promises = bundle.promises
    counts = Counter(promise.family for promise in promises)
    for promise in promises:
        if promise.scope.per is None:
            narrower = (
                f" The same for each {per} that had enough rows ({count:,})."
                for (*key, per), count in counts.items()
                if per and tuple(key) == promise.key
            )
            is_left = bundle.steering and not promise.has_controller
            left = " Online updates do not hold this one: it needs a refit." * bool(is_left)
            yield f"{promise}{''.join(narrower)}{left}"
        elif promise.is_per_label and (count := counts.pop(promise.family, 0)):
            yield (
                str(promise)
                if count == 1
                else f"For each of {count:,} labels: {promise.statement()}."
            )


def describe_online_results(bundle: Bundle) -> Iterator[str]:
    """A line for each of `online_results`."""
    for test in online_results(bundle):
        yield f"[{test.state}] Since online recalibration began, {describe_rate(test)}."


def online_results(bundle: Bundle) -> Iterator[PromiseTest]:
    """How each promise about all rows has held as served, since online recalibration began."""
    states = bundle.steering.controllers if bundle.steering else {}
    overall = (promise for promise in bundle.promises if not promise.scope.per)
    return filter(None, (promise.online_result(states) for promise in overall))


def describe_rate(test: PromiseTest) -> str:
    """A promise's figure beside its target, as a clause."""
    promise = test.promise
    observed, promised = map(promise.figure, (test.failures / test.at_risk, promise.limit))
    return (
        f"{promise.name.replace('_', ' ')} is {observed:.1%} on {test.at_risk:,.0f} labels "
        f"({promised:.1%} promised)"
    )
