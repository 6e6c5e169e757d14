"""The connection to the store: its transactions, its errors, and its schema's revisions."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any

from sqlalchemy import (
    URL,
    Connection,
    Engine,
    NullPool,
    create_engine,
    event,
    inspect,
    select,
    text,
)
from sqlalchemy.exc import DBAPIError

from ...core.errors import InputError
from . import tables

MIGRATIONS = Path(__file__).with_name("migrations")
REVISION = "3"
"""The latest of those. A store that has it is opened without Alembic's slow import."""
_REVISION_QUERY = text("SELECT version_num FROM alembic_version")
_LOCK_TIMEOUT = 600  # seconds
_UNWRITABLE = ("SQLITE_FULL", "SQLITE_IOERR", "SQLITE_READONLY", "SQLITE_BUSY", "SQLITE_CANTOPEN")


class StoreError(InputError):
    """The store is damaged, or was written by a later Calibrant."""


def damaged(what: object, why: object) -> StoreError:
    """The error for a store, or a file of an earlier one, that cannot be read."""
    return StoreError(
        f"{what} is damaged ({why}). Restore it, or delete its folder to start afresh from the "
        "files that are still in the incoming folder."
    )


class Database:
    """A database whose schema is today's: opening it applies any revisions that it lacks."""

    def __init__(self, url: URL, create: bool = False) -> None:
        self.name, self._engine = url.database, _engine(url)
        self._upgrade(create)

    @contextmanager
    def reading(self) -> Iterator[Connection]:
        """A transaction that only reads."""
        with self._transaction(writes=False) as connection:
            yield connection

    @contextmanager
    def writing(self) -> Iterator[Connection]:
        """A transaction that waits for other writers, and is kept only if the block succeeds."""
        with self._transaction(writes=True) as connection:
            connection.execute(select(tables.state.c.last_batch).with_for_update())
            yield connection

    @contextmanager
    def _transaction(self, writes: bool) -> Iterator[Connection]:
        try:
            with (
                self._engine.connect() as connection,
                connection.execution_options(writes=writes).begin(),
            ):
                yield connection
        except DBAPIError as error:
            if getattr(error.orig, "sqlite_errorname", "").startswith(_UNWRITABLE):
                raise OSError(
                    f"{self.name} cannot be written: {error.orig}. Check the disk's free space "
                    "and permissions."
                ) from None
            raise damaged(self.name, error.orig) from None

    def _upgrade(self, create: bool) -> None:
        with self.reading() as connection:
            has_tables = inspect(connection).has_table("alembic_version")
            revision = connection.scalar(_REVISION_QUERY) if has_tables else None
        if revision == REVISION:
            return
        if revision is None and not create:
            raise damaged(self.name, "it has no tables")

        from alembic import command
        from alembic.config import Config
        from alembic.util import CommandError

        with self._transaction(writes=True) as connection:
            config = Config(attributes={"connection": connection})
            config.set_main_option("script_location", str(MIGRATIONS).replace("%", "%%"))
            try:
                command.upgrade(config, "head")
            except CommandError as error:
                raise StoreError(
                    f"{self.name} was written by a later Calibrant ({error}). Upgrade Calibrant."
                ) from None


@lru_cache(maxsize=8)
def _engine(url: URL) -> Engine:
    """It keeps compiled statements but no connections, which a fork must not share."""
    if url.get_backend_name() != "sqlite":
        return create_engine(url, poolclass=NullPool)
    options = {"timeout": _LOCK_TIMEOUT, "isolation_level": None}
    engine = create_engine(url, poolclass=NullPool, connect_args=options)
    event.listen(engine, "begin", _begin_sqlite)
    return engine


def _begin_sqlite(connection: Any) -> None:
    """SQLite has no FOR UPDATE, so a writer takes the database's lock as it begins."""
    writes = connection.get_execution_options()["writes"]
    connection.exec_driver_sql("BEGIN IMMEDIATE" if writes else "BEGIN")
