"""What to do with a prediction: accept it, distrust it, or correct it for a new class mix."""

from .escalation import Escalation
from .novelty import Novelty
from .prior import adapt_to_prior, estimate_prior

__all__ = ["Escalation", "Novelty", "adapt_to_prior", "estimate_prior"]
