import contextlib

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from apufleet.errors import InvalidInput
from apufleet.quantities import format_duration, format_quantity, parse_duration, parse_size


@pytest.mark.parametrize(
    ("text", "seconds"),
    [("0", 0), ("30s", 30), (" 5 Min ", 300), ("1h30m", 5400), (".5s", 0.5), ("250ms", 0.25)],
)
def test_durations_are_read(text, seconds):
    assert parse_duration(text) == seconds


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("30", "needs a unit"),
        ("-5s", "not a length of time"),
        ("", "not a length of time"),
        ("5 parsecs", "not a length of time"),
        ("1h30", "not a length of time"),
        ("9999w", "ten years"),
    ],
)
def test_bad_durations_name_the_cause(text, cause):
    with pytest.raises(InvalidInput, match=cause):
        parse_duration(text)


@pytest.mark.parametrize(
    ("text", "size"), [("4096", 4096), ("100MiB", 100 << 20), ("8 gb", 8e9), ("1.5Ki", 1536)]
)
def test_sizes_are_read(text, size):
    assert parse_size(text) == size


@pytest.mark.parametrize(("text", "cause"), [("8G", "8GiB or 8GB"), ("big", "not a size")])
def test_bad_sizes_name_the_cause(text, cause):
    with pytest.raises(InvalidInput, match=cause):
        parse_size(text)


@pytest.mark.parametrize(
    ("value", "unit", "text"),
    [
        (0, "s", "0 s"),
        (0.00125, "s", "1.25 ms"),
        (0.9999, "s", "1 s"),
        (59.99, "s", "1m"),
        (7500, "s", "2h 5m"),
        (100 << 20, "B", "100 MiB"),
        (36.94e12, "FLOP/s", "36.9 TFLOP/s"),
        (999.9e6, "B/s", "1 GB/s"),
        (0.315, "1", "31.5 %"),
        (12.5, "1", "1250 %"),
        (71.25, "Cel", "71.2 °C"),
        (1234567, "", "1,234,567"),
        (1500, "token/s", "1500 token/s"),
    ],
)
def test_quantities_are_written_for_people(value, unit, text):
    assert format_quantity(value, unit) == text


@settings(derandomize=True, deadline=None, database=None)
@given(st.floats(1e-3, 1e8))
def test_a_written_duration_reads_back(seconds):
    assert parse_duration(format_duration(seconds)) == pytest.approx(seconds, rel=0.05)


@settings(derandomize=True, deadline=None, database=None)
@given(st.text("0123456789. -smhdkKiBe,٣", max_size=30))
def test_any_text_is_read_or_refused(text):
    for parse in (parse_duration, parse_size):
        with contextlib.suppress(InvalidInput):
            assert parse(text) >= 0
