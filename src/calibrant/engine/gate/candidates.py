"""A candidate for promotion: its outcomes on rows that it has not seen, and any regressions."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from ...core.hashing import find_hashes, hash_text, scramble
from ...core.numerics import Array
from ...core.rows import DECLARED_WEIGHTS, Rows, outcome_hashes
from ...core.statistics.intervals import Interval
from ...model.bundle.bundle import Bundle, is_incidental, out_of_reach
from ...model.bundle.multilabel import MultilabelBundle
from ...model.promises import significance
from ...model.promises.base import Promise, PromiseTest
from ...model.promises.false_alarms import FalseAlarms
from ..config.params import RegistrySettings
from ..evaluate.outcomes import Outcomes, Scored, reference_of
from ..fit.splitting import units


def learned_hashes(batches: Iterable[Rows]) -> Array:
    """The sorted hashes by which these rows, and their groups, can be recognised later.

    A row with no id is also hashed by its scores and label, if no other row has the same ones,
    because its key changes with the columns that the settings name.
    """
    identities, groups, outcomes = [], [], [np.empty(0, np.uint64)]
    for rows in batches:
        identities.append(rows.identities)
        if rows.groups is not None:
            groups.append(np.unique(_group_hashes(rows)))
        if rows.keys is not None:
            outcomes.append(outcome_hashes(rows))
    distinct, counts = np.unique(np.concatenate(outcomes), return_counts=True)
    return np.sort(np.concatenate([*identities, *groups, distinct[counts == 1]]))


def was_learned(rows: Rows, learned: Array) -> Array:
    """Which rows have a hash among the sorted `learned`. Older versions hashed row numbers."""
    hashes = [hash_text(rows.ids)]
    if rows.keys is not None:
        hashes += [rows.keys, outcome_hashes(rows)]
    if rows.groups is not None:
        hashes.append(_group_hashes(rows))
    return np.any([find_hashes(each, learned) >= 0 for each in hashes], axis=0)


def _group_hashes(rows: Rows) -> Array:
    return scramble(units(rows))  # hashed twice, so that a group never matches an id of its name


def requested_guarantees(bundle: Bundle) -> dict[str, Any]:
    """What the user asked of a bundle. Two bundles are comparable only if these are equal."""
    selection = bundle.calibrator.get_params()
    asked = {key: selection.get(key) for key in ("keep_prediction", "logits_only")}
    settings = bundle.schema.reading.settings
    asked["weight_kind"] = settings.get(DECLARED_WEIGHTS, bundle.schema.weight_kind)
    asked["group"] = settings.get("group")
    asked["audit_rate"] = bundle.audit_share and bundle.audit_share.audit_rate
    if bundle.is_guarded:  # only then, so that the stored hashes of other bundles still match
        asked["guard"] = True
    for kind, rule in bundle.rules.items():
        asked |= kind.terms(rule)
    return asked


def change_between(champion: Bundle, challenger: Bundle) -> str | None:
    """The change of classes or settings that makes the two incomparable, if there is one."""
    if champion.classes != challenger.classes:
        return "The model's classes have changed."
    if champion.correction and not challenger.calibrator.get_params().get("correct_segments"):
        return "The champion corrects by segments, and correct_segments is now off."
    before, after = requested_guarantees(champion), requested_guarantees(challenger)
    changed = [
        f"{key} from {before.get(key)} to {after.get(key)}"
        for key in before | after
        if before.get(key) != after.get(key)
    ]
    return f"The requested guarantees have changed: {', '.join(changed)}." if changed else None


@dataclass(frozen=True)
class Candidate:
    """A bundle, and its outcomes on rows that neither it nor the other candidate was fitted on."""

    bundle: Bundle
    outcomes: Outcomes

    @cached_property
    def tests(self) -> list[PromiseTest]:
        """A test of each promise about its answers and actions, at the gate's level."""
        promises = (one for one in self.bundle.promises if not isinstance(one, FalseAlarms))
        return [test.at_level(significance.GATE) for test in self.outcomes.audits(promises)]

    def broken(self) -> list[PromiseTest]:
        """The violations that sampling error, in these rows or the threshold's, cannot explain."""
        return [test for test in self.tests if test.is_broken]

    def shortfalls(self) -> list[PromiseTest]:
        """The promises whose limit is exceeded on these rows, even if by an unlucky threshold."""
        tests = (test.against_limit().at_level(significance.SHORTFALL) for test in self.tests)
        return [test for test in tests if test.is_broken]

    def out_of_reach(self) -> set[Promise]:
        """The promises that it keeps only trivially, as by accepting no row."""
        return set(out_of_reach(self.bundle))

    def has_tested(self, promise: Promise) -> bool:
        """Whether any row was at risk under its own promise of the same kind, limit and scope."""
        return any(
            (test.promise.family, test.promise.scope) == (promise.family, promise.scope)
            and test.at_risk
            for test in self.tests
        )


class Regression(NamedTuple):
    """A way in which a challenger is worse."""

    text: str
    waits: bool = True
    """Whether a person must approve the challenger. Otherwise it is only a warning."""


def efficiency_losses(
    challenger: Candidate, champion: Candidate, most: float, shortfalls: Sequence[PromiseTest] = ()
) -> Iterator[Regression]:
    """The promises whose efficiency falls by more than the share `most`.

    If the champion already violates the guarantee, as its `shortfalls` say, lower efficiency warns
    but does not block, unless it is also far below what unlimited labels would allow.
    """
    violated = {test.promise.key for test in shortfalls}
    before = {test.promise.title: test.price for test in champion.tests}
    rows, unmet = challenger.outcomes, challenger.out_of_reach()
    for test in challenger.tests:
        promise = test.promise
        if is_incidental(challenger.bundle, type(promise)):
            continue
        if text := _efficiency_loss(test, before.get(promise.title), most):
            if (ideal := promise.least_price(rows.confidence, rows.weight)) is None:
                is_needless = promise in unmet
            else:
                is_needless = bool(_efficiency_loss(test, ideal, most))
            yield Regression(text, waits=promise.key not in violated or is_needless)


def cost_rise(
    saving: Interval | None, champion: Candidate, most: float, shortfalls: Sequence[PromiseTest]
) -> Iterator[Regression]:
    """A large rise in the actions' cost. It only warns if the champion violates a guarantee."""
    if saving is not None and (costs := champion.outcomes.cost) is not None:
        before = champion.outcomes.mean(costs)
        if saving.high < 0 and -saving.estimate > most * abs(before):
            text = f"Its actions cost {before - saving.estimate:.4g} a row, against {before:.4g}."
            yield Regression(text, waits=not shortfalls)


def regressions_from_reference(
    challenger: Candidate, champion: Bundle, settings: RegistrySettings
) -> Iterator[Regression]:
    """Compare with the champion's reference rows, when the two cannot be tested on the same rows.

    The class priors may differ, so each NLL is divided by that of predicting the priors alone.
    """
    if not champion.reference or len(theirs := reference_of(champion).labelled()) < 2:
        return
    if set(champion.classes).isdisjoint(challenger.bundle.classes):  # another task altogether
        return
    ours = challenger.outcomes
    now, before = (
        ours.nll / _entropy(challenger.bundle, ours),
        theirs.nll / _entropy(champion, theirs),
    )
    if _is_significantly_above((now, ours), (before * (1 + settings.tolerance), theirs)):
        yield Regression(
            f"It is clearly worse than the champion was: its NLL is {ours.mean(now):.0%} of that "
            f"of predicting the class priors, where the champion's was {theirs.mean(before):.0%}."
        )
    if requested_guarantees(champion) == requested_guarantees(challenger.bundle):
        defaults = {test.promise.name: test for test in reversed(challenger.tests)}
        for test in defaults.values():
            column = champion.reference.get(test.promise.price_column)
            if column is None:
                continue
            if text := _efficiency_loss(test, column.mean(), settings.max_price_rise):
                yield Regression(text)


def _efficiency_loss(test: PromiseTest, before: float | None, most: float) -> str | None:
    """A sentence about the loss, if it is over `most`. Only promises about all rows count."""
    promise = test.promise
    if promise.scope.per or before is None or test.price is None:
        return None
    if promise.price_rise(before, test.price) <= most:
        return None
    name, measure = (text.replace("_", " ") for text in (promise.name, promise.price_name))
    measure = measure if "size" in measure else f"the share {measure}"
    return f"Efficiency drops for {name}: {measure} goes from {before:.2f} to {test.price:.2f}."


def _entropy(bundle: Bundle, rows: Scored) -> float:
    if isinstance(bundle, MultilabelBundle):  # as in the NLL, each label counts where it is known
        rates, known = bundle.class_prior, np.asarray(bundle.label_rates)[2] / bundle.sets.rows_
        return float(-known @ (rates * np.log(rates) + (1 - rates) * np.log1p(-rates)))
    shares = np.bincount(rows.label, rows.weight) / rows.weight.sum()
    return max(float(-shares @ np.log(np.maximum(shares, 1e-300))), 1e-6)


def _is_significantly_above(*samples: tuple[Array, Scored]) -> bool:
    """A one-sided z-test that the mean of the first sample's values is above the second's."""
    from scipy.special import ndtri

    (one, error), (other, other_error) = (rows.weighting.mean_and_error(v) for v, rows in samples)
    return bool(one - other > -ndtri(significance.GATE) * np.hypot(error, other_error))
