"""What the `register` stage imports. It is apart because importing MLflow takes seconds."""

from ..project.registering import register

__all__ = ["register"]
