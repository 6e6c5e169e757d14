"""The bundle that answers a request, with what is known of it."""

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
    """Where the registry keeps it. A registry that is built again reuses the numbers."""
    base_model: str | None = None
    doubts: tuple[str, ...] = ()
    """What every one of its answers must say."""

    @cached_property
    def contract(self) -> Contract:
        """The bundle's."""
        return self.bundle.contract

    def predict(self, rows: Rows, alpha: float | None) -> Prediction:
        """For rows that have met the contract."""
        features = rows.features if self.contract.needs_features else None
        calibrated = self.bundle.calibrate(rows.logits, features, rows.segments)
        return self.bundle.decide(calibrated, alpha, rows.ids)
