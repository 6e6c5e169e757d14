"""The one test of whether a promise is broken, and the significance level for each of its uses.

The null hypothesis is always that the promise holds. The levels differ because a false alarm costs
more in some places than in others, and because some tests are repeated far more often.
"""

import math

REPORT = 0.005
"""In a report, a backtest or the totals of online recalibration. A page tests several promises at
once, and a single broken one lowers its verdict."""

GATE = math.nextafter(0.001, 1)
"""For refusing a challenger: a p-value of 0.001 or less. Every refit is tested on every promise,
and a false refusal leaves a stale champion in service."""

SHORTFALL = 0.025
"""For the gate's finding that a bundle exceeds a limit on new rows. That refuses no better
challenger. It only favours one that is no worse, or excuses its lower efficiency, so weaker
evidence will do."""

CONTROLLER = 0.002
"""For stopping a rule that chooses its rows. Every batch is tested, both alone and with the run of
batches before it, and a false stop sends all rows to a person."""

KEPT = 0.025
"""Not a level for rejecting: a promise whose own p-value is below this is never called kept."""


def monitor_level(false_alarm_rate: float, checks: int, signals: int) -> float:
    """For one signal of one check. The monitor is repeated, so it shares one rate among them all.

    This is the Bonferroni correction, which holds however much the checks overlap.

    >>> monitor_level(0.08, checks=10, signals=16)
    0.0005
    """
    return false_alarm_rate / (checks * signals)


def adjusted(p_value: float, scopes: int) -> float:
    """A p-value after the Bonferroni correction for testing one promise in several scopes."""
    return min(p_value * scopes, 1.0)


def rejects(p_value: float, level: float, scopes: int = 1) -> bool:
    """Whether a test rejects its null hypothesis, which for a promise means that it is broken.

    >>> rejects(0.002, REPORT), rejects(0.002, GATE), rejects(0.002, REPORT, scopes=3)
    (True, False, False)
    """
    return bool(adjusted(p_value, scopes) < level)
