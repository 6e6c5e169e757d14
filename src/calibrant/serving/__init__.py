"""Answering requests with the champion, and logging them for the monitor. `__all__` is public."""

from .answering import Answer
from .service import Service

__all__ = ["Answer", "Service"]
