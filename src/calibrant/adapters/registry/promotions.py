"""The promotion history, which is kept in the registered model's tags, one for each entry."""

import getpass
import json
import time
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any

from ...engine.loop.records import ChampionChange
from .versions import CHAMPION

OUTSIDE = "outside"
"""The action of a promotion that was made in MLflow itself."""
LONGEST_TEXT = 2000


def read(model: Any) -> list[ChampionChange]:
    """The entries of MLflow's registered model, without the last if a kill came before its move."""
    tags = (model.tags[key] for key in sorted(model.tags) if key.startswith("audit."))
    entries = json.loads(f"[{','.join(tags)}]")
    champion = int(model.aliases.get(CHAMPION, 0))
    if entries and entries[-1].get("pending") and entries[-1]["to"] != champion:
        entries.pop()
    for one in entries:
        one.pop("pending", None)
    return entries


def last_default(history: Sequence[ChampionChange]) -> int | None:
    """The version that the alias `champion` was last recorded to name."""
    return next((one["to"] for one in reversed(history) if one.get("default", True)), None)


def entry(
    action: str, old: int | None, new: int, reason: str, is_default: bool = True
) -> ChampionChange:
    """An entry for a change that is made now."""
    return {
        "time": timestamp(now := time.time()),
        "at": now,
        "user": "unknown" if action == OUTSIDE else _user(),
        "action": action,
        "from": old,
        "to": new,
        "reason": reason[:LONGEST_TEXT],
        "default": is_default,
    }


def as_tag(place: int, change: ChampionChange, **more: Any) -> tuple[str, str]:
    """The key and value of the entry at a place, which counts from 1."""
    return f"audit.{place:05d}", json.dumps({**change, **more})


def timestamp(seconds: float) -> str:
    """A time since 1970, as the registry's records spell it."""
    return datetime.fromtimestamp(seconds, UTC).strftime("%Y-%m-%d %H:%M:%S UTC")


def _user() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # a container's user may have no name
        return "unknown"
