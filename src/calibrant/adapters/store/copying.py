"""Copying a project's store into another database."""

from sqlalchemy import JSON, Connection, Table, delete, func, insert, select

from . import tables
from .rows import insert_columns
from .store import Store

_ROWS_AT_A_TIME = 20_000
_OF_BLOBS = (tables.scores, tables.answers, tables.sources)


def copy_store(source: Store, target: Store) -> None:
    """In one transaction, give an unused store another's contents and identity.

    It keeps its inbox, to which services may already be logging, and its own project and lock.
    """
    with source.database.writing() as old, target.database.writing() as new:
        for table in tables.metadata.sorted_tables:
            if table not in (tables.state, tables.inbox):
                new.execute(delete(table))
                _copy_table(old, new, table)
        state = old.execute(select(tables.state)).one()._asdict()
        del state["project"], state["holder"], state["running"]
        new.execute(tables.state.update().values(state))
        for table in () if target.database.is_sqlite else (tables.checks, tables.events):
            sequence = func.pg_get_serial_sequence(table.name, "number")
            new.execute(select(func.setval(sequence, func.max(table.c.number))))


def _copy_table(old: Connection, new: Connection, table: Table) -> None:
    size = 1 if table in _OF_BLOBS else _ROWS_AT_A_TIME
    for rows in old.execute(select(table)).partitions(size):
        if table in _OF_BLOBS or any(isinstance(column.type, JSON) for column in table.c):
            new.execute(insert(table), [row._asdict() for row in rows])
        else:
            insert_columns(new, table, list(map(list, zip(*rows, strict=True))))
