"""What the `register` stage imports."""

from ..project.register_stage import register

__all__ = ["register"]
