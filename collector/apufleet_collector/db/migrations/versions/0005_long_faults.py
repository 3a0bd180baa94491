"""The probe of the database, machines that share a name, and texts that cases share."""

import sqlalchemy as sa
from alembic import op
from sqlalchemy.dialects.postgresql import JSONB

revision = "0005"
down_revision = "0004"

SERIAL = sa.BigInteger().with_variant(sa.Integer(), "sqlite")
JSON = sa.JSON().with_variant(JSONB(), "postgresql")

_WHOLE = """
    SELECT coalesce(substr(b.rest, 1, t.base_length), '') || t.rest
    FROM case_texts t
    LEFT JOIN case_texts b ON b.attempt_id = t.attempt_id AND b.number = t.base
    WHERE t.attempt_id = r.attempt_id AND t.number = {number}
"""
_MESSAGE = f"coalesce(({_WHOLE.format(number='r.message_number')}), r.message)"
_DETAIL = """
    replace(
        replace(({whole}), {character}(1), (SELECT name FROM cases WHERE id = r.case_id)),
        {character}(2), {message}
    )
"""
_DETAILS = {
    "sqlite": """
        SELECT json_group_object(d.key, CASE d.type WHEN 'text' THEN d.value ELSE {detail} END)
        FROM json_each(r.details) d
    """,
    "postgresql": """
        SELECT jsonb_object_agg(
            d.key,
            CASE jsonb_typeof(d.value) WHEN 'string' THEN d.value #>> '{{}}' ELSE {detail} END
        )
        FROM jsonb_each(r.details) d
    """,
}
_NUMBER = {
    "sqlite": "d.value",
    "postgresql": "CASE jsonb_typeof(d.value) WHEN 'number' THEN CAST(d.value AS integer) END",
}
_VIEW = """
    CREATE VIEW case_results AS
    SELECT r.attempt_id, r.position, r.case_id, r.seconds, r.ended_check, r.verdict,
        {message} AS message,
        CASE WHEN r.details IS NOT NULL THEN ({details}) END AS details,
        r.conditions, r.definition, r.telemetry, r.series_id
    FROM case_rows r
"""
_READERS = """
    SELECT CASE grantee WHEN 0 THEN 'PUBLIC' ELSE CAST(CAST(grantee AS regrole) AS text) END
    FROM pg_class, aclexplode(relacl)
    WHERE oid = CAST('case_rows' AS regclass) AND privilege_type = 'SELECT'
"""


def upgrade() -> None:
    op.create_table(
        "probe",
        sa.Column("id", sa.Integer(), nullable=False, autoincrement=False),
        sa.Column("offline_before", sa.DateTime(timezone=True), nullable=False),
        sa.Column("filler", sa.LargeBinary(), nullable=False),
        sa.PrimaryKeyConstraint("id", name="probe_pk"),
    )
    op.add_column("hosts", sa.Column("instance", sa.Text(), nullable=False, server_default=""))
    op.add_column("hosts", sa.Column("rivalry", JSON))
    op.add_column("findings", sa.Column("messages", JSON))
    op.add_column("findings", sa.Column("synopsis", sa.LargeBinary()))
    op.add_column("finding_cases", sa.Column("message_number", sa.Integer()))
    # "case DIGEST KEY" keeps 8 of the digest's 32 digits.
    op.execute(
        "UPDATE finding_cases SET subject = substr(subject, 1, 13) || substr(subject, 38) "
        "WHERE substr(subject, 1, 5) = 'case '"
    )
    _share_texts(op.get_bind())


def _share_texts(db: sa.Connection) -> None:
    """Put a view in place of `case_results`, which gives the texts whole as the table did."""
    op.rename_table("case_results", "case_rows")
    op.add_column("case_rows", sa.Column("message_number", sa.Integer()))
    op.create_table(
        "case_texts",
        sa.Column("attempt_id", SERIAL, nullable=False),
        sa.Column("number", sa.Integer(), nullable=False),
        sa.Column("base", sa.Integer()),
        sa.Column("base_length", sa.Integer(), nullable=False),
        sa.Column("rest", sa.Text(), nullable=False),
        sa.PrimaryKeyConstraint("attempt_id", "number", name="case_texts_pk"),
        sa.ForeignKeyConstraint(
            ["attempt_id"], ["attempts.id"], name="case_texts_attempt_id_fk", ondelete="CASCADE"
        ),
    )
    engine = db.dialect.name
    detail = _DETAIL.format(
        whole=_WHOLE.format(number=_NUMBER[engine]),
        character="char" if engine == "sqlite" else "chr",
        message=_MESSAGE,
    )
    op.execute(_VIEW.format(message=_MESSAGE, details=_DETAILS[engine].format(detail=detail)))
    if engine == "postgresql":
        for role in db.scalars(sa.text(_READERS)).all():
            op.execute(f"GRANT SELECT ON case_results TO {role}".replace(":", r"\:"))
