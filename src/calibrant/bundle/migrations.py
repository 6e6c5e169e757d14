"""From each earlier version of `calibrant.json`'s content to the next."""

from collections.abc import Iterator
from typing import Any

from ..core.formats import StoredFormat


def _objects(content: Any, kind: str) -> Iterator[dict[str, Any]]:
    """Every stored object of one type, however deep."""
    if isinstance(content, dict):
        if content.get("type") == kind and "learned" in content:
            yield content
        content = list(content.values())
    for item in content if isinstance(content, list) else ():
        yield from _objects(item, kind)


def _count_rows(content: Any) -> Any:
    """Version 2 records the rows behind each threshold. A group's were not kept, so stay None."""
    for sets in _objects(content, "conformal"):
        levels = sets["learned"].get("group_thresholds_", [])
        groups = dict.fromkeys(name for level in levels for name in level["mapping"])
        sets["learned"]["group_rows_"] = {"mapping": groups}
    for bundle in _objects(content, "bundle"):
        parts = bundle["settings"]
        parts["novelty"]["learned"]["rows_"] = parts["sets"]["learned"].get("rows_", 0)
    return content


def _keep_masks(content: Any) -> Any:
    """In version 1, a log-probability of -inf ruled its class out."""
    for schema in _objects(content, "schema"):
        if schema["settings"]["scores"] == "log_probabilities":
            settings = {"settings": {"mapping": {"masks": True}}}
            schema["settings"]["reading"] = {
                "type": "input reading",
                "settings": settings,
                "learned": {},
            }
    return content


BUNDLE_FORMAT = StoredFormat([lambda content: _keep_masks(_count_rows(content))])
