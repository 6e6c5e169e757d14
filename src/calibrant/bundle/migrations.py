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


BUNDLE_FORMAT = StoredFormat([_count_rows])
