"""The bundle: its input contract, its answers, and its files."""

from .bundle import Bundle
from .contract import Contract
from .prediction import Prediction

__all__ = ["Bundle", "Contract", "Prediction"]
