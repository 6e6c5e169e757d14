"""What `flows.recalibrate` imports. It is apart because importing MLflow takes seconds."""

from ..lifecycle.policy import Action
from ..project.watching import Watch, has_champion

__all__ = ["Action", "Watch", "has_champion"]
