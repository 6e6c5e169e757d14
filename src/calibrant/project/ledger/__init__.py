"""The monitor's state: every production row and label taken in, and the checks so far."""

from .database import FOLDER, LedgerError
from .entries import Incoming, Stamp, stamp_of
from .ledger import Ledger
from .snapshot import Served

__all__ = ["FOLDER", "Incoming", "Ledger", "LedgerError", "Served", "Stamp", "stamp_of"]
