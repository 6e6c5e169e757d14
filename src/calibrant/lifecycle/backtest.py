"""A backtest: the loop's turns, the fit and the gate, run over rows in time order."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ..bundle import Bundle
from ..config.params import Params
from ..core.errors import InputError, collected_cautions
from ..core.rows import Rows
from ..evaluation.outcomes import Outcomes, observe
from ..fitting.bundling import fit_bundle
from ..fitting.splitting import sample_rows, split_rows
from ..promises import Promise
from .judging import Champion, judge
from .learned import learned_hashes
from .loop import Turn
from .policy import Action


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

    def __len__(self) -> int:
        return len(self.policy.outcomes)


@dataclass(frozen=True)
class _Arrived:
    """A stream up to some moment, in place of the ledger."""

    rows: Rows
    new: Rows

    def unchecked(self) -> tuple[int, int]:
        return len(self.new), len(self.new.labelled())

    def latest(self, count: int, labelled: bool = False) -> Iterator[Rows]:
        if len(rows := (self.rows.labelled() if labelled else self.rows)[-count:]):
            yield rows


def replay(rows: Rows, initial: int, window: int, params: Params) -> Iterator[Step]:
    """Fit on the first rows. Then predict each window, and only afterwards learn from it."""
    if not 0 < initial < len(rows) or window < 1:
        raise InputError(
            f"There are {len(rows):,} rows. --initial must leave some to replay, and both it and "
            "--window must be at least 1."
        )
    if rows.times is not None:
        rows = rows[np.argsort(rows.times, kind="stable")]
    champion, _ = _fit(rows[:initial], params)
    frozen = champion.bundle
    for start in range(initial, len(rows), window):
        new = rows[start : start + window]
        served = Served.by(frozen, new), Served.by(champion.bundle, new)
        turn = Turn(champion.bundle, _Arrived(rows[initial : start + window], new), params)
        successor = _refit(turn.window(), champion, params) if turn.action is Action.REFIT else None
        champion = successor or champion
        yield Step(*served, turn.action, promoted=successor is not None)


def _refit(rows: Rows, champion: Champion, params: Params) -> Champion | None:
    """What the stages do for the flow: fit a challenger, and put it to the gate."""
    challenger, test = _fit(rows, params)
    return challenger if judge(challenger.bundle, champion, lambda: [test], params).passed else None


def _fit(rows: Rows, params: Params) -> tuple[Champion, Rows]:
    [parts] = split_rows(lambda: [rows], params, "The window")
    learned = parts["fit"], parts["conformal"]
    fit, held = (sample_rows([part], params.fit.max_rows, params.seed) for part in learned)
    with collected_cautions():  # dozens of fits would repeat them
        return Champion(fit_bundle(fit, held, params), learned_hashes(learned)), parts["test"]
