"""Moments as people type them: a date, a date and time, or a length of time from now."""

import re
import time
from datetime import UTC, datetime, timedelta

from apufleet.errors import InvalidInput, quoted
from apufleet.quantities import MAX_SECONDS, parse_duration

_DAYS = {"yesterday": -1, "today": 0, "tomorrow": 1}
_DATE = re.compile(r"(\d{4})[-/](\d\d?)[-/](\d\d?)(?:[t ]\s*(\d\d?)(:[\d:.]+)\s*(\S*))?", re.ASCII)
_DATES = "a date such as 2026-12-24 or 2026-12-24T18:00"


def parse_date(text: str, now: datetime) -> datetime | None:
    """The moment, or None if the text is not written as a date.

    A day stands for its start, and a time with no zone is local.
    """
    typed = text.strip().lower()
    if typed in _DAYS:
        day = now.astimezone().date() + timedelta(days=_DAYS[typed])
        return datetime(day.year, day.month, day.day).astimezone()
    if not (match := _DATE.fullmatch(typed)):
        return None
    year, month, mday, hour, rest, zone = match.groups("")
    # The last two are how the commands print a time.
    names = {"z": "Z", "utc": "Z"}
    zone = names.get(zone, "" if zone in map(str.lower, time.tzname) else zone)
    try:
        written = f"{year}-{month:0>2}-{mday:0>2}T{hour:0>2}{rest}{zone}"
        return datetime.fromisoformat(written).astimezone(UTC)
    except (ValueError, OverflowError):
        raise InvalidInput(f"{quoted(text)} is not {_DATES}") from None


def parse_since(text: str, now: datetime | None = None) -> datetime:
    """A moment in the past, from its date or from how long ago it was."""
    now = now or datetime.now(UTC)
    if not (moment := parse_date(text, now)):
        return now - timedelta(seconds=_length(text.strip().removesuffix(" ago")))
    if moment > now:
        raise InvalidInput(f"{quoted(text)} is in the future")
    return moment


def parse_end(text: str) -> datetime | float:
    """When something is to end: at a moment, or after so many seconds."""
    return parse_date(text, datetime.now(UTC)) or _length(text)


def seconds_until(end: datetime | float) -> float:
    if not isinstance(end, datetime):
        return end
    seconds = end.timestamp() - time.time()
    if not 0 < seconds <= MAX_SECONDS:
        problem = "is more than ten years away" if seconds > 0 else "has passed"
        raise InvalidInput(f"{end.astimezone():%Y-%m-%d %H:%M %Z} {problem}")
    return seconds


def _length(text: str) -> float:
    try:
        return parse_duration(text)
    except InvalidInput as error:
        raise InvalidInput(f"{error}; or give {_DATES}") from None
