"""Create the tables."""

from typing import Any

import sqlalchemy as sa
from alembic import op

revision, down_revision = "1", None


def upgrade() -> None:
    """A revision is a record, so it must not read `tables.py`, which will change."""
    state = op.create_table(
        "state",
        *_required(last_batch=sa.Integer),
        *_optional(cron=sa.Text, scheduled=sa.Double, running=sa.Double, finished=sa.Double),
        *_optional(failure=sa.Text),
    )
    op.bulk_insert(state, [{"last_batch": 0}])
    op.create_table(
        "batches",
        *_key(number=sa.Integer),
        *_required(model=sa.Text, source=sa.Text, digest=sa.Text, received=sa.Double),
        *_required(stored=sa.Double, rows=sa.Integer, labels=sa.Integer),
        *_optional(first_date=sa.Double, last_date=sa.Double),
        *_required(labelled=sa.Integer),
        *_optional(first_label=sa.Integer),
    )
    op.create_index("ix_batches_digest", "batches", ["digest"])
    op.create_table(
        "scores", *_key(batch=sa.Integer, part=sa.Integer), *_required(parquet=sa.LargeBinary)
    )
    op.create_table(
        "predictions",
        *_key(key=sa.BigInteger, batch=sa.Integer),
        *_required(scores_hash=sa.BigInteger),
        sqlite_with_rowid=False,
    )
    op.create_table(
        "labels",
        *_key(target=sa.Integer, key=sa.BigInteger, batch=sa.Integer),
        *_optional(name=sa.Text),
        *_required(first_batch=sa.Integer, labelled_at=sa.Double),
        sqlite_with_rowid=False,
    )
    op.create_index("ix_labels_batch", "labels", ["batch"])
    op.create_table(
        "sources",
        *_key(name=sa.Text),
        *_required(revision=sa.Text, uploads=sa.Integer, contents=sa.LargeBinary),
    )
    op.create_table(
        "checks",
        sa.Column("number", sa.Integer, primary_key=True),
        *_required(model=sa.Text, last_batch=sa.Integer, at=sa.Double, checked=sa.Integer),
        *_required(champion=sa.Integer, record=sa.JSON),
    )
    op.create_table(
        "events",
        sa.Column("number", sa.Integer, primary_key=True),
        *_required(at=sa.Double, kind=sa.Text, text=sa.Text),
        *_optional(undelivered=sa.Text),
    )


def _key(**types: Any) -> list[sa.Column[Any]]:
    return [sa.Column(n, kind, primary_key=True, autoincrement=False) for n, kind in types.items()]


def _required(**types: Any) -> list[sa.Column[Any]]:
    return [sa.Column(name, kind, nullable=False) for name, kind in types.items()]


def _optional(**types: Any) -> list[sa.Column[Any]]:
    return [sa.Column(name, kind) for name, kind in types.items()]
