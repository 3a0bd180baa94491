"""Notifications: their receivers, what is to be told, and the messages that wait."""

import sqlalchemy as sa
from alembic import op

revision = "0004"
down_revision = "0003"

NAME = sa.Text().with_variant(sa.Text(collation="C"), "postgresql")
SERIAL = sa.BigInteger().with_variant(sa.Integer(), "sqlite")
TIME = sa.DateTime(timezone=True)


def upgrade() -> None:
    op.create_table(
        "receivers",
        sa.Column("name", NAME, nullable=False),
        sa.Column("added_at", TIME, nullable=False),
        sa.Column("seen_at", TIME, nullable=False),
        sa.Column("next_try_at", TIME, nullable=False),
        sa.Column("delivered_at", TIME),
        sa.Column("failing_since", TIME),
        sa.Column("failures", sa.Integer(), nullable=False),
        sa.Column("error", sa.Text(), nullable=False),
        sa.Column("dropped", sa.Integer(), nullable=False),
        sa.PrimaryKeyConstraint("name", name="receivers_pk"),
    )
    op.create_table(
        "news",
        sa.Column("id", SERIAL, nullable=False),
        sa.Column("host_id", sa.Integer(), nullable=False),
        sa.Column("finding_id", SERIAL),
        sa.PrimaryKeyConstraint("id", name="news_pk"),
        sa.ForeignKeyConstraint(["host_id"], ["hosts.id"], "news_host_id_fk", ondelete="CASCADE"),
    )
    op.create_table(
        "troubles",
        sa.Column("host_id", sa.Integer(), nullable=False),
        sa.Column("subject", NAME, nullable=False),
        sa.Column("kind", sa.Text(), nullable=False),
        sa.Column("runtime", sa.Text(), nullable=False),
        sa.Column("check_name", sa.Text(), nullable=False),
        sa.Column("cause", sa.Text(), nullable=False),
        sa.Column("certain", sa.Boolean(), nullable=False),
        sa.Column("detail", sa.Text(), nullable=False),
        sa.Column("weight", sa.Double(), nullable=False),
        sa.Column("finding_id", SERIAL),
        sa.Column("began_at", TIME, nullable=False),
        sa.Column("ended_at", TIME),
        sa.Column("announced", sa.Boolean(), nullable=False),
        sa.Column("due_at", TIME),
        sa.Column("told_at", TIME),
        sa.Column("damping", sa.Double(), nullable=False),
        sa.PrimaryKeyConstraint("host_id", "subject", name="troubles_pk"),
        sa.ForeignKeyConstraint(
            ["host_id"], ["hosts.id"], "troubles_host_id_fk", ondelete="CASCADE"
        ),
    )
    op.create_index("troubles_due_at_ix", "troubles", ["due_at"])
    op.create_table(
        "outbox",
        sa.Column("id", SERIAL, nullable=False),
        sa.Column("receiver", NAME, nullable=False),
        sa.Column("created_at", TIME, nullable=False),
        sa.Column("tone", sa.Text(), nullable=False),
        sa.Column("title", sa.Text(), nullable=False),
        sa.Column("body", sa.Text(), nullable=False),
        sa.PrimaryKeyConstraint("id", name="outbox_pk"),
        sa.ForeignKeyConstraint(
            ["receiver"], ["receivers.name"], "outbox_receiver_fk", ondelete="CASCADE"
        ),
        sqlite_autoincrement=True,
    )
