"""What a bundle guarantees: among some rows, a failure happens at most so often.

Each of `coverage`, `accepted_error`, `actions`, `false_alarms` and `cascade` holds one kind of
promise with its rule, and `actions` has its `costs` and `capacity` beside it. They share `base`
(the type and its test), `significance` (the levels of that test), `evidence` (the rows),
`risk_control` (certifying a threshold) and `controller` (moving it online).
"""

from .accepted_error import AcceptedError
from .action_promises import ActionPromise
from .base import Promise, PromiseTest, Scope, State, Tally
from .cascade import TotalError
from .controller import UpdateInputs
from .coverage import Coverage
from .evidence import Calibrated, Evidence
from .false_alarms import FalseAlarms

PROMISES: tuple[type[Promise], ...] = (
    ActionPromise,
    Coverage,
    AcceptedError,
    FalseAlarms,
    TotalError,
)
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
