"""Taking production's files into the ledger, and setting bad ones aside."""

import time
from collections.abc import Iterator
from dataclasses import replace
from itertools import count
from pathlib import Path

from ..bundle import Bundle
from ..config.data import DataSettings
from ..core.errors import InputError
from ..core.files import digest, write_text
from ..core.rows import Rows
from ..io.predictions.contracts import id_prefix, rows_for, where_present
from ..io.predictions.reader import read_labels
from .ledger import Ledger

REJECTED = "rejected"

_UNFINISHED = (".tmp", ".part", ".partial", ".crdownload")
_QUIET_SECONDS = 2.0


def take_in(
    folder: Path, ledger: Ledger, bundle: Bundle, settings: DataSettings
) -> tuple[list[str], list[str]]:
    """Read each new or changed file, the oldest first. Returns what was taken, and what was not.

    A good file stays where it is, so one that was still growing is simply read again.
    """
    folder.mkdir(parents=True, exist_ok=True)
    taken, refused = [], []
    for path in _candidates(folder):
        if ledger.has_seen(path, _stamp(path)):
            continue
        stamp = _stamp(path)
        time.sleep(min(max(stamp[1] / 1e9 + _QUIET_SECONDS - time.time(), 0), _QUIET_SECONDS))
        if _stamp(path) != stamp:
            taken.append(f"{path.name} is still being written, and waits for the next run.")
            continue
        try:
            taken.append(_take(path, ledger, bundle, settings))
        except InputError as error:
            refused.append(f"Set {path.name} aside in {_set_aside(path, folder, error)}: {error}")
        else:
            ledger.mark_seen(path, stamp)
    return taken, refused


def _candidates(folder: Path) -> list[Path]:
    def is_ready(path: Path) -> bool:
        parts = path.relative_to(folder).parts
        hidden = parts[0] == REJECTED or any(part.startswith((".", "_", "~$")) for part in parts)
        return path.is_file() and not hidden and not path.name.endswith(_UNFINISHED)

    return sorted(filter(is_ready, folder.rglob("*")), key=lambda path: (_stamp(path)[1], path))


def _stamp(path: Path) -> list[int]:
    status = path.stat()
    return [status.st_size, status.st_mtime_ns]


def _take(path: Path, ledger: Ledger, bundle: Bundle, settings: DataSettings) -> str:
    content = digest(path)
    if ledger.has_content(content):
        return f"{path.name} has come before, and adds nothing."
    settings = where_present(path, settings)
    remark = ""
    if late := read_labels(path, settings, bundle.classes):
        batch = ledger.add_labels(path, content, *late)
        if unknown := ledger.count_unknown(late[0]):
            remark = f" {unknown:,} of its ids match no row yet."
    else:
        batch = ledger.add_rows(path, content, _with_lasting_ids(path, bundle, settings))
    counts = f"{batch['rows']:,} new rows and {batch['labels']:,} new labels"
    return f"Took in {path.name}: {counts}.{remark}"


def _with_lasting_ids(path: Path, bundle: Bundle, settings: DataSettings) -> Iterator[Rows]:
    prefix = None
    for rows in rows_for(bundle.contract, path, settings):
        prefix = id_prefix(bundle.contract, path, settings, rows) if prefix is None else prefix
        yield replace(rows.with_id_prefix(prefix), keys=None)


def _set_aside(path: Path, folder: Path, error: InputError) -> Path:
    names = (folder / REJECTED / (f"{n}-{path.name}" if n > 1 else path.name) for n in count(1))
    target = next(name for name in names if not name.exists())
    write_text(target.with_name(f"{target.name}.reason.txt"), f"{error}\n")
    path.rename(target)
    return target.parent
