"""Add the inclusion probabilities of the rows that were drawn for labelling."""

import sqlalchemy as sa
from alembic import op

revision, down_revision = "3", "2"


def upgrade() -> None:
    """No earlier label had one."""
    op.create_table(
        "samples",
        sa.Column("key", sa.BigInteger, primary_key=True, autoincrement=False),
        sa.Column("batch", sa.Integer, primary_key=True, autoincrement=False),
        sa.Column("inclusion", sa.Double, nullable=False),
        sqlite_with_rowid=False,
    )
