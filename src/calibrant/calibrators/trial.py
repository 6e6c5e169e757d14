"""One method's turn in `auto`."""

from dataclasses import dataclass, replace
from typing import Self

from ..core.errors import collected_cautions
from .base import Calibrator
from .sample import Sample
from .selection import HeldOut


@dataclass(frozen=True)
class Trial:
    """A method with its cross-validated predictions, or the reason why it was skipped."""

    method: str
    skipped: str | None = None
    cautions: tuple[str, ...] = ()
    calibrator: Calibrator | None = None
    held_out: HeldOut | None = None

    def fitted(self, sample: Sample) -> Self:
        """The trial with its method fitted on all the rows. Warnings wait until it is chosen."""
        with collected_cautions() as cautions:
            if self.calibrator is not None:
                self.calibrator.fit_sample(sample)
        return replace(self, cautions=(*self.cautions, *cautions))
