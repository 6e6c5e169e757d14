"""Answering requests with the champion, and logging them for the monitor. `__all__` is public."""

from ..adapters.system.packages import require_full_install

require_full_install(__name__)

from .answering import Answer
from .service import Service

__all__ = ["Answer", "Service"]
