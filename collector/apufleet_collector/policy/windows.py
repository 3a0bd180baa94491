"""Weekly windows such as "Mon-Fri 22:00-06:00", and the real time that they cover in a zone."""

import functools
import re
from collections.abc import Iterable
from datetime import UTC, date, datetime, time, timedelta
from typing import NamedTuple
from zoneinfo import ZoneInfo

from apufleet.errors import InvalidInput, quoted, unknown

# Minutes from the start of Monday, by the wall clock. The end may lie in the next week.
Span = tuple[int, int]

MAX_WINDOWS = 64
_MAX_LENGTH = 200
_DAY = 24 * 60
_WEEK = 7 * _DAY
_NAMES = ("monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday")
_DAYS = {form: day for day, name in enumerate(_NAMES) for form in (name, f"{name}s", name[:3])}
_DAYS |= {"tues": 1, "weds": 2, "thur": 3, "thurs": 3}
_GROUPS = {"daily": range(7), "weekdays": range(5), "weekend": (5, 6), "weekends": (5, 6)}
_DASH = re.compile(r" ?[-\u2010-\u2015\u2212] ?| to ")
_CLOCK = re.compile(r"([0-9]{1,2})(?::([0-9]{2}))? ?(am|pm)?")


class Window(NamedTuple):
    """The real time [start, end) that a span covers in one week."""

    start: datetime
    end: datetime


def parse_windows(texts: Iterable[str]) -> tuple[Span, ...]:
    """Parse windows into sorted spans, merging those that touch."""
    texts = list(texts)
    if len(texts) > MAX_WINDOWS:
        raise InvalidInput(f"{len(texts)} windows are more than the limit of {MAX_WINDOWS}")
    spans = []
    for text in texts:
        try:
            spans += _parse(text)
        except InvalidInput as error:
            raise InvalidInput(f"{quoted(text)}: {error}") from None
    merged: list[Span] = []
    for start, end in sorted(spans):
        if merged and start <= merged[-1][1]:
            merged[-1] = (merged[-1][0], max(end, merged[-1][1]))
        else:
            merged.append((start, end))
    while len(merged) > 1 and merged[0][0] + _WEEK <= merged[-1][1]:
        _, end = merged.pop(0)
        merged[-1] = (merged[-1][0], max(end + _WEEK, merged[-1][1]))
    return tuple(merged)


def window_at(spans: tuple[Span, ...], zone: ZoneInfo, at: datetime) -> Window | None:
    """Return the window that is open at `at`, or else the next. None if nothing is ever closed."""
    if not spans or spans[0][1] - spans[0][0] >= _WEEK:
        return None
    today = at.astimezone(zone).date()
    monday = today - timedelta(days=today.weekday())
    return next(window for window in _around(spans, zone, monday) if window.end > at)


def first_reached(wall: datetime, zone: ZoneInfo) -> datetime:
    """Return the first moment, in UTC, when the zone's clocks show this naive time or later."""
    while True:
        moment = wall.replace(tzinfo=zone, fold=0).astimezone(UTC)
        if moment.astimezone(zone).replace(tzinfo=None) == wall:
            return moment
        wall += timedelta(minutes=1)


@functools.lru_cache(maxsize=256)
def _around(spans: tuple[Span, ...], zone: ZoneInfo, monday: date) -> list[Window]:
    """List five weeks' windows. A clock change can swallow a window, or the gap between two."""
    windows: list[Window] = []
    for week in range(-2, 3):
        origin = datetime.combine(monday + timedelta(weeks=week), time())
        for span in spans:
            start, end = (first_reached(origin + timedelta(minutes=each), zone) for each in span)
            if windows and start <= windows[-1].end:
                windows[-1] = Window(windows[-1].start, end)
            elif start < end:
                windows.append(Window(start, end))
    return windows


def _parse(text: str) -> list[Span]:
    if len(text) > _MAX_LENGTH:
        raise InvalidInput(f"longer than {_MAX_LENGTH} characters")
    typed = _DASH.sub("-", " ".join(text.lower().split()))
    digit = re.search("[0-9]", typed)
    days, hours = (typed[: digit.start()], typed[digit.start() :]) if digit else (typed, "")
    if not typed or (hours and not re.fullmatch(r"[0-9:.apm ]+-[0-9:.apm ]+", hours)):
        raise InvalidInput(
            "expected days, then one range of hours, as in 'Mon-Fri 22:00-06:00'; "
            "give each further range as a window of its own"
        )
    start, end = map(_minutes, hours.split("-")) if hours else (0, _DAY)
    if start == _DAY:
        raise InvalidInput("a window cannot open at 24:00; write 00:00, on the day after")
    if start == end:
        raise InvalidInput(
            "it opens and closes at the same time; for whole days, write 00:00-24:00"
        )
    if end < start:
        end += _DAY
    return [(day * _DAY + start, day * _DAY + end) for day in _days(days)]


def _days(text: str) -> Iterable[int]:
    if not text:
        return range(7)
    days: set[int] = set()
    for term in re.split(r"[ ,]+", text.strip(" ,:")):
        if term in _GROUPS:
            days.update(_GROUPS[term])
            continue
        first, dash, last = term.partition("-")
        start, end = _day(first), _day(last if dash else first)
        if dash and start == end:
            raise InvalidInput(f"{term} could be one day or all seven; name one, or write Mon-Sun")
        days.update((start + step) % 7 for step in range((end - start) % 7 + 1))
    return days


def _day(name: str) -> int:
    if name.removesuffix(".") not in _DAYS:
        raise InvalidInput(unknown("day", name, (each[:3].title() for each in _NAMES)))
    return _DAYS[name.removesuffix(".")]


def _minutes(text: str) -> int:
    match = _CLOCK.fullmatch(text.strip())
    if not match or not (match[2] or match[3]):
        raise InvalidInput(
            f"{quoted(text)} is ambiguous; write times as HH:MM on a 24-hour clock, "
            "as in 22:00-06:00"
        )
    hour, minute, half = int(match[1]), int(match[2] or 0), match[3]
    if minute > 59 or hour * 60 + minute > _DAY or (half and not 1 <= hour <= 12):
        raise InvalidInput(f"{quoted(text)} is not a time of day from 00:00 to 24:00")
    if half:
        hour = hour % 12 + (12 if half == "pm" else 0)
    return hour * 60 + minute
