"""The connection to a store: its transactions, its locks, its errors, and its schema's revisions.

A project's tables are a SQLite file, or a schema of a PostgreSQL database.
"""

import hashlib
import os
import re
import socket
import threading
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, Self

from filelock import FileLock, Timeout
from sqlalchemy import (
    URL,
    Connection,
    Engine,
    NullPool,
    create_engine,
    event,
    func,
    inspect,
    select,
    text,
)
from sqlalchemy.exc import DataError, DBAPIError
from sqlalchemy.schema import CreateSchema

from ...core.errors import CalibrantError, InputError
from ..system.privacy import STORE_URL, without_secrets
from . import tables

MIGRATIONS = Path(__file__).with_name("migrations")
REVISION = "4"
"""The latest of those. A store that has it is opened without Alembic's slow import."""
SCHEMA_PREFIX = "calibrant_"
FENCING_TOKEN = "CALIBRANT_FENCING_TOKEN"
"""The variable by which a flow and its stages show that the flow's lock is still theirs."""

_REVISION_QUERY = text("SELECT version_num FROM alembic_version")
_LOCK_TIMEOUT = 600  # seconds
_PING_TIMEOUT = 4
_UNWRITABLE = ("SQLITE_FULL", "SQLITE_IOERR", "SQLITE_READONLY", "SQLITE_BUSY", "SQLITE_CANTOPEN")
_LIBPQ_DEFAULTS = {  # so that a host that has vanished is noticed within a minute
    "connect_timeout": _PING_TIMEOUT,
    "keepalives_idle": 20,
    "keepalives_interval": 10,
    "keepalives_count": 3,
    "tcp_user_timeout": 60_000,
    "application_name": "calibrant",
}


class StoreError(InputError):
    """The store is damaged, or was written by a later Calibrant."""


def damaged(what: object, why: object) -> StoreError:
    """The error for a store, or a file of an earlier one, that cannot be read."""
    return StoreError(
        f"{what} is damaged ({why}). Restore it. Or else delete its folder and run `calibrant "
        "migrate --afresh`, to start again from the files that are still in the incoming folder."
    )


def slug(project: str) -> str:
    """A project's name as an identifier. No two names have the same one.

    >>> slug("fraud"), slug("Fraud (EU)")
    ('fraud', 'fraud_eu_9bd2b1b2')
    """
    plain = re.sub(r"[^a-z0-9]+", "_", project.lower()).strip("_")[:40]
    return plain if plain == project else f"{plain}_{_hash(project).hex()[:8]}"


@dataclass(frozen=True)
class Database:
    """One project's tables. Nothing connects until it is used."""

    url: URL
    project: str | None = None
    """The project's name, if the store is shared."""
    patience: float | None = None
    """The seconds after which a transaction fails, for a caller that must not wait."""

    @property
    def is_sqlite(self) -> bool:
        """Otherwise it is PostgreSQL."""
        return self.url.get_backend_name() == "sqlite"

    @property
    def name(self) -> str:
        """Where it is, without any password."""
        if self.is_sqlite:
            return str(self.url.database)
        port = f":{self.url.port}" if self.url.port else ""
        return f"{self.url.host or ''}{port}/{self.url.database or ''}"

    @contextmanager
    def reading(self) -> Iterator[Connection]:
        """A transaction that only reads."""
        with self._transaction(writes=False) as connection:
            yield connection

    @contextmanager
    def appending(self) -> Iterator[Connection]:
        """A transaction that only adds rows, so that on PostgreSQL it waits for no other."""
        with self._transaction(writes=True) as connection:
            yield connection

    @contextmanager
    def writing(self) -> Iterator[Connection]:
        """A transaction that waits for other writers, and is kept only if the block succeeds."""
        with self._transaction(writes=True) as connection:
            self._require_holder(connection.scalar(select(tables.state.c.holder).with_for_update()))
            yield connection

    def check_fencing_token(self) -> None:
        """Raise in a flow whose lock was freed, as by a restart of the server, and then taken."""
        with self.reading() as connection:
            self._require_holder(connection.scalar(select(tables.state.c.holder)))

    @contextmanager
    def fencing(self) -> Iterator[None]:
        """Make any earlier flow's writes fail, once this process has taken the flow's lock."""
        with self.appending() as connection:
            connection.execute(tables.state.update().values(holder=(token := uuid.uuid4().hex)))
        os.environ[FENCING_TOKEN] = f"{self.project}:{token}"
        try:
            yield
        finally:
            os.environ.pop(FENCING_TOKEN, None)

    @contextmanager
    def lock(self, name: str, when_taken: Callable[[], None] | None = None) -> Iterator[None]:
        """Hold one of the project's locks, which is freed if this process dies.

        If another has it, this calls `when_taken`, which may raise, and then waits.
        """
        with self._file_lock(name) if self.is_sqlite else self._advisory_lock(name) as acquire:
            if not acquire(False):
                if when_taken:
                    when_taken()
                acquire(True)
            yield

    def revision(self) -> str | None:
        """That of its tables, or None if it has none."""
        if self.is_sqlite and not Path(self.name).exists():
            return None
        with self.reading() as connection:
            has_tables = inspect(connection).has_table("alembic_version")
            return connection.scalar(_REVISION_QUERY) if has_tables else None

    def upgraded(self, create: bool = False) -> Self:
        """The database, once it has had any revisions that it lacks."""
        if (revision := self.revision()) == REVISION:
            return self
        if revision is None and not create:
            raise damaged(self.name, "it has no tables")

        from alembic import command
        from alembic.config import Config
        from alembic.util import CommandError

        with _ALEMBIC, self._transaction(writes=True) as connection:
            if not self.is_sqlite:
                connection.execute(select(func.pg_advisory_xact_lock(self._key("upgrade"))))
                if not inspect(connection).has_schema(self._schema):
                    connection.execute(CreateSchema(self._schema))
            config = Config(attributes={"connection": connection})
            config.set_main_option("script_location", str(MIGRATIONS).replace("%", "%%"))
            try:
                command.upgrade(config, "head")
            except CommandError as error:
                raise StoreError(
                    f"{self.name} was written by a later Calibrant ({error}). Upgrade Calibrant."
                ) from None
            if self.project:
                unclaimed = tables.state.update().where(tables.state.c.project.is_(None))
                connection.execute(unclaimed.values(project=self.project))
        return self

    @property
    def _schema(self) -> str:
        return SCHEMA_PREFIX + slug(self.project or "")

    def _require_holder(self, holder: str | None) -> None:
        project, _, token = os.environ.get(FENCING_TOKEN, "").rpartition(":")
        if project == self.project and token != holder:
            raise CalibrantError(
                "This run lost its connection to the store, and another has since taken over. "
                "That one carries on from here."
            )

    def _key(self, lock: str) -> int:
        return int.from_bytes(_hash(f"{self._schema} {lock}")[:8], signed=True)

    @contextmanager
    def _file_lock(self, name: str) -> Iterator[Callable[[bool], bool]]:
        lock = FileLock(f"{self.name}.{name}.lock", thread_local=False)

        def acquire(waits: bool) -> bool:
            with suppress(Timeout):
                lock.acquire(blocking=waits)
            return lock.is_locked

        try:
            yield acquire
        finally:
            lock.release()

    @contextmanager
    def _advisory_lock(self, name: str) -> Iterator[Callable[[bool], bool]]:
        def acquire(waits: bool) -> bool:
            function = func.pg_advisory_lock if waits else func.pg_try_advisory_lock
            with self._errors():
                outcome = connection.scalar(select(function(self._key(name))))
                connection.commit()
            return waits or bool(outcome)

        with self._errors():
            connection = self._connect(writes=False)
        try:
            yield acquire
        finally:
            with suppress(DBAPIError), _deadline(connection, _PING_TIMEOUT):
                connection.execute(select(func.pg_advisory_unlock_all()))
            connection.invalidate()
            connection.close()

    @contextmanager
    def _transaction(self, writes: bool) -> Iterator[Connection]:
        with (
            self._errors(),
            self._connect(writes) as connection,
            _deadline(connection, None if self.is_sqlite else self.patience),
        ):
            yield connection
            connection.commit()

    def _connect(self, writes: bool, may_retry: bool = True) -> Connection:
        """A connection whose transaction has begun. A pooled one may have died since its last."""
        engine = _engine(self.url, self.patience or _LOCK_TIMEOUT, os.getpid())
        connection = engine.connect().execution_options(writes=writes)
        try:
            connection.begin()
            if not self.is_sqlite:
                settings = {"search_path": self._schema, "jit": "off"}
                with _deadline(connection, _PING_TIMEOUT):
                    connection.execute(
                        select(*(func.set_config(*pair, True) for pair in settings.items()))
                    )
        except DBAPIError as error:
            connection.close()
            if error.connection_invalidated and may_retry:
                return self._connect(writes, may_retry=False)
            raise
        return connection

    @contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except DBAPIError as error:
            why = without_secrets(str(error.orig).partition("\n")[0].strip())
            if getattr(error.orig, "sqlite_errorname", "").startswith(_UNWRITABLE):
                raise OSError(
                    f"{self.name} cannot be written: {why}. Check the disk's free space and "
                    "permissions."
                ) from None
            if self.is_sqlite:
                raise damaged(self.name, why) from None
            if isinstance(error, DataError):
                raise InputError(f"The store cannot hold a value: {why}.") from None
            raise OSError(
                f"The store at {self.name} failed: {why}. Check its server and {STORE_URL}."
            ) from None


_ALEMBIC = threading.Lock()  # its context is a global


def _hash(name: str) -> bytes:
    return hashlib.sha256(name.encode()).digest()


@lru_cache(maxsize=16)
def _engine(url: URL, lock_timeout: float, process: int) -> Engine:
    """Each `process` has its own, since a fork must not share connections."""
    if url.get_backend_name() == "sqlite":
        options: dict[str, Any] = {"timeout": lock_timeout, "isolation_level": None}
        engine = create_engine(url, poolclass=NullPool, connect_args=options)
        event.listen(engine, "begin", _begin_sqlite)
        return engine
    options = {key: value for key, value in _LIBPQ_DEFAULTS.items() if key not in url.query}
    # A prepared statement would keep its plan from when the tables were small.
    options["prepare_threshold"] = None
    return create_engine(url, pool_size=4, max_overflow=-1, connect_args=options)


def _begin_sqlite(connection: Any) -> None:
    """SQLite has no FOR UPDATE, so a writer takes the database's lock as it begins."""
    writes = connection.get_execution_options()["writes"]
    connection.exec_driver_sql("BEGIN IMMEDIATE" if writes else "BEGIN")


@contextmanager
def _deadline(connection: Any, seconds: float | None) -> Iterator[None]:
    """Cut the connection if the block overruns. libpq would wait for a frozen server for ever."""
    if seconds is None:
        yield
        return
    with socket.socket(fileno=socket.dup(connection.connection.fileno())) as line:

        def cut() -> None:
            with suppress(OSError):
                line.shutdown(socket.SHUT_RDWR)

        (timer := threading.Timer(seconds, cut)).daemon = True
        timer.start()
        try:
            yield
        finally:
            timer.cancel()
