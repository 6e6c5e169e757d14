"""Turning each kind of score into logits: probabilities, top-k, votes and ensembles."""

from typing import Any, Literal

import numpy as np

from ..errors import ConfigError, InputError, unknown_name, warn
from ..numerics import Array, free_energy, row_sum, softmax
from ..rows import ScoreKind
from .arrays import (
    ROUNDING,
    SUM_TOLERANCE,
    Origin,
    as_logits,
    as_matrix,
    as_numbers,
    floored_log,
    logits_from_probabilities,
)
from .columns import Kind
from .multilabel import SET_TASK

SHARE_OF_THE_BOUND = 0.25  # the rest of the mass may belong to tokens of no class
NOT_SHOWN = -9999  # what APIs write for a token outside the top k, as JSON has no -inf
LEAST_MASS = 1e-6  # anything less is indistinguishable from rounding
DISAGREEMENT = "disagreement"

Certainty = Literal["no", "perhaps", "surely"]

_SPELLINGS: dict[str, Kind] = {
    "logits": "logits",
    "probabilities": "probabilities",
    "logprobs": "log_probabilities",
    "log_probabilities": "log_probabilities",
    "percentages": "percentages",
    "confidence": "confidence",
    "votes": "votes",
    "answers": "answers",
}
_LOGITS, _SCORES = Origin("logits"), Origin("scores")
_PSEUDO_COUNT = 0.5  # Jeffreys' prior: a class with no vote is rare, not impossible
_ROWS_TO_BE_SURE = 8
_ROWS_TO_JUDGE_TOTALS, _MOST_OPTIONS = 20, 5


def as_kind(name: str) -> Kind:
    """Check the name of a kind of score."""
    if name not in _SPELLINGS:
        raise ConfigError(unknown_name("kind", name, _SPELLINGS))
    return _SPELLINGS[name]


def stored_kind(kind: Kind | None) -> ScoreKind:
    """The kind that a bundle records, which ignores the unit."""
    if kind == "answers":
        return "votes"
    return "probabilities" if kind in ("percentages", None) else kind


def to_logits(values: Any, kind: Kind, origin: Origin | None = None) -> Array:
    """Check scores and convert them to float32 logits, (n, K).

    A single score stands for the second of two classes. An ensemble's scores, of shape
    (n, members, K), are averaged.

    >>> to_logits([[3, 0]], "votes").round(2).tolist() == np.float32([[-0.13, -2.08]]).tolist()
    True
    """
    scores = as_numbers(values, "scores")
    if scores.ndim == 3:
        return average_members(scores, kind, origin)[0]
    return np.ascontiguousarray(_convert(scores, kind, origin), np.float32)


def _convert(scores: Array, kind: Kind, origin: Origin | None) -> Array:
    origin = origin or (_LOGITS if kind == "logits" else _SCORES)
    if scores.ndim == 2 and scores.shape[1] == 1:
        scores = scores[:, 0]
    if kind == "logits":
        if scores.ndim == 1:
            scores = np.column_stack([np.zeros_like(scores), scores])
        return as_logits(scores, origin=origin)
    if kind == "log_probabilities":
        return _from_log_probabilities(scores, origin)
    if kind in ("votes", "answers"):
        return _from_votes(scores, kind, origin)
    if kind == "confidence" and scores.ndim != 1:
        raise InputError(f"A confidence is one number per row, but the shape is {scores.shape}.")
    return _from_probabilities(scores, kind, origin)


def check_log_probabilities(scores: Array, origin: Origin) -> None:
    """They need not sum to 1: a language model's answers are only some of its tokens."""
    problem = f"a log-probability cannot be above 0. {origin.kind_advice}"
    origin.refuse(scores > ROUNDING, scores, problem)


def _from_log_probabilities(scores: Array, origin: Origin) -> Array:
    check_log_probabilities(scores, origin)
    if scores.ndim != 1:
        return as_logits(uncensored(scores) if scores.ndim == 2 else scores)
    logs = np.minimum(scores.astype(np.float64), 0)
    return logits_from_probabilities(np.column_stack([-np.expm1(logs), np.exp(logs)]))


def _from_votes(counts: Array, kind: Kind, origin: Origin) -> Array:
    problem = f"a vote count is a whole number. {origin.kind_advice}"
    if counts.ndim != 2:
        raise InputError(f"{origin.name}: votes need a count for each class, shape (n, K).")
    origin.refuse(~(counts >= 0) | (counts % 1 != 0), counts, problem)
    if kind == "votes":  # whereas a model's answers may all be of no class
        totals, advice = row_sum(counts), origin.answers_advice
        problem = f"the row has no votes. Remove it, or if these are the answers, {advice}."
        origin.refuse(totals == 0, totals, problem)
    smoothed = counts + _PSEUDO_COUNT
    return as_logits(np.log(smoothed / row_sum(smoothed)[:, None]))


def _from_probabilities(scores: Array, kind: Kind, origin: Origin) -> Array:
    whole = 100 if kind == "percentages" else 1
    shares = scores.astype(np.float64) / whole
    is_inside = (shares >= -ROUNDING) & (shares <= 1 + ROUNDING)
    problem = f"{kind} must lie between 0 and {whole}. {origin.range_advice}"
    origin.refuse(~is_inside, scores, problem)
    shares = shares.clip(0, 1)
    if scores.ndim == 1:
        return floored_log(np.column_stack([1 - shares, shares]))
    shares = as_matrix(shares, "probabilities", None)
    if (is_off := sums_differ_from_one(shares)).any():
        row = int(is_off.argmax())
        raise InputError(
            f"{origin.where(row)}: the probabilities sum to {scores[row].sum():.4g}, not {whole}. "
            "Give one for every class, with more decimals if they are rounded. "
            f"{origin.kind_advice} {SET_TASK}"
        )
    return floored_log(shares)


def sums_differ_from_one(probabilities: Array) -> Array:
    """Which rows' sums differ from 1 by more than rounding explains."""
    with np.errstate(invalid="ignore", over="ignore"):
        return ~(np.abs(row_sum(probabilities) - 1) <= SUM_TOLERANCE)


def uncensored(logs: Array, shown: tuple[Array, Array] | None = None) -> Array:
    """Fill in the log-probabilities that are NaN or -inf. A row with none becomes uniform.

    A missing class is less likely than any that is shown, and the missing ones together have at
    most the mass left over. `shown` is each row's smallest and total probability, if more was
    shown than the classes.

    >>> np.exp(uncensored(np.log([[0.6, 0.3, np.nan, np.nan]]))).round(4)
    array([[0.6   , 0.3   , 0.0125, 0.0125]])
    """
    is_missing = ~(logs > NOT_SHOWN)
    if not is_missing.any():
        return logs
    shares = np.exp(np.where(is_missing, -np.inf, logs).astype(np.float64))
    smallest, total = shown or (
        shares.min(axis=1, where=~is_missing, initial=1),
        shares.sum(axis=1),
    )
    left = np.maximum(1 - total, LEAST_MASS) / is_missing.sum(axis=1).clip(1)
    bound = np.minimum(smallest, left).clip(np.finfo(np.float64).tiny)
    return np.where(is_missing, np.log(SHARE_OF_THE_BOUND * bound)[:, None], logs)


def average_members(
    scores: Array, kind: Kind, origin: Origin | None = None, precision: type = np.float32
) -> tuple[Array, Array]:
    """`averaged` for scores of any kind. Each member's logits are first rounded to `precision`."""
    if not scores.shape[1]:
        raise InputError(f"The scores have shape {scores.shape}, with no members.")
    each = [_convert(scores[:, member], kind, origin) for member in range(scores.shape[1])]
    return averaged(np.stack(each, axis=1, dtype=precision))


def averaged(logits: Array) -> tuple[Array, Array]:
    """From (n, members, K), the logits of the mean probabilities, and each row's disagreement.

    The logits keep the members' mean energy. The disagreement is the mutual information, in nats:
    the entropy of the mean, less the mean of the members' entropies.

    >>> logits, disagreement = averaged(np.log([[[0.9, 0.1], [0.1, 0.9]]]))
    >>> np.exp(logits).round(2), disagreement.round(2)
    (array([[0.5, 0.5]], dtype=float32), array([0.37], dtype=float32))
    """
    each = logits.reshape(-1, logits.shape[2]).astype(np.float64)
    energies = free_energy(each)[:, None]
    logs = (each + energies).reshape(logits.shape)
    mean = np.logaddexp.reduce(logs, axis=1) - np.log(logits.shape[1])
    spread = _entropy(np.exp(mean)) - _entropy(softmax(each).reshape(logits.shape)).mean(axis=1)
    level = energies.reshape(len(logits), -1).mean(axis=1, keepdims=True)
    return (mean - level).astype(np.float32), spread.clip(0).astype(np.float32)


def with_disagreement(features: Array | None, disagreement: Array) -> Array:
    """The features, with the disagreement as the last one."""
    return disagreement[:, None] if features is None else np.column_stack([features, disagreement])


def _entropy(probabilities: Array) -> Array:
    return -(probabilities * np.log(probabilities.clip(1e-300))).sum(axis=-1)


def look_like_probabilities(logits: Array) -> Certainty:
    """Whether every row is non-negative and sums to 1: "perhaps" if chance could explain that.

    A flat array holds margins, which look like probabilities if all lie between 0 and 1.
    """
    if logits.ndim == 1:
        if not len(logits) or logits.min() < 0 or logits.max() > 1:
            return "no"
        return "surely" if len(logits) >= _ROWS_TO_BE_SURE else "perhaps"
    if not logits.size or logits[0, logits[0].argmin()] < 0:  # `min` has far more overhead
        return "no"
    for rows in (logits[:100], logits):  # the first rows nearly always decide it
        if rows.min() < 0:
            return "no"
        if (worst := np.abs(row_sum(rows) - 1).max()) > SUM_TOLERANCE:
            return "no"
    may_be_margins = not logits[:, 0].any() and logits.shape[1] == 2
    is_sure = len(logits) >= _ROWS_TO_BE_SURE or worst < 1e-5
    return "surely" if is_sure and not may_be_margins else "perhaps"


def warn_if_answers(votes: Array, origin: Origin = _SCORES) -> None:
    """Counts from a fixed number of samples have equal totals. Numeric answers do not."""
    if len(votes) < _ROWS_TO_JUDGE_TOTALS or votes.max() > max(votes.shape[1], _MOST_OPTIONS):
        return
    if np.unique(row_sum(votes), return_counts=True)[1].max() < len(votes) / 2:
        warn(
            "The votes are read as a count for each class, yet their totals differ from row to "
            f"row. If they are the answers themselves, {origin.answers_advice}."
        )


def look_normalised(logits: Array) -> bool:
    """Whether every row's exponentials sum to 1, as they do after a log-softmax."""
    if not logits.size or logits[0, logits[0].argmax()] > 0:
        return False
    rows = logits[:100]
    return bool(rows.max() <= 0 and np.abs(free_energy(rows)).max() < 1e-4)


def warn_if_probabilities(logits: Array) -> None:
    """Warn an estimator's caller who seems to have given probabilities for logits."""
    if look_like_probabilities(logits) != "no":
        warn(
            "Every row of these logits is non-negative and sums to 1, so they look like "
            "probabilities. If they are, pass calibrant.logits_from_probabilities(probabilities)."
        )
