"""Every table of the first release."""

import sqlalchemy as sa
from alembic import op
from sqlalchemy.dialects.postgresql import JSONB

revision = "0001"
down_revision = None

SERIAL = sa.BigInteger().with_variant(sa.Integer(), "sqlite")
NAME = sa.Text().with_variant(sa.Text(collation="C"), "postgresql")
JSON = sa.JSON().with_variant(JSONB(), "postgresql")
TIME = sa.DateTime(timezone=True)


def upgrade() -> None:
    op.create_table(
        "authority",
        sa.Column("id", sa.Integer(), autoincrement=False, nullable=False),
        sa.Column("certificate", sa.Text(), nullable=False),
        sa.Column("private_key", sa.Text(), nullable=False),
        sa.PrimaryKeyConstraint("id", name="authority_pk"),
    )
    op.create_table(
        "cases",
        sa.Column("id", sa.Integer(), nullable=False),
        sa.Column("digest", NAME, nullable=False),
        sa.Column("check_name", sa.Text(), nullable=False),
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("device", sa.Text(), nullable=False),
        sa.Column("variant", sa.Text(), nullable=False),
        sa.PrimaryKeyConstraint("id", name="cases_pk"),
        sa.UniqueConstraint("digest", name="cases_digest_key"),
    )
    op.create_table(
        "catalogues",
        sa.Column("id", sa.Integer(), nullable=False),
        sa.Column("digest", NAME, nullable=False),
        sa.Column("body", sa.LargeBinary(), nullable=False),
        sa.PrimaryKeyConstraint("id", name="catalogues_pk"),
        sa.UniqueConstraint("digest", name="catalogues_digest_key"),
    )
    op.create_table(
        "changes",
        sa.Column("id", SERIAL, nullable=False),
        sa.Column("made_at", TIME, nullable=False),
        sa.Column("actor", NAME, nullable=False),
        sa.Column("token_id", sa.Text(), nullable=False),
        sa.Column("method", sa.Text(), nullable=False),
        sa.Column("request", sa.Text(), nullable=False),
        sa.PrimaryKeyConstraint("id", name="changes_pk"),
        sqlite_autoincrement=True,
    )
    op.create_index("changes_actor_id_ix", "changes", ["actor", "id"])
    op.create_table(
        "fingerprints",
        sa.Column("id", sa.Integer(), nullable=False),
        sa.Column("digest", NAME, nullable=False),
        sa.Column("components", JSON, nullable=False),
        sa.PrimaryKeyConstraint("id", name="fingerprints_pk"),
        sa.UniqueConstraint("digest", name="fingerprints_digest_key"),
    )
    op.create_table(
        "known_issues",
        sa.Column("id", SERIAL, nullable=False),
        sa.Column("public_id", NAME, nullable=False),
        sa.Column("cases", JSON, nullable=False),
        sa.Column("reason", sa.Text(), nullable=False),
        sa.Column("stack", JSON, nullable=False),
        sa.Column("fingerprint_digest", sa.Text(), nullable=False),
        sa.Column("created_at", TIME, nullable=False),
        sa.PrimaryKeyConstraint("id", name="known_issues_pk"),
        sa.UniqueConstraint("public_id", name="known_issues_public_id_key"),
        sqlite_autoincrement=True,
    )
    op.create_table(
        "quantities",
        sa.Column("id", sa.Integer(), nullable=False),
        sa.Column("digest", NAME, nullable=False),
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("unit", sa.Text(), nullable=False),
        sa.Column("better", sa.Text()),
        sa.PrimaryKeyConstraint("id", name="quantities_pk"),
        sa.UniqueConstraint("digest", name="quantities_digest_key"),
    )
    op.create_table(
        "quarantines",
        sa.Column("id", SERIAL, nullable=False),
        sa.Column("public_id", NAME, nullable=False),
        sa.Column("digest", NAME, nullable=False),
        sa.Column("case_name", sa.Text(), nullable=False),
        sa.Column("fingerprint_digest", sa.Text(), nullable=False),
        sa.Column("reason", sa.Text(), nullable=False),
        sa.Column("host", sa.Text(), nullable=False),
        sa.Column("job", sa.Text(), nullable=False),
        sa.Column("created_at", TIME, nullable=False),
        sa.PrimaryKeyConstraint("id", name="quarantines_pk"),
        sa.UniqueConstraint("digest", name="quarantines_digest_key"),
        sa.UniqueConstraint("public_id", name="quarantines_public_id_key"),
        sqlite_autoincrement=True,
    )
    op.create_table(
        "retention_clock",
        sa.Column("id", sa.Integer(), autoincrement=False, nullable=False),
        sa.Column("reached", TIME, nullable=False),
        sa.PrimaryKeyConstraint("id", name="retention_clock_pk"),
    )
    op.create_table(
        "schedules",
        sa.Column("id", SERIAL, nullable=False),
        sa.Column("name", NAME, nullable=False),
        sa.Column("body", sa.LargeBinary(), nullable=False),
        sa.Column("paused", sa.Boolean(), nullable=False),
        sa.Column("next_tick", TIME),
        sa.Column("last_tick", TIME),
        sa.PrimaryKeyConstraint("id", name="schedules_pk"),
        sa.UniqueConstraint("name", name="schedules_name_key"),
        sqlite_autoincrement=True,
    )
    op.create_table(
        "submissions",
        sa.Column("id", SERIAL, nullable=False),
        sa.Column("request_id", NAME),
        sa.Column("request_digest", sa.Text(), nullable=False),
        sa.Column("created_at", TIME, nullable=False),
        sa.Column("job_ids", JSON),
        sa.PrimaryKeyConstraint("id", name="submissions_pk"),
        sa.UniqueConstraint("request_id", name="submissions_request_id_key"),
    )
    op.create_table(
        "tokens",
        sa.Column("id", SERIAL, nullable=False),
        sa.Column("public_id", NAME, nullable=False),
        sa.Column("secret_hash", sa.Text(), nullable=False),
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("role", sa.Text(), nullable=False),
        sa.Column("host", NAME),
        sa.Column("created_at", TIME, nullable=False),
        sa.Column("created_by", sa.Text(), nullable=False),
        sa.Column("ends_at", TIME),
        sa.Column("revoked", sa.Boolean(), nullable=False),
        sa.PrimaryKeyConstraint("id", name="tokens_pk"),
        sa.UniqueConstraint("host", name="tokens_host_key"),
        sa.UniqueConstraint("public_id", name="tokens_public_id_key"),
        sqlite_autoincrement=True,
    )
    op.create_index("tokens_ends_at_ix", "tokens", ["ends_at"])
    op.create_table(
        "workloads",
        sa.Column("id", sa.Integer(), nullable=False),
        sa.Column("digest", NAME, nullable=False),
        sa.Column("check_name", sa.Text(), nullable=False),
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("device", sa.Text(), nullable=False),
        sa.Column("variant", sa.Text(), nullable=False),
        sa.Column("runtime", sa.Text(), nullable=False),
        sa.Column("definition", sa.Text(), nullable=False),
        sa.Column("host_state", sa.Text(), nullable=False),
        sa.Column("measurement", sa.Text(), nullable=False),
        sa.Column("unit", sa.Text(), nullable=False),
        sa.Column("better", sa.Text(), nullable=False),
        sa.PrimaryKeyConstraint("id", name="workloads_pk"),
        sa.UniqueConstraint("digest", name="workloads_digest_key"),
    )
    op.create_table(
        "hosts",
        sa.Column("id", sa.Integer(), nullable=False),
        sa.Column("name", NAME, nullable=False),
        sa.Column("agent_id", sa.Text(), nullable=False),
        sa.Column("epoch", sa.BigInteger(), nullable=False),
        sa.Column("connected", sa.Boolean(), nullable=False),
        sa.Column("not_ready_reason", sa.Text()),
        sa.Column("state", sa.Text()),
        sa.Column("state_reason", sa.Text(), nullable=False),
        sa.Column("wait_reason", sa.Text(), nullable=False),
        sa.Column("withheld_runtimes", JSON, nullable=False),
        sa.Column("attention", sa.Text(), nullable=False),
        sa.Column("cordon_reason", sa.Text()),
        sa.Column("stacks", JSON, nullable=False),
        sa.Column("first_seen_at", TIME, nullable=False),
        sa.Column("last_seen_at", TIME, nullable=False),
        sa.Column("address", sa.Text(), nullable=False),
        sa.Column("metrics_address", sa.Text(), nullable=False),
        sa.Column("agent_version", sa.Text(), nullable=False),
        sa.Column("simulated", sa.Boolean(), nullable=False),
        sa.Column("gpus", JSON, nullable=False),
        sa.Column("digest", sa.Text()),
        sa.Column("catalogue_id", sa.Integer(), nullable=False),
        sa.ForeignKeyConstraint(["catalogue_id"], ["catalogues.id"], name="hosts_catalogue_id_fk"),
        sa.PrimaryKeyConstraint("id", name="hosts_pk"),
        sa.UniqueConstraint("name", name="hosts_name_key"),
    )
    op.create_table(
        "findings",
        sa.Column("id", SERIAL, nullable=False),
        sa.Column("public_id", NAME, nullable=False),
        sa.Column("host_id", sa.Integer(), nullable=False),
        sa.Column("kind", sa.Text(), nullable=False),
        sa.Column("state", sa.Text(), nullable=False),
        sa.Column("runtime", sa.Text(), nullable=False),
        sa.Column("device", sa.Text(), nullable=False),
        sa.Column("good_fingerprint_id", sa.Integer()),
        sa.Column("bad_fingerprint_id", sa.Integer()),
        sa.Column("cause", JSON, nullable=False),
        sa.Column("began_at", TIME, nullable=False),
        sa.Column("opened_at", TIME, nullable=False),
        sa.Column("ended_at", TIME),
        sa.Column("note", sa.Text(), nullable=False),
        sa.ForeignKeyConstraint(
            ["bad_fingerprint_id"], ["fingerprints.id"], name="findings_bad_fingerprint_id_fk"
        ),
        sa.ForeignKeyConstraint(
            ["good_fingerprint_id"], ["fingerprints.id"], name="findings_good_fingerprint_id_fk"
        ),
        sa.ForeignKeyConstraint(
            ["host_id"], ["hosts.id"], name="findings_host_id_fk", ondelete="CASCADE"
        ),
        sa.PrimaryKeyConstraint("id", name="findings_pk"),
        sa.UniqueConstraint("public_id", name="findings_public_id_key"),
        sqlite_autoincrement=True,
    )
    op.create_index("findings_host_id_id_ix", "findings", ["host_id", "id"])
    op.create_index("findings_state_id_ix", "findings", ["state", "id"])
    op.create_index(
        "unended_findings",
        "findings",
        ["host_id"],
        sqlite_where=sa.text("ended_at IS NULL"),
        postgresql_where=sa.text("ended_at IS NULL"),
    )
    op.create_table(
        "jobs",
        sa.Column("id", SERIAL, nullable=False),
        sa.Column("public_id", NAME, nullable=False),
        sa.Column("submission_id", SERIAL),
        sa.Column("schedule_id", SERIAL),
        sa.Column("schedule", NAME),
        sa.Column("tick", TIME),
        sa.Column("forced", sa.Boolean(), nullable=False),
        sa.Column("lapses", sa.Boolean(), nullable=False),
        sa.Column("served_at", TIME),
        sa.Column("rerun", sa.Boolean(), nullable=False),
        sa.Column("created_by", sa.Text()),
        sa.Column("rerun_schedule_id", SERIAL),
        sa.Column("gpu_runtime", sa.Text()),
        sa.Column("host_id", sa.Integer(), nullable=False),
        sa.Column("state", sa.Text(), nullable=False),
        sa.Column("verdict", sa.Text()),
        sa.Column("reason", sa.Text(), nullable=False),
        sa.Column("spec", JSON, nullable=False),
        sa.Column("run_now", sa.Boolean(), nullable=False),
        sa.Column("limit_seconds", sa.Double(), nullable=False),
        sa.Column("created_at", TIME, nullable=False),
        sa.Column("deadline", TIME),
        sa.Column("ended_at", TIME),
        sa.Column("offers", sa.Integer(), nullable=False),
        sa.Column("passed", sa.Integer(), nullable=False),
        sa.Column("warned", sa.Integer(), nullable=False),
        sa.Column("failed", sa.Integer(), nullable=False),
        sa.Column("skipped", sa.Integer(), nullable=False),
        sa.Column("errored", sa.Integer(), nullable=False),
        sa.Column("progress", JSON),
        sa.Column("revision", sa.BigInteger(), nullable=False),
        sa.ForeignKeyConstraint(["host_id"], ["hosts.id"], name="jobs_host_id_fk"),
        sa.ForeignKeyConstraint(
            ["submission_id"], ["submissions.id"], name="jobs_submission_id_fk"
        ),
        sa.PrimaryKeyConstraint("id", name="jobs_pk"),
        sa.UniqueConstraint("public_id", name="jobs_public_id_key"),
        sa.UniqueConstraint(
            "schedule_id", "tick", "host_id", name="jobs_schedule_id_tick_host_id_key"
        ),
        sa.UniqueConstraint("submission_id", "host_id", name="jobs_submission_id_host_id_key"),
        sqlite_autoincrement=True,
    )
    op.create_index("jobs_host_id_id_ix", "jobs", ["host_id", "id"])
    op.create_index("jobs_host_id_state_ix", "jobs", ["host_id", "state"])
    op.create_index("jobs_schedule_id_host_id_id_ix", "jobs", ["schedule_id", "host_id", "id"])
    op.create_index("jobs_schedule_id_ix", "jobs", ["schedule", "id"])
    op.create_index("jobs_state_id_ix", "jobs", ["state", "id"])
    op.create_index("jobs_verdict_id_ix", "jobs", ["verdict", "id"])
    op.create_index(
        "one_running_job_a_host",
        "jobs",
        ["host_id"],
        unique=True,
        sqlite_where=sa.text("state = 'running'"),
        postgresql_where=sa.text("state = 'running'"),
    )
    op.create_index(
        "one_unfinished_job_a_schedule_and_host",
        "jobs",
        ["schedule_id", "host_id"],
        unique=True,
        sqlite_where=sa.text("ended_at IS NULL"),
        postgresql_where=sa.text("ended_at IS NULL"),
    )
    op.create_table(
        "kernel_events",
        sa.Column("id", SERIAL, nullable=False),
        sa.Column("host_id", sa.Integer(), nullable=False),
        sa.Column("boot_id", NAME, nullable=False),
        sa.Column("sequence", sa.BigInteger(), nullable=False),
        sa.Column("occurred_at", TIME, nullable=False),
        sa.Column("seconds_since_boot", sa.Double(), nullable=False),
        sa.Column("kind", NAME, nullable=False),
        sa.Column("pci", sa.Text(), nullable=False),
        sa.Column("message", sa.Text(), nullable=False),
        sa.Column("process", sa.Text(), nullable=False),
        sa.Column("pid", sa.BigInteger(), nullable=False),
        sa.ForeignKeyConstraint(
            ["host_id"], ["hosts.id"], name="kernel_events_host_id_fk", ondelete="CASCADE"
        ),
        sa.PrimaryKeyConstraint("id", name="kernel_events_pk"),
        sa.UniqueConstraint(
            "host_id", "boot_id", "sequence", name="kernel_events_host_id_boot_id_sequence_key"
        ),
    )
    op.create_index(
        "kernel_events_host_id_occurred_at_ix", "kernel_events", ["host_id", "occurred_at"]
    )
    op.create_index("kernel_events_kind_occurred_at_ix", "kernel_events", ["kind", "occurred_at"])
    op.create_index("kernel_events_occurred_at_id_ix", "kernel_events", ["occurred_at", "id"])
    op.create_table(
        "labels",
        sa.Column("host_id", sa.Integer(), nullable=False),
        sa.Column("name", NAME, nullable=False),
        sa.Column("value", NAME, nullable=False),
        sa.ForeignKeyConstraint(
            ["host_id"], ["hosts.id"], name="labels_host_id_fk", ondelete="CASCADE"
        ),
        sa.PrimaryKeyConstraint("host_id", "name", name="labels_pk"),
    )
    op.create_index("labels_name_value_ix", "labels", ["name", "value"])
    op.create_table(
        "runtimes",
        sa.Column("host_id", sa.Integer(), nullable=False),
        sa.Column("position", sa.Integer(), nullable=False),
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("kind", sa.Text()),
        sa.Column("source", sa.Text(), nullable=False),
        sa.Column("device", sa.Text(), nullable=False),
        sa.Column("fingerprint_id", sa.Integer()),
        sa.Column("problem", sa.Text(), nullable=False),
        sa.ForeignKeyConstraint(
            ["fingerprint_id"], ["fingerprints.id"], name="runtimes_fingerprint_id_fk"
        ),
        sa.ForeignKeyConstraint(
            ["host_id"], ["hosts.id"], name="runtimes_host_id_fk", ondelete="CASCADE"
        ),
        sa.PrimaryKeyConstraint("host_id", "position", name="runtimes_pk"),
    )
    op.create_table(
        "series",
        sa.Column("id", SERIAL, nullable=False),
        sa.Column("host_id", sa.Integer(), nullable=False),
        sa.Column("workload_id", sa.Integer(), nullable=False),
        sa.Column("status", sa.Text(), nullable=False),
        sa.Column("runs", sa.Integer(), nullable=False),
        sa.Column("baseline", sa.Double()),
        sa.Column("level", sa.Double()),
        sa.Column("peer_level", sa.Double()),
        sa.Column("accepted_level", sa.Double()),
        sa.Column("usual", sa.LargeBinary(), nullable=False),
        sa.Column("changed", sa.LargeBinary(), nullable=False),
        sa.Column("first_fingerprint_id", sa.Integer()),
        sa.Column("fingerprint_id", sa.Integer()),
        sa.Column("job_id", SERIAL),
        sa.Column("updated_at", TIME, nullable=False),
        sa.ForeignKeyConstraint(
            ["host_id"], ["hosts.id"], name="series_host_id_fk", ondelete="CASCADE"
        ),
        sa.ForeignKeyConstraint(["workload_id"], ["workloads.id"], name="series_workload_id_fk"),
        sa.PrimaryKeyConstraint("id", name="series_pk"),
        sa.UniqueConstraint("host_id", "workload_id", name="series_host_id_workload_id_key"),
        sqlite_autoincrement=True,
    )
    op.create_index("series_status_ix", "series", ["status"])
    op.create_index("series_workload_id_ix", "series", ["workload_id"])
    op.create_table(
        "stack_history",
        sa.Column("id", SERIAL, nullable=False),
        sa.Column("host_id", sa.Integer(), nullable=False),
        sa.Column("runtime", sa.Text(), nullable=False),
        sa.Column("fingerprint_id", sa.Integer(), nullable=False),
        sa.Column("seen_at", TIME, nullable=False),
        sa.ForeignKeyConstraint(
            ["fingerprint_id"], ["fingerprints.id"], name="stack_history_fingerprint_id_fk"
        ),
        sa.ForeignKeyConstraint(
            ["host_id"], ["hosts.id"], name="stack_history_host_id_fk", ondelete="CASCADE"
        ),
        sa.PrimaryKeyConstraint("id", name="stack_history_pk"),
    )
    op.create_index("stack_history_host_id_id_ix", "stack_history", ["host_id", "id"])
    op.create_table(
        "standings",
        sa.Column("host_id", sa.Integer(), nullable=False),
        sa.Column("digest", NAME, nullable=False),
        sa.Column("runtime", sa.Text(), nullable=False),
        sa.Column("check_name", NAME, nullable=False),
        sa.Column("device", sa.Text(), nullable=False),
        sa.Column("variant", sa.Text(), nullable=False),
        sa.Column("routine", sa.Boolean(), nullable=False),
        sa.Column("verdict", sa.Text(), nullable=False),
        sa.Column("job", sa.Text(), nullable=False),
        sa.Column("fingerprint_id", sa.Integer()),
        sa.Column("checked_at", TIME, nullable=False),
        sa.Column("scorecard", sa.LargeBinary(), nullable=False),
        sa.ForeignKeyConstraint(
            ["host_id"], ["hosts.id"], name="standings_host_id_fk", ondelete="CASCADE"
        ),
        sa.PrimaryKeyConstraint("host_id", "digest", name="standings_pk"),
    )
    op.create_table(
        "triggers",
        sa.Column("schedule_id", SERIAL, nullable=False),
        sa.Column("host_id", sa.Integer(), nullable=False),
        sa.Column("cause", NAME, nullable=False),
        sa.Column("created_at", TIME, nullable=False),
        sa.ForeignKeyConstraint(
            ["host_id"], ["hosts.id"], name="triggers_host_id_fk", ondelete="CASCADE"
        ),
        sa.PrimaryKeyConstraint("schedule_id", "host_id", "cause", name="triggers_pk"),
    )
    op.create_table(
        "attempts",
        sa.Column("id", SERIAL, nullable=False),
        sa.Column("job_id", SERIAL, nullable=False),
        sa.Column("number", sa.BigInteger(), nullable=False),
        sa.Column("host_id", sa.Integer(), nullable=False),
        sa.Column("outcome", sa.Text()),
        sa.Column("reason", sa.Text(), nullable=False),
        sa.Column("accepted", sa.Boolean(), nullable=False),
        sa.Column("reported", sa.Boolean(), nullable=False),
        sa.Column("superseded", sa.Boolean(), nullable=False),
        sa.Column("started_at", TIME, nullable=False),
        sa.Column("due_at", TIME, nullable=False),
        sa.Column("ended_at", TIME),
        sa.Column("seconds", sa.Double()),
        sa.Column("fingerprint_id", sa.Integer()),
        sa.Column("environments", JSON),
        sa.Column("kernel_events", JSON),
        sa.Column("host_state", sa.Text()),
        sa.Column("harm", JSON),
        sa.Column("telemetry", sa.LargeBinary()),
        sa.ForeignKeyConstraint(
            ["fingerprint_id"], ["fingerprints.id"], name="attempts_fingerprint_id_fk"
        ),
        sa.ForeignKeyConstraint(["host_id"], ["hosts.id"], name="attempts_host_id_fk"),
        sa.ForeignKeyConstraint(
            ["job_id"], ["jobs.id"], name="attempts_job_id_fk", ondelete="CASCADE"
        ),
        sa.PrimaryKeyConstraint("id", name="attempts_pk"),
        sa.UniqueConstraint("job_id", "number", name="attempts_job_id_number_key"),
    )
    op.create_index("attempts_host_id_ix", "attempts", ["host_id"])
    op.create_index(
        "one_open_attempt_a_host",
        "attempts",
        ["host_id"],
        unique=True,
        sqlite_where=sa.text("outcome IS NULL"),
        postgresql_where=sa.text("outcome IS NULL"),
    )
    op.create_table(
        "finding_cases",
        sa.Column("finding_id", SERIAL, nullable=False),
        sa.Column("subject", NAME, nullable=False),
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("variant", sa.Text(), nullable=False),
        sa.Column("workload_id", sa.Integer()),
        sa.Column("expected", sa.Double()),
        sa.Column("value", sa.Double()),
        sa.Column("unit", sa.Text(), nullable=False),
        sa.Column("change", sa.Double()),
        sa.Column("standing", NAME),
        sa.Column("case_id", sa.Integer()),
        sa.Column("message", sa.Text(), nullable=False),
        sa.Column("recovered", sa.Boolean(), nullable=False),
        sa.ForeignKeyConstraint(["case_id"], ["cases.id"], name="finding_cases_case_id_fk"),
        sa.ForeignKeyConstraint(
            ["finding_id"], ["findings.id"], name="finding_cases_finding_id_fk", ondelete="CASCADE"
        ),
        sa.ForeignKeyConstraint(
            ["workload_id"], ["workloads.id"], name="finding_cases_workload_id_fk"
        ),
        sa.PrimaryKeyConstraint("finding_id", "subject", name="finding_cases_pk"),
    )
    op.create_table(
        "reruns",
        sa.Column("series_id", SERIAL, nullable=False),
        sa.Column("host_id", sa.Integer(), nullable=False),
        sa.ForeignKeyConstraint(
            ["series_id"], ["series.id"], name="reruns_series_id_fk", ondelete="CASCADE"
        ),
        sa.PrimaryKeyConstraint("series_id", name="reruns_pk"),
    )
    op.create_table(
        "case_results",
        sa.Column("attempt_id", SERIAL, nullable=False),
        sa.Column("position", sa.Integer(), nullable=False),
        sa.Column("case_id", sa.Integer(), nullable=False),
        sa.Column("seconds", sa.Double(), nullable=False),
        sa.Column("ended_check", sa.Boolean(), nullable=False),
        sa.Column("verdict", sa.Text(), nullable=False),
        sa.Column("message", sa.Text(), nullable=False),
        sa.Column("details", JSON),
        sa.Column("conditions", sa.Text()),
        sa.Column("definition", sa.Text()),
        sa.Column("telemetry", sa.LargeBinary()),
        sa.Column("series_id", SERIAL),
        sa.ForeignKeyConstraint(
            ["attempt_id"], ["attempts.id"], name="case_results_attempt_id_fk", ondelete="CASCADE"
        ),
        sa.PrimaryKeyConstraint("attempt_id", "position", name="case_results_pk"),
        sqlite_with_rowid=False,
    )
    op.create_index(
        "timings_by_series",
        "case_results",
        ["series_id", "attempt_id"],
        sqlite_where=sa.text("series_id IS NOT NULL"),
        postgresql_where=sa.text("series_id IS NOT NULL"),
    )
    op.create_table(
        "measurements",
        sa.Column("attempt_id", SERIAL, nullable=False),
        sa.Column("position", sa.Integer(), nullable=False),
        sa.Column("ordinal", sa.Integer(), nullable=False),
        sa.Column("value", sa.Double(), nullable=False),
        sa.Column("quantity_id", sa.Integer(), nullable=False),
        sa.Column("samples", sa.LargeBinary()),
        sa.ForeignKeyConstraint(
            ["attempt_id", "position"],
            ["case_results.attempt_id", "case_results.position"],
            name="measurements_attempt_id_fk",
            ondelete="CASCADE",
        ),
        sa.PrimaryKeyConstraint("attempt_id", "position", "ordinal", name="measurements_pk"),
        sqlite_with_rowid=False,
    )
