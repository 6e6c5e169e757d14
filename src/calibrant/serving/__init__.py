"""Serving the champion, and logging predictions for the monitor. `__all__` is public API."""

from ..adapters.system.packages import require_full_install

require_full_install(__name__)

from .answering import Answer
from .service import Service

__all__ = ["Answer", "Service"]
