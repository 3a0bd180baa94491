"""Runtimes other than torch."""

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"


def upgrade() -> None:
    op.add_column("runtimes", sa.Column("provides", sa.Text(), nullable=False, server_default=""))
