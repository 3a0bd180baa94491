"""What makes a schedule unfit to store, and what merely deserves a warning."""

from datetime import datetime

from sqlalchemy import Connection

from apufleet import names, specs
from apufleet.errors import InvalidInput
from apufleet.quantities import MAX_SECONDS
from apufleet.v1.check_pb2 import Catalogue, Check
from apufleet.v1.host_pb2 import Runtime
from apufleet.v1.job_pb2 import JobSpec
from apufleet.v1.schedule_pb2 import Schedule
from apufleet_collector.db.schema import AnyRow
from apufleet_collector.hosts import inventory
from apufleet_collector.jobs import submission
from apufleet_collector.policy.timetable import Timetable, errors_in

_ALIKE_ON_ALL_HOSTS = ("checks", "devices", "cases", "timeout")
_SPEC_FIELDS = ("checks", "runtime", "devices", "params", "cases", "env", "variants", "timeout")


def check(db: Connection, schedule: Schedule, now: datetime) -> list[str]:
    """Return a schedule's warnings, or raise InvalidInput as "schedule NAME: FIELD: cause"."""
    shown = schedule.name[:253] if schedule.name.isprintable() else "?"
    with errors_in(f"schedule {shown}"):
        with errors_in("name"):
            names.check_name("schedule", schedule.name)
        timetable = Timetable.of(schedule)
        for field in ("deadline", "max_age"):
            seconds = getattr(schedule, field).ToNanoseconds() / 1e9
            if schedule.HasField(field) and not 0 < seconds <= MAX_SECONDS:
                raise InvalidInput(f"{field}: it must be more than 0 s and at most ten years")
        with errors_in("labels"):
            targets = inventory.labelled(db, schedule.labels, now)
        with errors_in("spec"):
            submission.check_size(schedule.spec)
        _check_for_any_host(schedule.spec)
        runnable, refused = submission.resolve_for_hosts(db, schedule.spec, targets)
        if targets and not runnable:
            _blame(db, schedule.spec, targets[0])
    warnings = [
        f"its jobs will be errors {line}" for line in submission.summarise(refused, targets)
    ]
    if not targets:
        why = inventory.why_none(db, schedule.labels)
        warnings.append(f"it selects no host yet, so its checks are not verified: {why}")
    if not (timetable.next_tick(now) or schedule.on_join or schedule.on_stack_change):
        warnings.append("it has no times and fires on no change, so it runs only when asked to")
    return warnings


def _check_for_any_host(spec: JobSpec) -> None:
    catalogue = Catalogue(checks=[Check(name=name) for name in spec.checks])
    for field in _ALIKE_ON_ALL_HOSTS:
        with errors_in(field):
            specs.resolve_each(_only(spec, field), catalogue, [Runtime(device="cpu")])


def _blame(db: Connection, spec: JobSpec, host: AnyRow) -> None:
    """Raise the host's refusal, under the first field that causes one alone."""
    for field, part in [*((name, _only(spec, name)) for name in _SPEC_FIELDS), ("spec", spec)]:
        _, refused = submission.resolve_for_hosts(db, part, [host])
        if refused:
            raise InvalidInput(f"{field}: {refused[host.id]}")


def _only(spec: JobSpec, field: str) -> JobSpec:
    part = JobSpec()
    part.CopyFrom(spec)
    for other in set(_SPEC_FIELDS) - {"checks", field}:
        part.ClearField(other)  # type: ignore[arg-type]
    # No one runtime need be able to run all the checks.
    if spec.runtime in specs.EVERY_RUNTIME:
        part.runtime = spec.runtime
    return part
