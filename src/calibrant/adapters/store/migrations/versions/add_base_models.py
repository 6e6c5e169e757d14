"""Add what it takes to watch several base models at once."""

import sqlalchemy as sa
from alembic import op

revision, down_revision = "2", "1"


def upgrade() -> None:
    """Earlier batches named no base model."""
    op.add_column("state", sa.Column("comparisons", sa.JSON))
    op.add_column("batches", sa.Column("last_label", sa.Integer))
    op.add_column("batches", sa.Column("declared", sa.Text))
    op.add_column("batches", sa.Column("resembles", sa.Text))
    op.execute(
        "UPDATE batches SET last_label = "
        "(SELECT max(labels.batch) FROM labels WHERE labels.target = batches.number)"
    )
