"""What a bundle guarantees: among some rows, a failure happens at most so often."""

from .accepted_error import AcceptedError
from .audit import Audit, State, Tally
from .base import Calibrated, Promise, Scope
from .coverage import Coverage
from .false_alarms import FalseAlarms

PROMISES: tuple[type[Promise], ...] = (Coverage, AcceptedError, FalseAlarms)
"""The one table of promises, which the settings, the fit, bundles and saved files all read."""

__all__ = ["PROMISES", "Audit", "Calibrated", "Promise", "Scope", "State", "Tally"]
