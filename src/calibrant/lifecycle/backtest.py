"""A backtest: the loop's turns, the fit, the gate and steering, run over rows in time order."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace

import numpy as np

from ..bundle import Bundle
from ..config.params import Params
from ..core.errors import InputError, collected_cautions
from ..core.labels import NO_LABEL
from ..core.numerics import Array
from ..core.rows import Rows
from ..evaluation.outcomes import Outcomes, observe
from ..fitting.bundling import fit_bundle
from ..fitting.splitting import sample_rows, split_rows
from ..promises import Promise
from .history import Arrival, Period, Production, are_dates
from .judging import Champion, judge
from .learned import learned_hashes
from .loop import Turn
from .policy import Action

Labelling = Callable[[Rows, Outcomes, Bundle], Array]
"""For each row of a window as it was served, how many windows late its label is. It may be inf."""


def labelling(late: int = 0, only_escalated: bool = False) -> Labelling:
    """Labels that are some windows late, for all rows or for those reviewed or audited."""

    def delays(rows: Rows, outcomes: Outcomes, bundle: Bundle) -> Array:
        is_labelled = (outcomes.action == len(bundle.classes)) | (not only_escalated)
        if bundle.audit_share:
            is_labelled |= bundle.audit_share.marks(rows.ids)
        return np.where(is_labelled, late, np.inf)

    return delays


@dataclass(frozen=True)
class Served:
    """What one bundle promised, and how it did on a window."""

    promises: list[Promise]
    outcomes: Outcomes

    @classmethod
    def by(cls, bundle: Bundle, rows: Rows) -> "Served":
        """Apply a bundle to a window."""
        return cls(bundle.promises, observe(bundle, rows))


@dataclass(frozen=True)
class Step:
    """One window: how it was predicted before its labels were known, and what followed."""

    frozen: Served
    policy: Served
    action: Action
    promoted: bool
    steered: bool
    held: bool
    """Whether a refit passed but would have waited for a person, whom a backtest lacks."""
    labels_unused: tuple[str, ...]
    """Why the loop could not learn from the labels, if it could not."""

    def __len__(self) -> int:
        return len(self.policy.outcomes)


@dataclass
class _Stream:
    """The windows so far, in place of the ledger."""

    windows: list[tuple[Rows, Array, Bundle]] = field(default_factory=list)
    """Each one's rows, the turn at which each label comes, and what served it."""
    times: list[float] = field(default_factory=list)

    def add(self, rows: Rows, delays: Array, champion: Bundle) -> Production:
        due = np.where(rows.labels == NO_LABEL, np.inf, len(self.windows) + delays)
        self.windows.append((rows, due, champion))
        self.times.append(0.0 if rows.times is None else float(rows.times.max()))
        turn = len(self.windows) - 1
        periods = [self._period(number, turn, champion) for number in range(turn, -1, -1)]
        return Production(
            periods=lambda: periods,
            new_rows=len(rows),
            new_labels=sum(period.new_labels for period in periods),
            now=self.times[-1],
            last_check=self.times[-2] if turn else -np.inf,
        )

    def _period(self, number: int, turn: int, champion: Bundle) -> Period:
        (rows, due, served), time = self.windows[number], self.times[number]
        return Period(
            read=lambda: [
                Arrival(replace(rows, labels=np.where(due <= turn, rows.labels, NO_LABEL)), time)
            ],
            rows=len(rows),
            labels=int((due <= turn).sum()),
            new_labels=int((due == turn).sum()),
            served_by=None if served is champion else lambda: served,
            is_same_fit=served.calibrator is champion.calibrator,
        )


def replay(
    rows: Rows, initial: int, window: int, params: Params, delays: Labelling | None = None
) -> Iterator[Step]:
    """Fit on the first rows. Then predict each window, and only afterwards learn from it."""
    if not 0 < initial < len(rows) or window < 1:
        raise InputError(
            f"There are {len(rows):,} rows. --initial must leave some to replay, and both it and "
            "--window must be at least 1."
        )
    if params.monitor.mature_after and not are_dates(rows.times, np.inf):
        raise InputError("To replay with mature_after, name a column of dates with --time.")
    if rows.times is not None:
        rows = rows[np.argsort(rows.times, kind="stable")]
    champion, _ = _fit(rows[:initial], params)
    frozen, stream, delays = champion.bundle, _Stream(), delays or labelling()
    for start in range(initial, len(rows), window):
        new, bundle = rows[start : start + window], champion.bundle
        served = Served.by(bundle, new)
        turn = Turn(bundle, stream.add(new, delays(new, served.outcomes, bundle), bundle), params)
        refit, held = None, False
        if turn.action is Action.REFIT:
            challenger, (*learned, test) = _fit(turn.window, params)
            verdict = judge(challenger.bundle, champion, [test].copy, params, learned.copy)
            if not (held := verdict.waits) and verdict.passed:
                champion, refit = challenger, challenger.bundle
        if step := turn.step(refit):
            champion = champion._replace(bundle=step.bundle)
        unused = (
            turn.labels.remarks if turn.labels.history and not turn.labels.stand_for_all else ()
        )
        yield Step(
            Served.by(frozen, new), served, turn.action, bool(refit), bool(step), held, unused
        )


def _fit(rows: Rows, params: Params) -> tuple[Champion, list[Rows]]:
    """What the stages do for the flow. It returns the fit, conformal and test rows too."""
    [parts] = split_rows(lambda: [rows], params, "The window")
    learned = parts["fit"], parts["conformal"]
    fit, held = (sample_rows([part], params.fit.max_rows, params.seed) for part in learned)
    with collected_cautions():  # dozens of fits would repeat them
        return Champion(fit_bundle(fit, held, params), learned_hashes(learned)), [*parts.values()]
