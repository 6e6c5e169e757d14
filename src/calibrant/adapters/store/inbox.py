"""What services have logged to a shared store, in its order of arrival, until a flow takes it in.

An entry is a log's table, as a service would write it to a file. Appending one takes no lock and
reads nothing, so a label's cost depends on neither the history nor a running flow.
"""

import hashlib
from collections.abc import Collection, Hashable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import pyarrow as pa
from sqlalchemy import Double, cast, delete, extract, func, insert, select, update

from .database import Database
from .tables import inbox

_AT_A_TIME = 500  # entries in one statement
_JULIAN_DAY_OF_1970 = 2_440_587.5


class Entry(NamedTuple):
    """An entry without its contents. `tables.py` describes the fields."""

    number: int
    received: float
    version: int | None
    kind: str
    rows: int
    problem: str | None
    size: int
    """In bytes."""


class Inbox:
    """One project's entries."""

    def __init__(self, database: Database) -> None:
        self._database = database

    def append(self, version: int | None, kind: Hashable, table: Any) -> None:
        """Add a version's rows, or labels. It returns once they are committed."""
        with pa.ipc.new_stream(sink := pa.BufferOutputStream(), table.schema) as writer:
            writer.write_table(table)
        alike = hashlib.sha256(ascii(kind).encode() + table.schema.serialize().to_pybytes())
        values = {"version": version, "kind": alike.hexdigest()[:16], "rows": table.num_rows}
        if self._database.is_sqlite:
            now: Any = (func.julianday("now") - _JULIAN_DAY_OF_1970) * 86_400
        else:
            now = cast(extract("epoch", func.clock_timestamp()), Double)
        with self._database.appending() as connection:
            connection.execute(
                insert(inbox).values(received=now), values | {"arrow": sink.getvalue().to_pybytes()}
            )

    def is_empty(self) -> bool:
        """Whether the flow has taken in everything."""
        with self._database.reading() as connection:
            return connection.scalar(select(inbox.c.number).limit(1)) is None

    def entries(self) -> list[Entry]:
        """All of them, the earliest first."""
        query = select(*inbox.c[Entry._fields[:-1]], func.length(inbox.c.arrow))
        with self._database.reading() as connection:
            return list(map(Entry._make, connection.execute(query.order_by(inbox.c.number))))

    def rejected(self) -> tuple[int, str | None]:
        """How many rows and labels the flow could not take in, and one of the reasons."""
        query = select(func.sum(inbox.c.rows), func.max(inbox.c.problem))
        with self._database.reading() as connection:
            rows, problem = connection.execute(query.where(inbox.c.problem.is_not(None))).one()
        return int(rows or 0), problem

    def read(self, entries: Sequence[Entry]) -> Iterator[tuple[Entry, Any]]:
        """Each of these with its table, unless a flow has just taken it in."""
        by_number = {entry.number: entry for entry in entries}
        query = select(inbox.c.number, inbox.c.arrow).order_by(inbox.c.number)
        for chosen in _among(by_number):
            with self._database.reading() as connection:
                found = connection.execute(query.where(chosen)).all()
            for number, content in found:
                yield by_number[number], pa.ipc.open_stream(content).read_all()

    def reject(self, entries: Iterable[Entry], problem: str) -> None:
        """Keep some entries, with the reason that they could not be taken in."""
        self._change(update(inbox).values(problem=problem.replace("\0", "")), entries)

    def remove(self, entries: Iterable[Entry]) -> None:
        """Delete some entries."""
        self._change(delete(inbox), entries)

    def _change(self, statement: Any, entries: Iterable[Entry]) -> None:
        with self._database.writing() as connection:
            for chosen in _among([entry.number for entry in entries]):
                connection.execute(statement.where(chosen))


def _among(numbers: Collection[int]) -> Iterator[Any]:
    ordered = sorted(numbers)
    for start in range(0, len(ordered), _AT_A_TIME):
        yield inbox.c.number.in_(ordered[start : start + _AT_A_TIME])
