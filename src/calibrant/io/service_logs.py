"""The files that a service writes in the incoming folder: their names, and telling them apart."""

import re
import uuid
from datetime import UTC, datetime
from pathlib import Path

_NAME = re.compile(r"(?:served-v(?P<version>\d+)|labels)-\d{8}T\d{6}-[0-9a-f]{8}\.parquet")


def log_name(version: int | None) -> str:
    """A new name for the rows that a version has answered, or with None for labels."""
    kind = "labels" if version is None else f"served-v{version}"
    return f"{kind}-{datetime.now(UTC):%Y%m%dT%H%M%S}-{uuid.uuid4().hex[:8]}.parquet"


def is_log(path: Path) -> bool:
    """Whether a service wrote this."""
    return bool(_NAME.fullmatch(path.name))


def logged_version(path: Path) -> int | None:
    """The version that answered a log's rows.

    >>> logged_version(Path(log_name(3))), logged_version(Path("scores.csv"))
    (3, None)
    """
    parts = _NAME.fullmatch(path.name)
    return int(parts["version"]) if parts and parts["version"] else None
