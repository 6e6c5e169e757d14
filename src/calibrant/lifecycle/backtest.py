"""A backtest: the monitor, the policy, the fit and the gate, run over rows in time order."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..bundle.bundle import Bundle
from ..config.params import Params
from ..core.errors import InputError, collected_cautions
from ..core.hashing import hash_text
from .policy import Action, decide
from ..evaluation.outcomes import Outcomes, observe
from ..core.rows import Rows
from ..fitting.steps import fit_bundle, split_rows
from .judging import Champion, judge
from .loop import make_monitor, rows_to_check, rows_to_refit


@dataclass(frozen=True)
class Step:
    """One window: how it was predicted before its labels were known, and what followed."""

    frozen: Outcomes
    policy: Outcomes
    action: Action
    promoted: bool

    def __len__(self) -> int:
        return len(self.policy)


def replay(rows: Rows, initial: int, window: int, params: Params) -> Iterator[Step]:
    """Fit on the first rows. Then predict each window, and only afterwards learn from it."""
    if not 0 < initial < len(rows) or window < 1:
        raise InputError(
            f"There are {len(rows):,} rows. --initial must leave some to replay, and both it and "
            "--window must be at least 1."
        )
    if rows.times is not None:
        rows = rows[np.argsort(rows.times, kind="stable")]
    monitor = make_monitor(params)
    champion, _ = _fit(rows[:initial], params)
    frozen = champion.bundle
    for start in range(initial, len(rows), window):
        new, past = rows[start : start + window], rows[initial : start + window]
        scored = observe(frozen, new), observe(champion.bundle, new)

        labelled, labels = past.labelled(), len(new.labelled())
        checked = (
            observe(champion.bundle, part[-rows_to_check(count, params) :])
            for part, count in ((past, len(new)), (labelled, labels))
        )
        recent = labelled[-rows_to_refit(labels, len(frozen.classes), params) :]
        check = monitor.check(champion.bundle, *checked)
        action, promoted = decide(check, len(recent), params.recalibrate.min_labels), False
        if action is Action.REFIT:
            challenger, test = _fit(recent, params)
            if promoted := _passes(challenger.bundle, champion, test, params):
                champion = challenger
        yield Step(*scored, action, promoted)


def _fit(rows: Rows, params: Params) -> tuple[Champion, Rows]:
    [parts] = split_rows(lambda: [rows], params, "The window")
    with collected_cautions():  # dozens of fits would repeat them
        bundle = fit_bundle(parts["fit"], parts["conformal"], params)
    learned = np.concatenate([hash_text(parts[name].ids) for name in ("fit", "conformal")])
    return Champion(bundle, np.sort(learned)), parts["test"]


def _passes(challenger: Bundle, champion: Champion, test: Rows, params: Params) -> bool:
    return judge(challenger, champion, lambda: [test], params).passed


def summarise(steps: list[Step], initial: int) -> dict[str, Any]:
    """The backtest as plain data, overall and by window."""
    frozen = Outcomes.join(step.frozen for step in steps)
    policy = Outcomes.join(step.policy for step in steps)
    if not len(policy.labelled()):
        raise InputError("No row after --initial has a label, so there is nothing to score.")
    ends = initial + np.cumsum([len(step) for step in steps])
    return _figures(frozen, policy) | {
        "refits": sum(step.action is Action.REFIT for step in steps),
        "promotions": sum(step.promoted for step in steps),
        "windows": [
            _figures(step.frozen, step.policy)
            | {"end": int(end), "action": str(step.action), "promoted": step.promoted}
            for step, end in zip(steps, ends, strict=True)
            if len(step.policy.labelled())
        ],
    }


def _figures(frozen: Outcomes, policy: Outcomes) -> dict[str, Any]:
    frozen, policy = frozen.labelled(), policy.labelled()
    return {
        "rows": len(policy),
        "frozen_nll": frozen.mean(frozen.nll),
        "policy_nll": policy.mean(policy.nll),
        "frozen_coverage": float(frozen.covered.mean()),
        "coverage": float(policy.covered.mean()),
    }
