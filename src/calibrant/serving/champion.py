"""The bundle that is being served, with its registry metadata."""

from dataclasses import dataclass
from functools import cached_property

from ..core.rows import Rows
from ..model.bundle.bundle import Bundle
from ..model.bundle.contract import Contract
from ..model.bundle.prediction import Prediction


@dataclass(frozen=True)
class Current:
    """A bundle, with its version if it is registered."""

    bundle: Bundle
    version: int | None = None
    identity: str = ""
    """The version's source URI. Its number is not unique, since a rebuilt registry reuses those."""
    base_model: str | None = None
    doubts: tuple[str, ...] = ()
    """Warnings to add to every answer."""

    @cached_property
    def contract(self) -> Contract:
        """The input that the bundle requires."""
        return self.bundle.contract

    def predict(self, rows: Rows, alpha: float | None) -> Prediction:
        """Predict for rows that have already been validated against the contract."""
        features = rows.features if self.contract.needs_features else None
        calibrated = self.bundle.calibrate(rows.logits, features, rows.segments)
        return self.bundle.decide(calibrated, alpha, rows.ids)
