"""Schedules, and changes to them, for people."""

from collections.abc import Sequence
from datetime import UTC, datetime, tzinfo
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError, available_timezones

from google.protobuf.duration_pb2 import Duration
from google.protobuf.timestamp_pb2 import Timestamp

from apufleet.printing import words
from apufleet.printing.terminal import Styled, print_heading, print_line, print_table
from apufleet.quantities import format_duration
from apufleet.specs import variant_name
from apufleet.v1.fleet_pb2 import SCHEDULE_ACTION_DELETED, ScheduleAction, ScheduleChange
from apufleet.v1.schedule_pb2 import Schedule

_TIMES_SHOWN = 3
_COLOURS = {"created": "green", "updated": "yellow", "deleted": "red", "unchanged": "dim"}


def print_schedules(schedules: Sequence[Schedule]) -> None:
    for number, schedule in enumerate(schedules):
        if number:
            print_line()
        paused = Styled(" (paused)" * schedule.paused, "yellow")
        print_heading(Styled(schedule.name, "bold"), paused)
        pairs = facts(schedule).items()
        print_table(([Styled(key, "dim"), text] for key, text in pairs if text), indent=2)


def print_overview(schedules: Sequence[Schedule]) -> None:
    """A row for each."""
    rows = [
        [each.name, f"{each.hosts:,}", " ".join(each.spec.checks), _when(each)]
        for each in schedules
    ]
    print_table(rows, ["schedule", "hosts", "checks", "fires"], right=[1])


def print_changes(changes: Sequence[ScheduleChange]) -> None:
    print_table([_action(change), change.schedule.name, _detail(change)] for change in changes)


def print_warnings(changes: Sequence[ScheduleChange]) -> None:
    for change in changes:
        for warning in change.warnings:
            print_line(Styled(f"Warning: {change.schedule.name}: {warning}", "yellow"), err=True)


def outlook(schedule: Schedule) -> str:
    """What happens next."""
    if schedule.paused:
        return "paused"
    if schedule.next_times:
        return f"next {_times(schedule, schedule.next_times[:1])}"
    return _triggers(schedule)


def _when(schedule: Schedule) -> str:
    parts = ["paused"] * schedule.paused + [_triggers(schedule)]
    parts += [f"within {window}" for window in schedule.windows]
    return "; ".join(dict.fromkeys([*parts, outlook(schedule)]))


def _action(change: ScheduleChange) -> Styled:
    name = ScheduleAction.Name(change.action).removeprefix("SCHEDULE_ACTION_").lower()
    return Styled(name, _COLOURS.get(name, ""))


def _detail(change: ScheduleChange) -> str:
    if change.action == SCHEDULE_ACTION_DELETED:
        return ""
    changed = f"changes {', '.join(change.fields)}; " if change.fields else ""
    return f"{changed}{words.counted(change.schedule.hosts, 'host')}; {outlook(change.schedule)}"


def facts(schedule: Schedule) -> dict[str, str]:
    spec = schedule.spec
    zoned = schedule.cron or schedule.windows
    at_once = f", {schedule.max_hosts} at a time" if schedule.max_hosts else ""
    last = [schedule.last_time] if schedule.HasField("last_time") else []
    return {
        "checks": " ".join(spec.checks),
        "runtime": spec.runtime,
        "devices": ",".join(spec.devices),
        "params": words.pairs(spec.params),
        "cases": " ".join(spec.cases),
        "env": words.pairs(spec.env),
        "variants": "; ".join(variant_name(each.env) for each in spec.variants),
        "seed": str(spec.seed) if spec.HasField("seed") else "",
        "timeout": _length(spec.timeout),
        "strict": "known upstream faults fail" * spec.strict,
        "with_trial": "trial runtimes too" * spec.with_trial,
        "hosts": f"{words.pairs(schedule.labels) or 'all'} ({schedule.hosts} now){at_once}",
        "fires": _triggers(schedule),
        "windows": "; ".join(schedule.windows),
        "zone": (schedule.time_zone or "UTC") if zoned else "",
        "priority": str(schedule.priority or ""),
        "deadline": _length(schedule.deadline),
        "max age": _length(schedule.max_age),
        "required": "yes" * schedule.required,
        "baselines": "learnt by reruns" * schedule.learn_baselines,
        "last": _times(schedule, last),
        "next": "" if schedule.paused else _times(schedule, schedule.next_times[:_TIMES_SHOWN]),
    }


def _triggers(schedule: Schedule) -> str:
    triggers = {
        f"cron {schedule.cron}": bool(schedule.cron),
        f"every {_length(schedule.every)}": schedule.HasField("every"),
        "when a host's stack changes": schedule.on_stack_change,
        "when a host joins": schedule.on_join,
    }
    return ", and ".join(text for text, used in triggers.items() if used) or "only on request"


def _length(duration: Duration) -> str:
    return format_duration(duration.ToNanoseconds() / 1e9) if duration.ByteSize() else ""


def _times(schedule: Schedule, times: Sequence[Timestamp]) -> str:
    zone = _zone(schedule.time_zone)
    seconds = ":%S" * any(each.seconds % 60 for each in times)
    moments = (datetime.fromtimestamp(each.seconds, zone) for each in times)
    return "\n".join(each.strftime(f"%a %Y-%m-%d %H:%M{seconds} %Z") for each in moments)


def _zone(name: str) -> tzinfo:
    """The collector forgives case. Where this machine lacks the zone, times are shown as UTC."""
    if not name:
        return UTC
    try:
        return ZoneInfo(name)
    except (ZoneInfoNotFoundError, ValueError, OSError):
        typed = "_".join(name.lower().split())
        return next((ZoneInfo(key) for key in available_timezones() if key.lower() == typed), UTC)
