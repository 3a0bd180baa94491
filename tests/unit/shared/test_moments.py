import time
from datetime import UTC, datetime, timedelta

import pytest
from google.protobuf.duration_pb2 import Duration

from apufleet.errors import InvalidInput
from apufleet.moments import parse_since
from apufleet.requests import set_end

NOW = datetime(2026, 12, 25, 23, 30, tzinfo=UTC)


@pytest.fixture(autouse=True)
def in_berlin():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TZ", "CET-1CEST,M3.5.0,M10.5.0/3")
        time.tzset()
        yield
    time.tzset()


@pytest.mark.parametrize(
    ("typed", "utc"),
    [
        ("2026-12-24", "2026-12-23 23:00"),
        ("2026/7/1", "2026-06-30 22:00"),
        ("2026-12-24T18:00", "2026-12-24 17:00"),
        ("2026-12-24 8:05:09", "2026-12-24 07:05:09"),
        ("2026-12-24 18:00:00 CET", "2026-12-24 17:00"),
        ("2026-12-24 18:00:00 UTC", "2026-12-24 18:00"),
        ("2026-12-24T18:00:00.123456789Z", "2026-12-24 18:00:00.123456"),
        ("2026-12-24T18:00-05:00", "2026-12-24 23:00"),
        ("Today", "2026-12-25 23:00"),
        ("yesterday", "2026-12-24 23:00"),
        ("2h", "2026-12-25 21:30"),
        ("3 days ago", "2026-12-22 23:30"),
    ],
)
def test_dates_are_local_unless_they_say_otherwise(typed, utc):
    assert parse_since(typed, NOW) == datetime.fromisoformat(utc + "Z")


@pytest.mark.parametrize(
    ("typed", "cause"),
    [
        ("2026-02-30", "not a date such as 2026-12-24"),
        ("2026-12-24 18:00 PST", "not a date"),
        ("0001-01-01", "not a date"),
        ("24.12.2026", "or give a date such as"),
        ("7", "needs a unit"),
        ("2027-12-24", "in the future"),
    ],
)
def test_what_is_no_past_moment_is_refused(typed, cause):
    with pytest.raises(InvalidInput, match=cause):
        parse_since(typed, NOW)


def test_an_end_may_be_a_date_that_is_still_to_come():
    end = datetime.now(UTC) + timedelta(hours=5)
    for typed in (end, end.isoformat(), "5h"):
        set_end(left := Duration(), typed)
        assert left.ToSeconds() == pytest.approx(5 * 3600, abs=60)
    with pytest.raises(InvalidInput, match="2020-01-01 00:00 CET has passed"):
        set_end(left, "2020-01-01")
    with pytest.raises(InvalidInput, match="with a request id"):
        set_end(left, end, repeatable=True)
