"""The optimisers that fit calibrators."""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from ...core.errors import warn
from ...core.numerics import Array

Objective = Callable[[Array], tuple[float, Array]]
"""Parameters in; the loss and its gradient out."""

_OUT_OF_STEPS = 1


@cache
def _scipys_threads() -> Any:
    """SciPy's own BLAS, whose idle threads would compete with NumPy's."""
    from threadpoolctl import ThreadpoolController

    pools = ThreadpoolController()
    own = [pool["filepath"] for pool in pools.info() if "scipy.libs" in pool["filepath"]]
    return pools.select(filepath=own)


def lbfgs(
    objective: Objective,
    start: Array,
    steps: int,
    *,
    name: str | None,
    tolerance: float = 1e-9,
    lowest: Array | None = None,
) -> Array:
    """Minimise by L-BFGS. With a `name`, warn if the steps run out; without, they are a budget."""
    from scipy.optimize import Bounds, minimize

    with _scipys_threads().limit(limits=1):
        result = minimize(
            objective,
            start,
            jac=True,
            method="L-BFGS-B",
            bounds=None if lowest is None else Bounds(lowest, np.inf),
            options={"maxiter": steps, "ftol": tolerance, "gtol": 1e-7},
        )
    if name and (result.status == _OUT_OF_STEPS or not np.isfinite(result.fun)):
        warn(
            f"The fit of {name} did not converge in {steps} steps. Raise its max_steps or its "
            "penalty, or use a simpler method."
        )
    return result.x


def adam(objective: Objective, start: Array, steps: int, rate: float) -> Array:
    """Take a fixed number of Adam steps (Kingma and Ba 2015) on all rows."""
    parameters, mean, square = start.copy(), np.zeros_like(start), np.zeros_like(start)
    for step in range(1, steps + 1):
        _, gradient = objective(parameters)
        mean += 0.1 * (gradient - mean)
        square += 0.001 * (gradient**2 - square)
        spread = np.sqrt(square / (1 - 0.999**step)) + 1e-8
        parameters -= rate * mean / (1 - 0.9**step) / spread
    return parameters
