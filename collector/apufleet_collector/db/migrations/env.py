"""Run by Alembic, on the connection that `upgrade` hands it."""

from alembic import context

from apufleet_collector.db.migrations import VERSION_TABLE

context.configure(
    connection=context.config.attributes["connection"],
    version_table=VERSION_TABLE,
    transactional_ddl=True,
)
with context.begin_transaction():
    context.run_migrations()
