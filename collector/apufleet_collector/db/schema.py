"""The tables. A change here needs a migration, and a line in docs/reference/database.md."""

from datetime import UTC, datetime
from typing import Any, TypeAlias

from sqlalchemy import (
    JSON,
    BigInteger,
    Boolean,
    Column,
    DateTime,
    Dialect,
    Double,
    ForeignKey,
    ForeignKeyConstraint,
    Index,
    Integer,
    LargeBinary,
    MetaData,
    PrimaryKeyConstraint,
    Row,
    Table,
    Text,
    TypeDecorator,
    UniqueConstraint,
    text,
)
from sqlalchemy.dialects.postgresql import JSONB

AnyRow: TypeAlias = Row[*tuple[Any, ...]]


class Time(TypeDecorator[datetime]):
    """A moment. SQLite keeps no zone, so it is given UTC."""

    impl = DateTime(timezone=True)
    cache_ok = True

    def process_bind_param(self, value: datetime | None, dialect: Dialect) -> datetime | None:
        return value and value.astimezone(UTC)

    def process_result_value(self, value: datetime | None, dialect: Dialect) -> datetime | None:
        return value.replace(tzinfo=UTC) if value and not value.tzinfo else value


# SQLite numbers rows by itself only for INTEGER, which has 64 bits there.
Serial = BigInteger().with_variant(Integer(), "sqlite")
# Sorts by bytes on both engines, whatever the server's locale.
Name = Text().with_variant(Text(collation="C"), "postgresql")
Json = JSON(none_as_null=True).with_variant(JSONB(none_as_null=True), "postgresql")

_EMPTY = text("''")

metadata = MetaData(
    naming_convention={
        "pk": "%(table_name)s_pk",
        "fk": "%(table_name)s_%(column_0_name)s_fk",
        "uq": "%(table_name)s_%(column_0_N_name)s_key",
        "ix": "%(table_name)s_%(column_0_N_name)s_ix",
    }
)


def _required(name: str, *arguments: Any, **options: Any) -> Column[Any]:
    return Column(name, *arguments, nullable=False, **options)


def _owner(name: str, target: str, **options: Any) -> Column[Any]:
    """Return a column that refers to the row which this one is part of, and is deleted with."""
    return _required(name, ForeignKey(target, ondelete="CASCADE"), **options)


def _interned(name: str, *columns: Column[Any]) -> Table:
    """Define a table of values that many rows share, each stored once under its digest."""
    return Table(
        name,
        metadata,
        Column("id", Integer, primary_key=True),
        _required("digest", Name, unique=True),
        *columns,
    )


def _index_where(name: str, *columns: str, condition: str, unique: bool = False) -> Index:
    where = text(condition)
    return Index(name, *columns, unique=unique, sqlite_where=where, postgresql_where=where)


def _unique_where(name: str, *columns: str, condition: str) -> Index:
    return _index_where(name, *columns, condition=condition, unique=True)


fingerprints = _interned("fingerprints", _required("components", Json))
# In protobuf's binary form, which keeps the fields of a newer agent.
catalogues = _interned("catalogues", _required("body", LargeBinary))
cases = _interned(
    "cases",
    _required("check_name", Text),
    _required("name", Text),
    _required("device", Text),
    _required("variant", Text),
)
quantities = _interned(
    "quantities", _required("name", Text), _required("unit", Text), Column("better", Text)
)

# What makes timings comparable. The variant includes the job's own variables.
workloads = _interned(
    "workloads",
    *(_required(name, Text) for name in ("check_name", "name", "device", "variant", "runtime")),
    *(_required(name, Text) for name in ("definition", "host_state")),
    *(_required(name, Text) for name in ("measurement", "unit", "better")),
)

hosts = Table(
    "hosts",
    metadata,
    Column("id", Integer, primary_key=True),
    _required("name", Name, unique=True),
    _required("agent_id", Text),
    _required("epoch", BigInteger),
    _required("connected", Boolean),
    # NULL while the agent would accept work.
    Column("not_ready_reason", Text),
    Column("state", Text),
    _required("state_reason", Text),
    _required("wait_reason", Text),
    _required("withheld_runtimes", Json),
    _required("attention", Text),
    # NULL unless it is cordoned.
    Column("cordon_reason", Text),
    # By runtime: the digest of the last stack on which it worked.
    _required("stacks", Json),
    _required("first_seen_at", Time),
    _required("last_seen_at", Time),
    _required("address", Text),
    _required("metrics_address", Text),
    _required("agent_version", Text),
    _required("simulated", Boolean),
    _required("gpus", Json),
    # The digest of its agent's last description, which is stored again only if it differs.
    Column("digest", Text),
    _required("catalogue_id", ForeignKey("catalogues.id")),
    # The HealthReasons that its agent reports. NULL for an agent of the first release.
    Column("reasons", Json),
    # As in HealthRecord.
    Column("had_gpu", Boolean),
    # As in Hello.
    _required("instance", Text, server_default=_EMPTY),
    # Any second machine with this name: see hosts/rivals.py.
    Column("rivalry", Json),
    # The labels as its agent last gave them, and how often an operator has changed any.
    Column("own_labels", Json),
    _required("relabelled", Integer, server_default="0"),
)

# By which an agent is known until it has learnt its host's new name.
former_names = Table(
    "former_names",
    metadata,
    Column("name", Name, primary_key=True),
    _owner("host_id", "hosts.id", primary_key=True),
)

labels = Table(
    "labels",
    metadata,
    _owner("host_id", "hosts.id", primary_key=True),
    Column("name", Name, primary_key=True),
    _required("value", Name),
    Index(None, "name", "value"),
)

runtimes = Table(
    "runtimes",
    metadata,
    _owner("host_id", "hosts.id", primary_key=True),
    Column("position", Integer, primary_key=True),
    _required("name", Text),
    Column("kind", Text),
    _required("source", Text),
    _required("device", Text),
    Column("fingerprint_id", ForeignKey("fingerprints.id")),
    _required("problem", Text),
    Column("device_named", Boolean),
    _required("provides", Text, server_default=_EMPTY),
    Column("trial", Boolean),
)

stack_history = Table(
    "stack_history",
    metadata,
    Column("id", Serial, primary_key=True),
    _owner("host_id", "hosts.id"),
    _required("runtime", Text),
    _required("fingerprint_id", ForeignKey("fingerprints.id")),
    _required("seen_at", Time),
    Index(None, "host_id", "id"),
)

submissions = Table(
    "submissions",
    metadata,
    Column("id", Serial, primary_key=True),
    Column("request_id", Name, unique=True),
    _required("request_digest", Text),
    _required("created_at", Time),
    # The jobs that served a request to fire a schedule, which may be older than the request.
    Column("job_ids", Json),
)

schedules = Table(
    "schedules",
    metadata,
    # Never used twice, since jobs and triggers may outlive the row.
    Column("id", Serial, primary_key=True),
    _required("name", Name, unique=True),
    # In protobuf's binary form, without `paused` and the output fields.
    _required("body", LargeBinary),
    _required("paused", Boolean),
    # NULL while it is paused, and if it fires only on changes.
    Column("next_tick", Time),
    Column("last_tick", Time),
    # Since when it has asked this of these hosts.
    Column("since", Time),
    sqlite_autoincrement=True,
)

# Jobs that a schedule owes a host, until the host is online and not running one.
triggers = Table(
    "triggers",
    metadata,
    Column("schedule_id", Serial, primary_key=True),
    _owner("host_id", "hosts.id", primary_key=True),
    Column("cause", Name, primary_key=True),
    _required("created_at", Time),
    # The one whose stack changed. Empty for any that the schedule runs in.
    Column("runtime", Name, primary_key=True, server_default=_EMPTY),
)

jobs = Table(
    "jobs",
    metadata,
    # The order of submission. Watches and page tokens rely on no number being used twice.
    Column("id", Serial, primary_key=True),
    _required("public_id", Name, unique=True),
    Column("submission_id", ForeignKey("submissions.id")),
    Column("schedule_id", Serial),
    Column("schedule", Name),
    # NULL if a change or an operator fired the schedule.
    Column("tick", Time),
    # Whether an operator fired the schedule, so that neither a pause nor a window holds it.
    _required("forced", Boolean, default=False),
    # Whether the next tick expires it, if it has no deadline and nothing of it is done.
    _required("lapses", Boolean, default=False),
    # When the host last had its turn at the schedule. The earliest gets a free slot.
    Column("served_at", Time),
    _required("rerun", Boolean, default=False),
    # NULL if the collector made it.
    Column("created_by", Text),
    # For a rerun: the schedule whose pause, windows and max_hosts it keeps to.
    Column("rerun_schedule_id", Serial),
    # NULL if it uses no GPU.
    Column("gpu_runtime", Text),
    _required("host_id", ForeignKey("hosts.id")),
    _required("state", Text),
    Column("verdict", Text),
    _required("reason", Text, default=""),
    _required("spec", Json),
    _required("run_now", Boolean),
    _required("limit_seconds", Double),
    _required("created_at", Time),
    Column("deadline", Time),
    Column("ended_at", Time),
    # The number of the latest offer, which outlives an attempt that was declined.
    _required("offers", Integer, default=0),
    _required("passed", Integer, default=0),
    _required("warned", Integer, default=0),
    _required("failed", Integer, default=0),
    _required("skipped", Integer, default=0),
    _required("errored", Integer, default=0),
    Column("progress", Json),
    # Rises with each change, for watches.
    _required("revision", BigInteger, default=0),
    # As in the spec.
    _required("runtime", Name, server_default=_EMPTY),
    UniqueConstraint("submission_id", "host_id", "runtime"),
    Index(None, "host_id", "id"),
    Index(None, "host_id", "state"),
    Index(None, "state", "id"),
    Index(None, "verdict", "id"),
    _unique_where("one_running_job_a_host", "host_id", condition="state = 'running'"),
    UniqueConstraint("schedule_id", "tick", "host_id", "runtime"),
    Index(None, "schedule_id", "host_id", "runtime", "id"),
    Index(None, "schedule", "id"),
    _unique_where(
        "one_unfinished_job_a_schedule_and_runtime",
        "schedule_id",
        "host_id",
        "runtime",
        condition="ended_at IS NULL",
    ),
    sqlite_autoincrement=True,
)

attempts = Table(
    "attempts",
    metadata,
    Column("id", Serial, primary_key=True),
    _owner("job_id", "jobs.id"),
    _required("number", BigInteger),
    _required("host_id", ForeignKey("hosts.id")),
    # NULL while the attempt is open.
    Column("outcome", Text),
    _required("reason", Text, default=""),
    _required("accepted", Boolean, default=False),
    # False for an attempt that the collector declared lost, which a late report replaces.
    _required("reported", Boolean, default=False),
    # Whether the stack changed afterwards, so that its cases no longer count.
    _required("superseded", Boolean, default=False),
    _required("started_at", Time),
    # When it counts as lost, if it has not been reported.
    _required("due_at", Time),
    Column("ended_at", Time),
    Column("seconds", Double),
    Column("fingerprint_id", ForeignKey("fingerprints.id")),
    Column("environments", Json),
    Column("kernel_events", Json),
    Column("host_state", Text),
    Column("harm", Json),
    # In protobuf's binary form.
    Column("telemetry", LargeBinary),
    Column("software", Json),
    UniqueConstraint("job_id", "number"),
    # Without this, deleting a host would read every attempt, to check the foreign key.
    Index(None, "host_id"),
    _unique_where("one_open_attempt_a_host", "host_id", condition="outcome IS NULL"),
)

# People read this through the view `case_results`, which migration 0005 defines.
case_rows = Table(
    "case_rows",
    metadata,
    _required("attempt_id", Serial),
    _required("position", Integer),
    # No foreign key, here or in `quantity_id`: PostgreSQL would lock a shared row for each result.
    _required("case_id", Integer),
    _required("seconds", Double),
    _required("ended_check", Boolean),
    _required("verdict", Text),
    _required("message", Text),
    Column("details", Json),
    Column("conditions", Text),
    Column("definition", Text),
    Column("telemetry", LargeBinary),
    # Set for a timing. No foreign key, which would cost a lookup for each of them.
    Column("series_id", Serial),
    # If set, the message is that row of `case_texts`.
    Column("message_number", Integer),
    _index_where("timings_by_series", "series_id", "attempt_id", condition="series_id IS NOT NULL"),
    # Their names are from before the table was renamed.
    ForeignKeyConstraint(
        ["attempt_id"], ["attempts.id"], name="case_results_attempt_id_fk", ondelete="CASCADE"
    ),
    PrimaryKeyConstraint("attempt_id", "position", name="case_results_pk"),
    sqlite_with_rowid=False,
)

# See jobs/shared_texts.py.
case_texts = Table(
    "case_texts",
    metadata,
    _owner("attempt_id", "attempts.id", primary_key=True),
    Column("number", Integer, primary_key=True),
    Column("base", Integer),
    _required("base_length", Integer),
    _required("rest", Text),
)

measurements = Table(
    "measurements",
    metadata,
    Column("attempt_id", Serial, primary_key=True),
    Column("position", Integer, primary_key=True),
    Column("ordinal", Integer, primary_key=True),
    _required("value", Double),
    _required("quantity_id", Integer),
    # Little-endian float64.
    Column("samples", LargeBinary),
    ForeignKeyConstraint(
        ["attempt_id", "position"],
        ["case_rows.attempt_id", "case_rows.position"],
        ondelete="CASCADE",
    ),
    sqlite_with_rowid=False,
)

kernel_events = Table(
    "kernel_events",
    metadata,
    Column("id", Serial, primary_key=True),
    _owner("host_id", "hosts.id"),
    _required("boot_id", Name),
    _required("sequence", BigInteger),
    _required("occurred_at", Time),
    _required("seconds_since_boot", Double),
    _required("kind", Name),
    _required("pci", Text),
    _required("message", Text),
    _required("process", Text),
    # 0 if the log names no culprit.
    _required("pid", BigInteger),
    UniqueConstraint("host_id", "boot_id", "sequence"),
    Index(None, "occurred_at", "id"),
    Index(None, "host_id", "occurred_at"),
    Index(None, "kind", "occurred_at"),
)

known_issues = Table(
    "known_issues",
    metadata,
    Column("id", Serial, primary_key=True),
    _required("public_id", Name, unique=True),
    _required("cases", Json),
    _required("reason", Text),
    _required("stack", Json),
    # Empty if any stack with those components is meant.
    _required("fingerprint_digest", Text),
    _required("created_at", Time),
    sqlite_autoincrement=True,
)

quarantines = Table(
    "quarantines",
    metadata,
    Column("id", Serial, primary_key=True),
    _required("public_id", Name, unique=True),
    # The digest of the case and the stack, since an index limits the length of text.
    _required("digest", Name, unique=True),
    _required("case_name", Text),
    _required("fingerprint_digest", Text),
    _required("reason", Text),
    _required("host", Text),
    _required("job", Text),
    _required("created_at", Time),
    sqlite_autoincrement=True,
)

series = Table(
    "series",
    metadata,
    Column("id", Serial, primary_key=True),
    _owner("host_id", "hosts.id"),
    _required("workload_id", ForeignKey("workloads.id")),
    _required("status", Text),
    _required("runs", Integer),
    # These four are speeds: the logarithm of a throughput, or minus that of a time.
    Column("baseline", Double),
    Column("level", Double),
    Column("peer_level", Double),
    # A level that an operator has accepted, at which the host is no outlier.
    Column("accepted_level", Double),
    # The latest speeds, as little-endian float32: before a confirmed change, and since.
    _required("usual", LargeBinary),
    _required("changed", LargeBinary),
    # The stack on which the baseline began, and that of the latest run that counted.
    Column("first_fingerprint_id", Integer),
    Column("fingerprint_id", Integer),
    # The job of that run, which a rerun copies.
    Column("job_id", Serial),
    _required("updated_at", Time),
    UniqueConstraint("host_id", "workload_id"),
    Index(None, "workload_id"),
    Index(None, "status"),
    sqlite_autoincrement=True,
)

# Series that want another run, until their host has no other rerun waiting.
reruns = Table(
    "reruns",
    metadata,
    _owner("series_id", "series.id", primary_key=True),
    _required("host_id", Integer),
)

# The latest status of each check on each host.
standings = Table(
    "standings",
    metadata,
    _owner("host_id", "hosts.id", primary_key=True),
    # The digest of the next four columns, since an index limits the length of text.
    Column("digest", Name, primary_key=True),
    _required("runtime", Text),
    _required("check_name", Name),
    # "gpu" or "cpu", or empty if the job could not get that far.
    _required("device", Text),
    _required("variant", Text),
    # False for an experiment: a submitted job with variables of its own.
    _required("routine", Boolean),
    _required("verdict", Text),
    # The job that explains the verdict.
    _required("job", Text),
    Column("fingerprint_id", Integer),
    # When it last tested something or, if it never has, when it last ran.
    _required("checked_at", Time),
    # How each case has fared, to compare with other hosts: see analysis/scorecards.py.
    _required("scorecard", LargeBinary),
    # A Standing in protobuf's binary form, compressed. NULL only until a migration is complete.
    Column("standing", LargeBinary),
    # The latest attempt that it counts. No foreign key, since retention may remove that.
    Column("attempt_id", Serial),
    # Rises with each change.
    _required("revision", BigInteger, server_default="0"),
    Index(None, "host_id", "revision"),
)

findings = Table(
    "findings",
    metadata,
    Column("id", Serial, primary_key=True),
    _required("public_id", Name, unique=True),
    _owner("host_id", "hosts.id"),
    _required("kind", Text),
    _required("state", Text),
    _required("runtime", Text),
    _required("device", Text),
    Column("good_fingerprint_id", ForeignKey("fingerprints.id")),
    Column("bad_fingerprint_id", ForeignKey("fingerprints.id")),
    _required("cause", Json),
    _required("began_at", Time),
    _required("opened_at", Time),
    Column("ended_at", Time),
    _required("note", Text, default=""),
    # A list of those that several of its cases have.
    Column("messages", Json),
    # See findings/synopses.py.
    Column("synopsis", LargeBinary),
    # The subject of its row in `workarounds`, and whether that was looked up since it last failed.
    Column("workaround", Name),
    Column("looked_up", Boolean),
    Index(None, "host_id", "id"),
    Index(None, "state", "id"),
    _index_where("unended_findings", "host_id", condition="ended_at IS NULL"),
    _index_where(
        "findings_to_look_up",
        "kind",
        "host_id",
        condition="ended_at IS NULL AND looked_up IS NULL",
    ),
    sqlite_autoincrement=True,
)

# What cures one failing case on one build, on whichever host.
workarounds = Table(
    "workarounds",
    metadata,
    # A digest of the case, its variant, its kind of device and the build.
    Column("subject", Name, primary_key=True),
    _required("build", Name),
    # The public id of the job that looks for it.
    _required("job", Name),
    _required("tries", Integer),
    _required("answer", Text),
    # NULL until that is known.
    Column("cured", Boolean),
)

finding_cases = Table(
    "finding_cases",
    metadata,
    _owner("finding_id", "findings.id", primary_key=True),
    # What is being followed: a series, a case or a back end.
    Column("subject", Name, primary_key=True),
    _required("name", Text),
    _required("variant", Text),
    # For a speed.
    Column("workload_id", ForeignKey("workloads.id")),
    Column("expected", Double),
    Column("value", Double),
    _required("unit", Text),
    Column("change", Double),
    # For a failure or a back end: the digest of its row in `standings`.
    Column("standing", Name),
    Column("case_id", ForeignKey("cases.id")),
    _required("message", Text),
    _required("recovered", Boolean),
    # If set, the message is at this index of the finding's `messages`.
    Column("message_number", Integer),
)

# The collectors' own certificate authority, in PEM. It has one row.
authority = Table(
    "authority",
    metadata,
    Column("id", Integer, primary_key=True, autoincrement=False),
    _required("certificate", Text),
    _required("private_key", Text),
)

# The time by which retention judges age, which follows no jump of a clock. It has one row.
retention_clock = Table(
    "retention_clock",
    metadata,
    Column("id", Integer, primary_key=True, autoincrement=False),
    _required("reached", Time),
)

# What collectors write to see that they can. It has one row.
probe = Table(
    "probe",
    metadata,
    Column("id", Integer, primary_key=True, autoincrement=False),
    # A host that was heard from since then is online, however long no heartbeat could be stored.
    _required("offline_before", Time),
    _required("filler", LargeBinary),
)

tokens = Table(
    "tokens",
    metadata,
    Column("id", Serial, primary_key=True),
    _required("public_id", Name, unique=True),
    _required("secret_hash", Text),
    _required("name", Text),
    _required("role", Text),
    # The host name that an agent's credential holds, even once revoked. NULL after a readmission.
    Column("host", Name, unique=True),
    _required("created_at", Time),
    _required("created_by", Text),
    Column("ends_at", Time),
    _required("revoked", Boolean, default=False),
    Index(None, "ends_at"),
    sqlite_autoincrement=True,
)

changes = Table(
    "changes",
    metadata,
    Column("id", Serial, primary_key=True),
    _required("made_at", Time),
    _required("actor", Name),
    _required("token_id", Text),
    _required("method", Text),
    _required("request", Text),
    Index(None, "actor", "id"),
    sqlite_autoincrement=True,
)

# Where notifications go. The URLs hold secrets, so only the collectors' settings have them.
receivers = Table(
    "receivers",
    metadata,
    Column("name", Name, primary_key=True),
    _required("added_at", Time),
    # When a collector last had its URL.
    _required("seen_at", Time),
    # Ahead after a failure, and while a collector is sending to it.
    _required("next_try_at", Time),
    Column("delivered_at", Time),
    Column("failing_since", Time),
    # These three are since the last delivery.
    _required("failures", Integer, default=0),
    _required("error", Text, default=""),
    _required("dropped", Integer, default=0),
)

# Hosts that have changed, until `troubles` has been brought up to date.
news = Table(
    "news",
    metadata,
    Column("id", Serial, primary_key=True),
    _owner("host_id", "hosts.id"),
    Column("finding_id", Serial),
)

# What is or lately was wrong with each host. notify/troubles.py describes the columns.
troubles = Table(
    "troubles",
    metadata,
    _owner("host_id", "hosts.id", primary_key=True),
    Column("subject", Name, primary_key=True),
    *(_required(name, Text) for name in ("kind", "runtime", "check_name", "cause")),
    _required("certain", Boolean),
    _required("detail", Text),
    _required("weight", Double),
    Column("finding_id", Serial),
    _required("began_at", Time),
    Column("ended_at", Time),
    _required("announced", Boolean),
    Column("due_at", Time),
    Column("told_at", Time),
    _required("damping", Double),
    Index(None, "due_at"),
)

# Messages that have not reached their receiver yet.
outbox = Table(
    "outbox",
    metadata,
    Column("id", Serial, primary_key=True),
    _owner("receiver", "receivers.name"),
    _required("created_at", Time),
    *(_required(name, Text) for name in ("tone", "title", "body")),
    sqlite_autoincrement=True,
)
