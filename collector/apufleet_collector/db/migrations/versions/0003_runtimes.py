"""Runtimes other than torch, and a job for each runtime of a host."""

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"

NAME = sa.Text().with_variant(sa.Text(collation="C"), "postgresql")
UNFINISHED = sa.text("ended_at IS NULL")


def upgrade() -> None:
    op.add_column("runtimes", sa.Column("provides", sa.Text(), nullable=False, server_default=""))
    db = op.get_bind()
    if db.dialect.name == "sqlite":
        _alter_jobs_on_sqlite(db)
    else:
        _alter_jobs()
    with op.batch_alter_table("triggers") as triggers:
        triggers.add_column(sa.Column("runtime", NAME, nullable=False, server_default=""))
        triggers.drop_constraint("triggers_pk", type_="primary")
        triggers.create_primary_key("triggers_pk", ["schedule_id", "host_id", "cause", "runtime"])


def _alter_jobs_on_sqlite(db: sa.Connection) -> None:
    """SQLite changes a constraint only by copying the table and dropping the old one."""
    if db.scalar(sa.text("PRAGMA foreign_keys")) and db.scalar(sa.text("SELECT max(id) FROM jobs")):
        raise RuntimeError("with foreign keys on, dropping the old jobs would delete their results")
    # The copy would count on from its highest row, and so use the keys of deleted jobs again.
    last = db.scalar(sa.text("SELECT seq FROM sqlite_sequence WHERE name = 'jobs'"))
    _alter_jobs()
    db.execute(sa.text("DELETE FROM sqlite_sequence WHERE name = 'jobs'"))
    if last:
        db.execute(sa.text("INSERT INTO sqlite_sequence VALUES ('jobs', :last)"), {"last": last})


def _alter_jobs() -> None:
    op.drop_index("one_unfinished_job_a_schedule_and_host", "jobs")
    op.drop_index("jobs_schedule_id_host_id_id_ix", "jobs")
    op.add_column("jobs", sa.Column("runtime", NAME, nullable=False, server_default=""))
    stored = sa.table("jobs", sa.column("runtime"), sa.column("spec", sa.JSON()))
    named = sa.func.coalesce(stored.c.spec["runtime"].as_string(), "")
    op.execute(stored.update().values(runtime=named))
    with op.batch_alter_table("jobs", table_kwargs={"sqlite_autoincrement": True}) as jobs:
        for columns in (["submission_id", "host_id"], ["schedule_id", "tick", "host_id"]):
            stem = "_".join(["jobs", *columns])
            jobs.drop_constraint(f"{stem}_key", type_="unique")
            jobs.create_unique_constraint(f"{stem}_runtime_key", [*columns, "runtime"])
    place = ["schedule_id", "host_id", "runtime"]
    op.create_index("jobs_schedule_id_host_id_runtime_id_ix", "jobs", [*place, "id"])
    op.create_index(
        "one_unfinished_job_a_schedule_and_runtime",
        "jobs",
        place,
        unique=True,
        sqlite_where=UNFINISHED,
        postgresql_where=UNFINISHED,
    )
