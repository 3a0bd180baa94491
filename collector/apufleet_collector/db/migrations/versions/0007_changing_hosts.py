"""Trial runtimes, the former names of hosts, and labels that operators set."""

import sqlalchemy as sa
from alembic import op
from sqlalchemy.dialects.postgresql import JSONB

revision = "0007"
down_revision = "0006"

NAME = sa.Text().with_variant(sa.Text(collation="C"), "postgresql")


def upgrade() -> None:
    op.add_column("runtimes", sa.Column("trial", sa.Boolean()))
    op.add_column("hosts", sa.Column("own_labels", sa.JSON().with_variant(JSONB(), "postgresql")))
    op.add_column(
        "hosts", sa.Column("relabelled", sa.Integer(), nullable=False, server_default="0")
    )
    op.create_table(
        "former_names",
        sa.Column("name", NAME, nullable=False),
        sa.Column("host_id", sa.Integer(), nullable=False),
        sa.PrimaryKeyConstraint("name", "host_id", name="former_names_pk"),
        sa.ForeignKeyConstraint(
            ["host_id"], ["hosts.id"], name="former_names_host_id_fk", ondelete="CASCADE"
        ),
    )
