"""Add what it takes for services and flows on several machines to share a store."""

import uuid
from typing import Any

import sqlalchemy as sa
from alembic import op

revision, down_revision = "4", "3"


def upgrade() -> None:
    """Earlier batches have no answers."""
    for name in ("identity", "project", "holder"):
        op.add_column("state", sa.Column(name, sa.Text))
    op.add_column("state", sa.Column("settings", sa.JSON))
    op.add_column("sources", sa.Column("answers", sa.Integer))
    op.add_column("events", sa.Column("is_refused", sa.Boolean))
    op.create_table(
        "answers",
        _key("batch", sa.Integer),
        sa.Column("bundle", sa.Text, nullable=False),
        sa.Column("parquet", sa.LargeBinary, nullable=False),
    )
    op.create_table(
        "repeats", _key("key", sa.BigInteger), _key("batch", sa.Integer), sqlite_with_rowid=False
    )
    op.create_table(
        "inbox",
        sa.Column("number", sa.BigInteger().with_variant(sa.Integer, "sqlite"), primary_key=True),
        sa.Column("received", sa.Double, nullable=False),
        sa.Column("version", sa.Integer),
        sa.Column("kind", sa.Text, nullable=False),
        sa.Column("rows", sa.Integer, nullable=False),
        sa.Column("arrow", sa.LargeBinary, nullable=False),
        sa.Column("problem", sa.Text),
    )
    op.execute(sa.text("UPDATE state SET identity = :new").bindparams(new=uuid.uuid4().hex))


def _key(name: str, kind: Any) -> sa.Column[Any]:
    return sa.Column(name, kind, primary_key=True, autoincrement=False)
