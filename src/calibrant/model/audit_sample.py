"""The audit: a random sample to label whatever was decided, so some labels are representative."""

from dataclasses import dataclass

import numpy as np

from ..core.errors import warn
from ..core.estimator import FRACTION, NONE, Estimator, setting, whole
from ..core.hashing import hash_text, uniform
from ..core.numerics import Array

_AUDIT_SEED = 0xA0D1  # makes the draw independent of the split's


@dataclass(eq=False, kw_only=True)
class AuditShare(Estimator):
    """Marks rows by a hash of their ids, so that the monitor can tell later which they were.

    Scores play no part, or tied rows would be all in or all out.

    >>> round(float(AuditShare(audit_rate=0.1).marks(np.arange(10_000).astype(str)).mean()), 2)
    0.1
    """

    name = "audit share"

    audit_rate: float | None = setting(
        None,
        FRACTION | NONE,
        "The share of all rows that `predict` marks as `audit`, to label whatever was decided.",
    )
    seed: int = setting(0, whole(0))

    def marks(self, ids: Array) -> Array:
        """Which of these ids are in the audit."""
        return uniform(hash_text(ids), self.seed + _AUDIT_SEED) < (self.audit_rate or 0)

    def marks_by_chance(self, rows: int) -> Array:
        """A random draw for rows with no ids, which cannot be repeated."""
        warn(
            "These rows have no ids, so their `audit` is drawn afresh at each call, and the "
            "monitor cannot tell which were marked. Pass ids=, and log the same ids."
        )
        return np.random.default_rng().random(rows) < (self.audit_rate or 0)
