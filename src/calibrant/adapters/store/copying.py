"""Copying a project's store into another database."""

from sqlalchemy import JSON, Connection, Table, delete, func, insert, select

from ...core.errors import ConfigError
from . import tables
from .rows import insert_columns
from .store import Store

_ROWS_AT_A_TIME = 20_000
_OF_BLOBS = (tables.scores, tables.answers, tables.sources)


def copy_store(source: Store, target: Store) -> None:
    """In one transaction, give an unused store another's contents and identity.

    It keeps its own project and lock. The inbox is moved and not copied, since services may be
    logging to either. That is all that is done for a store that has been given the rest already.
    """
    if source.database.name == target.database.name:
        return
    with source.database.appending() as old, target.database.writing() as new:
        locked = select(tables.state).with_for_update()
        state, theirs = (one.execute(locked).one()._asdict() for one in (old, new))
        _move_inbox(old, new)
        if theirs["last_batch"]:
            if state["last_batch"] > theirs["last_batch"] * (
                state["identity"] == theirs["identity"]
            ):
                raise ConfigError(
                    f"{target.database.name} already has other rows of this project, and two "
                    f"histories cannot be merged. Delete {source.database.name} if it is out of "
                    "date, or else change registry.name."
                )
            return
        for table in tables.metadata.sorted_tables:
            if table not in (tables.state, tables.inbox):
                new.execute(delete(table))
                _copy_table(old, new, table)
        del state["project"], state["holder"], state["running"]
        new.execute(tables.state.update().values(state))
        for table in () if target.database.is_sqlite else (tables.checks, tables.events):
            sequence = func.pg_get_serial_sequence(table.name, "number")
            new.execute(select(func.setval(sequence, func.max(table.c.number))))


def _move_inbox(old: Connection, new: Connection) -> None:
    inbox = tables.inbox
    for number in old.scalars(select(inbox.c.number).order_by(inbox.c.number)).all():
        taken = delete(inbox).where(inbox.c.number == number).returning(inbox)
        entry = old.execute(taken).one()._asdict()
        del entry["number"]
        new.execute(insert(inbox), entry)


def _copy_table(old: Connection, new: Connection, table: Table) -> None:
    size = 1 if table in _OF_BLOBS else _ROWS_AT_A_TIME
    for rows in old.execute(select(table)).partitions(size):
        if table in _OF_BLOBS or any(isinstance(column.type, JSON) for column in table.c):
            new.execute(insert(table), [row._asdict() for row in rows])
        else:
            insert_columns(new, table, list(map(list, zip(*rows, strict=True))))
