"""Ticks and windows, on both days on which Berlin's clocks change: 29 March and 25 October."""

from datetime import datetime, timedelta

import pytest

from apufleet.errors import InvalidInput
from apufleet.v1.schedule_pb2 import Schedule
from apufleet_collector.policy.timetable import Timetable

BERLIN = "Europe/Berlin"


def table(**fields):
    return Timetable.of(Schedule(**fields))


def utc(text):
    return datetime.fromisoformat(f"2026-{text}Z")


def ticks(timetable, start, end):
    found = []
    while (start := timetable.next_tick(start)) <= end:
        found.append(start)
    return found


@pytest.mark.parametrize(
    ("cron", "day", "expected"),
    [
        ("30 2 * * *", "03-29", ["01:00"]),
        ("*/20 2 * * *", "03-29", ["01:00"]),
        ("0 2,3 * * *", "03-29", ["01:00"]),
        ("30 2 * * *", "10-25", ["00:30"]),
        ("*/20 2 * * *", "10-25", ["00:20", "00:40"]),
        ("@Hourly", "10-25", ["01:00", "02:00", "03:00"]),
        ("@hourly", "03-29", ["01:00", "02:00", "03:00"]),
    ],
)
def test_ticks_as_the_clocks_change(cron, day, expected):
    timetable = table(cron=cron, time_zone="europe/BERLIN")
    found = ticks(timetable, utc(f"{day} 00:00"), utc(f"{day} 03:00"))
    assert found == [utc(f"{day} {time}") for time in expected]


@pytest.mark.parametrize("cron", ["30 2 * * *", "*/20 1-3 * * *", "15 * * * *", "0 */2 * * *"])
@pytest.mark.parametrize("day", ["03-28", "10-24"])
def test_looking_back_finds_the_same_ticks_as_looking_ahead(cron, day):
    timetable, start = table(cron=cron, time_zone=BERLIN), utc(f"{day} 22:00")
    ahead = ticks(timetable, start, start + timedelta(hours=8))
    for seconds in range(0, 8 * 3600, 300):
        for nudge in (-0.5, 0, 0.5):
            now = start + timedelta(seconds=seconds + nudge)
            expected = max((tick for tick in ahead if tick <= now), default=None)
            assert timetable.last_tick(now, start) == expected
            later = [tick for tick in ahead if tick > max(now, start)]
            assert not later or timetable.next_tick(max(now, start)) == later[0]


def test_intervals_are_aligned_and_a_long_gap_gives_one_tick():
    timetable = table(every=timedelta(hours=6))
    assert timetable.next_tick(utc("05-01 06:00")) == utc("05-01 12:00")
    assert timetable.last_tick(utc("12-31 13:00"), utc("01-01 00:00")) == utc("12-31 12:00")
    assert timetable.last_tick(utc("12-31 13:00"), utc("12-31 12:00")) is None


def test_a_schedule_for_changes_alone_has_no_ticks_and_no_window():
    now = utc("05-01 06:00")
    assert table().next_tick(now) is None
    assert table().last_tick(now, utc("01-01 00:00")) is None
    assert table().window(now) is None
    assert table(windows=["Mon-Fri", "weekends"]).window(now) is None


@pytest.mark.parametrize(
    ("windows", "at", "start", "end"),
    [
        # 4 May is a Monday, and Berlin is then two hours ahead.
        (["Mon-Fri 22:00-06:00"], "05-04 01:00", "05-04 20:00", "05-05 04:00"),
        (["Mon-Fri 22:00-06:00"], "05-09 03:59", "05-08 20:00", "05-09 04:00"),
        (["monday to FRIDAY 10pm \u2013 6 am"], "05-09 04:00", "05-11 20:00", "05-12 04:00"),
        (["sat,SUN"], "05-04 12:00", "05-08 22:00", "05-10 22:00"),
        (["Fri-Mon"], "05-04 12:00", "04-30 22:00", "05-04 22:00"),
        (["9:00-24:00"], "05-04 12:00", "05-04 07:00", "05-04 22:00"),
        (
            ["Fri 22:00-6:00", "Sat, Sun", "Mon 0:00-6:00"],
            "05-10 12:00",
            "05-08 20:00",
            "05-11 04:00",
        ),
        (["22:00-06:00"], "03-29 01:00", "03-28 21:00", "03-29 04:00"),
        (["22:00-06:00"], "10-25 01:00", "10-24 20:00", "10-25 05:00"),
        (["Sun 02:00-03:00"], "03-29 00:00", "04-05 00:00", "04-05 01:00"),
        (["Sun 02:00-03:00"], "10-25 01:30", "10-25 00:00", "10-25 02:00"),
        (["Sun 01:00-02:00", "Sun 03:00-04:00"], "03-29 00:30", "03-29 00:00", "03-29 02:00"),
    ],
)
def test_windows(windows, at, start, end):
    assert table(windows=windows, time_zone=BERLIN).window(utc(at)) == (utc(start), utc(end))


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"cron": "@daily", "every": timedelta(hours=1)}, "every: .*not both"),
        ({"every": timedelta(0)}, "every: .*from 1 s"),
        ({"cron": "0 0 2 * * *"}, "cron: .*needs 5 fields and has 6"),
        ({"cron": "0 25 * * *"}, "cron: .*wrong hour"),
        ({"cron": "0 0 30 2 *"}, "cron: .*never fires"),
        ({"cron": "0 0 */20 * Mon#2"}, "cron: .*never fires"),
        ({"cron": "@dayly"}, "cron: .*did you mean '@daily'"),
        ({"time_zone": "Europe/Berln"}, "time_zone: .*did you mean 'Europe/Berlin'"),
        ({"time_zone": "New York"}, "time_zone: .*did you mean 'America/New_York'"),
        ({"time_zone": "CST"}, "time_zone: .*ambiguous"),
        ({"time_zone": "EST"}, "time_zone: .*ambiguous"),
        ({"time_zone": "GMT+2"}, "time_zone: .*ambiguous"),
        ({"windows": ["10-6"]}, "windows: '10-6': .*HH:MM"),
        ({"windows": ["Mon 08:00-08:00"]}, "windows: .*00:00-24:00"),
        ({"windows": ["Mon 08:00-25:00"]}, "windows: .*not a time of day"),
        ({"windows": ["Mun-Fri"]}, "windows: .*unknown day 'mun'"),
        ({"windows": ["08:00-09:00, 12:00-13:00"]}, "windows: .*of its own"),
        ({"windows": [""]}, "windows: .*expected days"),
    ],
)
def test_refusals_name_the_field_and_the_cause(fields, message):
    with pytest.raises(InvalidInput, match=f"^{message}"):
        table(**fields)
