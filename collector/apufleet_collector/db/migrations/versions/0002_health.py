"""Columns for each host's health. findings/first_release.py fills in the standings."""

from datetime import UTC, datetime

import sqlalchemy as sa
from alembic import op
from sqlalchemy.dialects.postgresql import JSONB

revision = "0002"
down_revision = "0001"

SERIAL = sa.BigInteger().with_variant(sa.Integer(), "sqlite")
JSON = sa.JSON().with_variant(JSONB(), "postgresql")
TIME = sa.DateTime(timezone=True)


def upgrade() -> None:
    op.add_column("hosts", sa.Column("reasons", JSON))
    op.add_column("hosts", sa.Column("had_gpu", sa.Boolean()))
    op.execute(
        "UPDATE hosts SET had_gpu = "
        "(CAST(gpus AS TEXT) <> '[]' OR id IN (SELECT host_id FROM runtimes WHERE device = 'gpu'))"
    )
    op.add_column("runtimes", sa.Column("device_named", sa.Boolean()))
    op.add_column("schedules", sa.Column("since", TIME))
    op.execute(
        sa.table("schedules", sa.column("since", TIME)).update().values(since=datetime.now(UTC))
    )
    op.add_column("standings", sa.Column("standing", sa.LargeBinary()))
    op.add_column("standings", sa.Column("attempt_id", SERIAL))
    op.add_column(
        "standings", sa.Column("revision", sa.BigInteger(), nullable=False, server_default="0")
    )
    op.create_index("standings_host_id_revision_ix", "standings", ["host_id", "revision"])
