"""Workarounds, and the software of a host that an attempt ran on."""

import sqlalchemy as sa
from alembic import op
from sqlalchemy.dialects.postgresql import JSONB

revision = "0006"
down_revision = "0005"

NAME = sa.Text().with_variant(sa.Text(collation="C"), "postgresql")
UNASKED = sa.text("ended_at IS NULL AND looked_up IS NULL")


def upgrade() -> None:
    op.add_column("attempts", sa.Column("software", sa.JSON().with_variant(JSONB(), "postgresql")))
    op.add_column("findings", sa.Column("workaround", NAME))
    op.add_column("findings", sa.Column("looked_up", sa.Boolean()))
    op.create_index(
        "findings_to_look_up",
        "findings",
        ["kind", "host_id"],
        sqlite_where=UNASKED,
        postgresql_where=UNASKED,
    )
    op.create_table(
        "workarounds",
        sa.Column("subject", NAME, nullable=False),
        sa.Column("build", NAME, nullable=False),
        sa.Column("job", NAME, nullable=False),
        sa.Column("tries", sa.Integer(), nullable=False),
        sa.Column("answer", sa.Text(), nullable=False),
        sa.Column("cured", sa.Boolean()),
        sa.PrimaryKeyConstraint("subject", name="workarounds_pk"),
    )
