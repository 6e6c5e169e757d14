"""A bundle in a few lines."""

from collections import Counter
from collections.abc import Iterator
from typing import TYPE_CHECKING

from ..metrics.intervals import rate_exceeds
from ..promises import Audit

if TYPE_CHECKING:
    from .bundle import Bundle

_SHOWN = {"accuracy": "accuracy", "ece": "ECE", "nll": "NLL"}


def summarise(bundle: "Bundle") -> Iterator[str]:
    """What it takes, does and promises, how it tested, and what its fit warned of."""
    yield f"Calibrant bundle of {len(bundle.classes):,} classes"
    if bundle.evaluation:
        yield f"  Verdict: {bundle.evaluation['verdict']['text']}"
        yield from (f"    {finding['text']}" for finding in bundle.evaluation["findings"])
    yield f"  Takes: {bundle.contract}"
    yield f"  Method: {bundle.method}"
    if bundle.actions and bundle.actions.costs:
        yield f"  Costs: {bundle.actions.costs}" + f", with {bundle.positive} as positive" * (
            "miss" in bundle.actions.costs
        )
    if bundle.audit_share:
        yield f"  Audit: {100 * (bundle.audit_share.audit_rate or 0):g}% of rows, by their ids"
    if bundle.steering:
        yield "  Promises, which steering holds over time and not on each batch:"
    else:
        yield "  Promises, on rows like those that it was fitted on:"
    yield from (f"    {line}" for line in describe_promises(bundle))
    yield from (f"    {line}" for line in describe_accounts(bundle))
    if evaluation := bundle.evaluation:
        before, after = dict(evaluation["uncalibrated"]), dict(evaluation["calibrated"])
        changes = (
            f"{title} {before[key]:.4f} -> {after[key]:.4f}" for key, title in _SHOWN.items()
        )
        rows = "cross-fitted rows" if evaluation["counting"]["cross_fitted"] else "test rows"
        rows += ", weighted" * bool(evaluation["counting"]["weights"])
        yield f"  On {after['rows']:,} {rows}: {', '.join(changes)}"
        if costs := evaluation.get("costs"):
            yield f"    Cost: {costs['bundle']:.4f} a row; {costs['nothing']:.4f} doing nothing."
        for audit in evaluation["promises"]:
            if audit["per"] is None:
                yield f"    [{audit['state']}] {audit['finding']}"
    yield from (f"  Warning: {note}" for note in bundle.notes)


def describe_promises(bundle: "Bundle") -> Iterator[str]:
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
            yield f"{promise}{''.join(narrower)}"


def describe_accounts(bundle: "Bundle") -> Iterator[str]:
    """How each promise about all rows has fared as served, ever since steering began."""
    accounts = bundle.steering.accounts if bundle.steering else {}
    for promise in bundle.promises:
        account = accounts.get(promise.title)
        if account and account.at_risk and not promise.scope.per:
            luck = float(rate_exceeds(account.failures, account.at_risk, promise.limit))
            state = Audit(promise, account.at_risk, account.failures, luck, None).state
            rates = account.failures / account.at_risk, promise.limit
            observed, promised = map(promise.figure, rates)
            yield (
                f"[{state}] Since steering began, {promise.name.replace('_', ' ')} is "
                f"{observed:.1%} on {account.at_risk:,.0f} labels ({promised:.1%} promised)."
            )
