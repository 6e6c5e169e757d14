"""Turning each kind of score into logits: probabilities, top-k, votes and ensembles."""

from typing import Any, Literal

import numpy as np

from ..errors import ConfigError, InputError, unknown_name, warn
from ..numerics import Array, free_energy, row_sum, softmax
from ..rows import ScoreKind
from .arrays import ROUNDING, SUM_TOLERANCE, as_logits, as_numbers, logits_from_probabilities
from .columns import Kind

SHARE_OF_THE_BOUND = 0.25  # the rest of the mass may belong to tokens of no class
NOT_SHOWN = -9999  # what APIs write for it, where JSON has no -inf
LEAST_MASS = 1e-6  # less than this cannot be told from rounding

DISAGREEMENT = "disagreement"
Sureness = Literal["no", "perhaps", "surely"]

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
_VOTE_FOR_EVERY_CLASS = 0.5  # Jeffreys' prior: a class with no vote is rare, not impossible
_ROWS_THAT_SETTLE_IT = 8
_ROWS_TO_JUDGE_TOTALS, _MOST_OPTIONS = 20, 5


def uncensored(logs: Array, shown: tuple[Array, Array] | None = None) -> Array:
    """Fill in the log-probabilities that are NaN or -inf. A row with none becomes even.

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


def as_kind(name: str) -> Kind:
    """Check the name of a kind of score."""
    if name not in _SPELLINGS:
        raise ConfigError(unknown_name("kind", name, _SPELLINGS))
    return _SPELLINGS[name]


def stored_kind(kind: Kind | None) -> ScoreKind:
    """The kind that a bundle records, to which a unit makes no difference."""
    if kind == "answers":
        return "votes"
    return "probabilities" if kind in ("percentages", None) else kind


def to_logits(values: Any, kind: Kind) -> Array:
    """float32 logits, (n, K). A single score stands for the second of two classes.

    Scores of shape (n, members, K) are averaged.

    >>> to_logits([[3, 0]], "votes").round(2).tolist() == np.float32([[-0.13, -2.08]]).tolist()
    True
    """
    scores = as_numbers(values, "scores")
    if scores.ndim == 3:
        return of_members(scores, kind)[0]
    if scores.ndim == 2 and scores.shape[1] == 1:
        scores = scores[:, 0]
    return np.ascontiguousarray(_converted(scores, kind), np.float32)


def of_members(scores: Array, kind: Kind) -> tuple[Array, Array]:
    """The logits of the members' average, and their disagreement."""
    if not scores.shape[1]:
        raise InputError(f"The scores have shape {scores.shape}, with no members.")
    each = [to_logits(scores[:, member], kind) for member in range(scores.shape[1])]
    return averaged(np.stack(each, axis=1))


def _converted(scores: Array, kind: Kind) -> Array:
    single = scores.ndim == 1
    if kind == "logits":
        return as_logits(np.column_stack([np.zeros_like(scores), scores]) if single else scores)
    if kind == "log_probabilities":  # they need not sum to 1: a model's answers are a few tokens
        _refuse(scores > ROUNDING, scores, "A log-probability cannot be above 0.")
        if not single:
            return as_logits(uncensored(scores) if scores.ndim == 2 else scores)
        logarithm = np.minimum(scores.astype(np.float64), 0)
        return logits_from_probabilities(np.column_stack([-np.expm1(logarithm), np.exp(logarithm)]))
    if kind in ("votes", "answers"):
        if scores.ndim != 2:
            raise InputError(f"votes need a count per class, (n, K), not shape {scores.shape}.")
        _refuse(~(scores >= 0) | (scores % 1 != 0), scores, "A vote count is a whole number.")
        if kind == "votes":  # whereas a model's answers may all be of no class
            _refuse(row_sum(scores) == 0, row_sum(scores), "Every row needs at least one vote.")
            doubt_counts(scores, 'give each as text, or pass kind="answers"')
        counts = scores + _VOTE_FOR_EVERY_CLASS
        return as_logits(np.log(counts / row_sum(counts)[:, None]))
    if kind == "confidence" and not single:
        raise InputError(f"A confidence is one number a row, but these have shape {scores.shape}.")
    whole = 100 if kind == "percentages" else 1
    shares = scores.astype(np.float64) / whole
    outside = ~(np.abs(shares - 0.5) <= 0.5 + ROUNDING)
    _refuse(outside, scores, f"{kind.capitalize()} must lie between 0 and {whole}.")
    return logits_from_probabilities(shares.clip(0, 1))


def _refuse(bad: Array, scores: Array, rule: str) -> None:
    if bad.any():
        place = np.unravel_index(np.argmax(bad), bad.shape)
        raise InputError(
            f"The scores hold {scores[place]} at row {place[0]}. {rule} If they are of another "
            "kind, say which."
        )


def look_like_probabilities(logits: Array) -> Sureness:
    """Whether every row is non-negative and sums to 1, and whether chance could explain that.

    A flat array is of margins, which look like probabilities if all lie between 0 and 1.
    """
    if logits.ndim == 1:
        if not len(logits) or logits.min() < 0 or logits.max() > 1:
            return "no"
        return "surely" if len(logits) >= _ROWS_THAT_SETTLE_IT else "perhaps"
    for rows in (logits[:100], logits):  # the first rows nearly always settle it
        if not len(rows) or rows.min() < 0:
            return "no"
        if (worst := np.abs(row_sum(rows) - 1).max()) > SUM_TOLERANCE:
            return "no"
    may_be_margins = not logits[:, 0].any() and logits.shape[1] == 2
    is_sure = len(logits) >= _ROWS_THAT_SETTLE_IT or worst < 1e-5
    return "surely" if is_sure and not may_be_margins else "perhaps"


def doubt_counts(votes: Array, fix: str) -> None:
    """Counts of as many samples each have one total, and answers that are numbers do not."""
    if len(votes) < _ROWS_TO_JUDGE_TOTALS or votes.max() > max(votes.shape[1], _MOST_OPTIONS):
        return
    if np.unique(row_sum(votes), return_counts=True)[1].max() < len(votes) / 2:
        warn(
            "The votes are read as a count for each class, yet their totals differ from row to "
            f"row. If they are the answers themselves, {fix}."
        )


def look_normalised(logits: Array) -> bool:
    """Whether every row's exponentials sum to 1, as they do after a log-softmax."""
    rows = logits[:100]
    return bool(len(rows) and rows.max() <= 0 and np.abs(free_energy(rows)).max() < 1e-4)


def warn_if_probabilities(logits: Array) -> None:
    """Warn an estimator's caller who seems to have given probabilities for logits."""
    if look_like_probabilities(logits) != "no":
        warn(
            "Every row of these logits is non-negative and sums to 1, so they look like "
            "probabilities. If they are, pass calibrant.logits_from_probabilities(probabilities)."
        )
