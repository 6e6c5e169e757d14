"""Alembic's entry point. It runs the revisions within the transaction of `Database`."""

from alembic import context

context.configure(connection=context.config.attributes["connection"])
context.run_migrations()
