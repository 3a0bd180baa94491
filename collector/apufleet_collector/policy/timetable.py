"""When a schedule ticks and when its jobs may run. Pure: times go in and out as aware UTC."""

import contextlib
import functools
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Self
from zoneinfo import ZoneInfo, available_timezones

from cronsim import CronSim, CronSimError

from apufleet.errors import InvalidInput, quoted, unknown
from apufleet.quantities import MAX_SECONDS
from apufleet.v1.schedule_pb2 import Schedule
from apufleet_collector.policy.windows import Span, Window, first_reached, parse_windows, window_at

# Intervals count from here, so every collector agrees on the ticks. It is a Monday, at midnight.
EPOCH = datetime(2001, 1, 1, tzinfo=UTC)

_SECOND = timedelta(seconds=1)
_MAX_CRON_LENGTH = 400
_ALIASES = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
}
_UNIVERSAL = ("", "utc", "z")


@dataclass(frozen=True)
class Timetable:
    zone: ZoneInfo
    cron: str = ""
    every: timedelta | None = None
    spans: tuple[Span, ...] = ()

    @classmethod
    def of(cls, schedule: Schedule) -> Self:
        """Parse a schedule's times, or raise InvalidInput as "FIELD: cause"."""
        with errors_in("time_zone"):
            zone = _zone(schedule.time_zone)
        with errors_in("cron"):
            cron = _cron(schedule.cron) if schedule.cron else ""
        with errors_in("every"):
            every = _interval(schedule) if schedule.HasField("every") else None
        with errors_in("windows"):
            spans = parse_windows(schedule.windows)
        return cls(zone, cron, every, spans)

    def next_tick(self, after: datetime) -> datetime | None:
        """Return the first tick after `after`, or None if there is no cron line or interval."""
        if self.every:
            return EPOCH + ((after - EPOCH) // self.every + 1) * self.every
        return next((tick for tick in self._ticks(after, reverse=False) if tick > after), None)

    def last_tick(self, until: datetime, since: datetime) -> datetime | None:
        """Return the latest tick in (since, until]."""
        if self.every:
            last = EPOCH + (until - EPOCH) // self.every * self.every
        else:
            earlier = self._ticks(until + _SECOND, reverse=True)
            last = next((tick for tick in earlier if tick <= until), since)
        return last if last > since else None

    def longest_gap(self) -> timedelta | None:
        """Return the longest time between two ticks. One of a week or less may be understated."""
        if not self.cron:
            return self.every
        # Four years, to take in each length of month.
        times = (EPOCH + timedelta(weeks=week) for week in range(4 * 53))
        ticks = {tick for time in times if (tick := self.next_tick(time))}
        earlier = {tick: self.last_tick(tick - _SECOND, EPOCH) for tick in ticks}
        return max((tick - last for tick, last in earlier.items() if last), default=None)

    def window(self, at: datetime) -> Window | None:
        """Return the window that is open at `at`, or else the next.

        None if jobs may run at any time: there are no windows, or they cover the whole week.
        """
        return window_at(self.spans, self.zone, at)

    def _ticks(self, start: datetime, *, reverse: bool) -> Iterator[datetime]:
        """Yield cron's ticks. Near a clock change, a few may lie on the wrong side of `start`."""
        if not self.cron:
            return iter(())
        local = start.astimezone(self.zone)
        if self.cron.split()[1] == "*":
            # A line for every hour names no time of day, so it keeps its pace through a change.
            return (tick.astimezone(UTC) for tick in CronSim(self.cron, local, reverse))
        wall = local.replace(tzinfo=None)
        if reverse:
            # In the second pass of a repeated hour, all ticks of the first pass are behind us.
            wall += start - local.replace(fold=0).astimezone(UTC)
        return (first_reached(tick, self.zone) for tick in CronSim(self.cron, wall, reverse))


@contextlib.contextmanager
def errors_in(name: str) -> Iterator[None]:
    """Put the name of a field before the message of any InvalidInput that the block raises."""
    try:
        yield
    except InvalidInput as error:
        raise InvalidInput(f"{name}: {error}") from None


def _interval(schedule: Schedule) -> timedelta:
    if schedule.cron:
        raise InvalidInput("give either cron or every, not both")
    if not 1 <= schedule.every.ToNanoseconds() / 1e9 <= MAX_SECONDS:
        raise InvalidInput("the interval must be from 1 s to ten years")
    return schedule.every.ToTimedelta()


@functools.lru_cache(maxsize=1024)
def _cron(text: str) -> str:
    if len(text) > _MAX_CRON_LENGTH:
        raise InvalidInput(f"the line is longer than {_MAX_CRON_LENGTH} characters")
    line = " ".join(text.split())
    if line.startswith("@"):
        if line.lower() not in _ALIASES:
            raise InvalidInput(unknown("alias", line, _ALIASES))
        return _ALIASES[line.lower()]
    fields = line.split()
    if len(fields) != 5:
        raise InvalidInput(
            f"{quoted(text)} needs 5 fields and has {len(fields)}: minute, hour, day of month, "
            "month and day of week, as in '30 2 * * Mon-Fri'"
        )
    try:
        # Without the month, so that 30 February is told apart from a day that no month has.
        CronSim(" ".join([*fields[:3], "*", fields[4]]), EPOCH)
        CronSim(f"* * * {fields[3]} *", EPOCH)
    except CronSimError as error:
        field = str(error).removeprefix("Bad ").replace("-", " ")
        raise InvalidInput(f"{quoted(text)} has a wrong {field}") from None
    try:
        next(CronSim(line, EPOCH))
    except (CronSimError, StopIteration):
        raise InvalidInput(f"{quoted(text)} never fires: there is no such date") from None
    return line


def _zone(text: str) -> ZoneInfo:
    typed = "_".join(text.lower().split())
    if typed in _UNIVERSAL:
        return ZoneInfo("UTC")
    zones = _zones()
    if typed in zones:
        return ZoneInfo(zones[typed])
    for key, name in zones.items():
        if key.endswith(f"/{typed}") and not key.startswith("etc/"):
            raise InvalidInput(f"unknown time zone {quoted(text)}; did you mean {name!r}?")
    if (len(typed) <= 4 and typed.isalpha()) or any(map(str.isdigit, typed)):
        raise InvalidInput(
            f"{quoted(text)} is ambiguous, or says nothing of summer time; "
            "name a place, such as 'Europe/Berlin' or 'America/Chicago', or write 'UTC'"
        )
    raise InvalidInput(unknown("time zone", text, zones.values()))


@functools.cache
def _zones() -> dict[str, str]:
    # The database has a few abbreviations too, but its EST has no summer time and its GMT is not
    # London's. "localtime" would differ between collectors.
    return {name.lower(): name for name in sorted(available_timezones()) if "/" in name}
