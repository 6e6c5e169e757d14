"""Has the data moved, and what should be done? Pure decisions on arrays."""

from .check import Check, Monitor
from .policy import Action, decide
from .signals import Signal

__all__ = ["Action", "Check", "Monitor", "Signal", "decide"]
