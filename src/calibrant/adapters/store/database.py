"""The ledger's SQLite file. The files beside it count only once a transaction has listed them."""

import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from ...core.errors import InputError

FOLDER = Path(".calibrant/monitor")
DATABASE = "ledger.db"

TABLES = """
CREATE TABLE deliveries (  -- what one reading of one file added
    number INTEGER PRIMARY KEY AUTOINCREMENT,
    file TEXT, digest TEXT, model TEXT,
    rows INTEGER, labels INTEGER,
    at REAL, taken REAL, first_date REAL, last_date REAL,
    labelled INTEGER DEFAULT 0,  -- how many of its rows have a label by now
    first_label INTEGER, last_label INTEGER  -- the deliveries that brought those
);
CREATE INDEX by_content ON deliveries (digest);
CREATE TABLE facts (delivery INTEGER PRIMARY KEY, rows BLOB);
CREATE TABLE early_labels (id INTEGER PRIMARY KEY, label INTEGER, since INTEGER, at REAL);
CREATE TABLE id_runs (last_delivery INTEGER PRIMARY KEY, size INTEGER);
CREATE TABLE files (path BLOB PRIMARY KEY, size INTEGER, written INTEGER, readings INTEGER);
CREATE TABLE said (path BLOB PRIMARY KEY, keys BLOB);  -- what each file held when last read
CREATE TABLE checks (
    number INTEGER PRIMARY KEY,
    last_delivery INTEGER, at REAL, checked INTEGER, champion INTEGER, record TEXT
);
"""


def rows_file(folder: Path, delivery: int) -> Path:
    """Where a delivery's new rows are."""
    return folder / f"{delivery:06d}.parquet"


class LedgerError(InputError):
    """One of the ledger's own files is damaged."""


def damaged(path: Path, why: object) -> LedgerError:
    """The error for such a file."""
    return LedgerError(
        f"{path} is damaged ({why}). Restore it, or delete {FOLDER} to start afresh from the "
        "files that are still in the incoming folder."
    )


@contextmanager
def transaction(path: Path, writing: bool = False) -> Iterator[sqlite3.Connection]:
    """Open a database that exists. What the block writes is kept only if it succeeds."""
    address = f"{path.resolve().as_uri()}?mode=rw"
    try:
        with closing(sqlite3.connect(address, timeout=600, uri=True)) as database, database:
            database.row_factory = sqlite3.Row
            database.execute("BEGIN IMMEDIATE" if writing else "BEGIN")
            yield database
    except sqlite3.DatabaseError as error:
        cause = getattr(error, "sqlite_errorname", "")
        if cause.startswith(("SQLITE_FULL", "SQLITE_IOERR", "SQLITE_READONLY", "SQLITE_BUSY")):
            raise OSError(
                f"{path} cannot be written: {error}. Check the disk's room and permissions."
            ) from None
        raise damaged(path, error) from None
