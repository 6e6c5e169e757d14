"""What a bundle guarantees: among some rows, a failure happens at most so often."""

from .accepted_error import AcceptedError
from .base import Promise, PromiseTest, Scope, State, Tally
from .controller import UpdateInputs
from .coverage import Coverage
from .evidence import Calibrated, Evidence
from .false_alarms import FalseAlarms
from .recall_and_precision import ActionPromise

PROMISES: tuple[type[Promise], ...] = (ActionPromise, Coverage, AcceptedError, FalseAlarms)
"""The one table of promises, which the settings, the fit, bundles and saved files all read."""

__all__ = [
    "PROMISES",
    "Calibrated",
    "Evidence",
    "Promise",
    "PromiseTest",
    "Scope",
    "State",
    "Tally",
    "UpdateInputs",
]
