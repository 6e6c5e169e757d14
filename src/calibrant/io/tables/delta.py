"""Which files of a Delta table hold its rows. The folder also keeps those that were overwritten."""

import json
from pathlib import Path
from urllib.parse import unquote

from ...core.errors import InputError

LOG = "_delta_log"


def live_parts(folder: Path) -> set[Path] | None:
    """The latest version's files, or None if the folder is not a Delta table."""
    if not (folder / LOG).is_dir():
        return None
    commits = sorted(path for path in (folder / LOG).glob("*.json") if path.stem.isdigit())
    if [int(path.stem) for path in commits] != list(range(len(commits) or 1)):
        raise _refusal(folder, "whose first commits are gone")
    live: dict[Path, bool] = {}
    for commit in commits:
        actions = [json.loads(line) for line in commit.read_text("utf-8").splitlines() if line]
        for gone in (action["remove"] for action in actions if action.get("remove")):
            live.pop(folder / unquote(gone["path"]), None)
        for added in (action["add"] for action in actions if action.get("add")):
            live[folder / unquote(added["path"])] = bool(added.get("deletionVector"))
    if any(live.values()):
        raise _refusal(folder, "with rows that are marked as deleted")
    if not all(path.is_file() and ".." not in path.relative_to(folder).parts for path in live):
        raise _refusal(folder, "whose files are not all in it")
    return set(live)


def _refusal(folder: Path, why: str) -> InputError:
    return InputError(f"{folder} is a Delta table {why}. Export it as plain Parquet.")
