"""What `flows.recalibrate` imports. It is apart because importing MLflow takes seconds."""

from ..adapters.system.packages import require_full_install

require_full_install(__name__)

from ..adapters.project.watching import Watch, has_champion
from ..engine.loop.step import Action

__all__ = ["Action", "Watch", "has_champion"]
