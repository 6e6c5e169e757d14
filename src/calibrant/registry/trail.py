"""The changes of champion, as tags on the registered model."""

import getpass
import json
from datetime import UTC, datetime
from typing import Any

from ..lifecycle.records import ChampionChange

OUTSIDE = "outside"
"""The action of a change that was made in MLflow itself."""


def recorded_changes(tags: dict[str, str], champion: int | None) -> list[ChampionChange]:
    """The oldest first. The last is left out if a kill came between it and the move."""
    entries = [json.loads(tags[key]) for key in sorted(tags) if key.startswith("audit.")]
    if entries and entries[-1].get("pending") and entries[-1]["to"] != champion:
        entries.pop()
    return [{key: v for key, v in entry.items() if key != "pending"} for entry in entries]  # type: ignore[misc]


def change(action: str, old: int | None, new: int, reason: str) -> ChampionChange:
    """An entry for a change that is made, or first noticed, now."""
    return {
        "time": timestamp(datetime.now(UTC)),
        "user": "unknown" if action == OUTSIDE else _user(),
        "action": action,
        "from": old,
        "to": new,
        "reason": reason[:2000],
    }


def as_tag(place: int, entry: ChampionChange, **more: Any) -> tuple[str, str]:
    """The key and value of the entry at a place, counted from 1."""
    return f"audit.{place:05d}", json.dumps({**entry, **more})


def timestamp(moment: datetime) -> str:
    """As entries and versions are dated."""
    return moment.strftime("%Y-%m-%d %H:%M:%S UTC")


def _user() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # a container's user may have no name
        return "unknown"
