"""No bytes make a parser raise or loop, and damage never becomes a wrong reading."""

import math

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from apufleet_agent.simulation import SimulatedHost, gpu_metrics_v3_0
from apufleet_agent.telemetry.cpu import parse_stat
from apufleet_agent.telemetry.fdinfo import parse_fdinfo
from apufleet_agent.telemetry.files import parse_int, parse_table
from apufleet_agent.telemetry.gpu_metrics import parse_gpu_metrics
from apufleet_agent.telemetry.memory import parse_meminfo
from tests.support.scrapes import scrape

seeded = settings(
    derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
TABLE = gpu_metrics_v3_0(50, 60, 70, 2000, 40_000, 20_000)
FDINFO = (
    "drm-driver:\tamdgpu\ndrm-pdev:\t0000:c5:00.0\ndrm-client-id:\t17\n"
    "drm-resident-gtt:\t1234 MiB\ndrm-engine-gfx:\t5678 ns\n"
)
TEXTS = {
    parse_fdinfo: FDINFO,
    parse_meminfo: "MemTotal: 9000 kB\nMemAvailable: 4000 kB\nGPUReclaim: 100 kB\n",
    parse_stat: "cpu  1 2 3 4 5 6 7 8 0 0\ncpu0 1\n",
    parse_table: "simd_count 80\n",
    parse_int: "12345",
}


def spliced(original, junk):
    places = st.integers(0, len(original))
    return st.builds(lambda a, b, c: original[:a] + b + original[c:], places, junk, places)


@seeded
@given(
    st.sampled_from([(3, 0), (2, 1), (2, 4), (1, 3), (9, 9)]),
    st.binary(min_size=260, max_size=300) | spliced(TABLE[4:], st.binary()),
)
def test_any_table(version, body):
    table = parse_gpu_metrics(TABLE[:2] + bytes(version) + body)
    assert not table or all(0 <= value < math.inf for value in table.readings.values())


def test_a_table_cut_short_gives_nothing():
    assert all(parse_gpu_metrics(TABLE[:length]) is None for length in range(len(TABLE)))


def test_a_table_torn_between_fields_loses_them_and_changes_no_other():
    whole = parse_gpu_metrics(TABLE).readings
    for length in range(4, len(TABLE), 4):
        torn = parse_gpu_metrics(TABLE[:length].ljust(len(TABLE), b"\xff"))
        assert torn.readings.items() <= whole.items()


@pytest.mark.parametrize("parse", TEXTS, ids=lambda parse: parse.__name__)
@seeded
@given(data=st.data())
def test_any_text(parse, data):
    junk = st.text() | st.sampled_from(["9" * 5000, " " * 5000, "\u0663\u00b2", "\n" * 5000])
    text = data.draw(spliced(TEXTS[parse], junk))
    assert parse(text) == parse(text)


def test_fdinfo_cut_short_never_gives_a_smaller_number():
    whole = parse_fdinfo(FDINFO)
    assert whole.memory == {"gtt": 1234 << 20}
    for client in filter(None, (parse_fdinfo(FDINFO[:length]) for length in range(len(FDINFO)))):
        assert client.id == whole.id
        assert client.memory.items() <= whole.memory.items()
        assert client.engines.items() <= whole.engines.items()


def test_any_bytes_in_any_file_leave_a_valid_scrape(tmp_path, caplog):
    SimulatedHost(tmp_path).add_process(7, "python", gtt=1 << 20, kfd=True, gfx=1)
    paths = sorted(path for path in tmp_path.rglob("*") if path.is_file() and not path.is_symlink())

    @settings(seeded, max_examples=400)
    @given(st.data())
    def damage(data):
        path = data.draw(st.sampled_from(paths))
        original = path.read_bytes()
        path.write_bytes(data.draw(spliced(original, st.binary())))
        try:
            samples = scrape(tmp_path).samples
        finally:
            path.write_bytes(original)
        series = [(sample.name, *sorted(sample.labels.items())) for sample in samples]
        assert len(set(series)) == len(series) > 0
        assert all(0 <= sample.value < math.inf for sample in samples)
        assert not [record for record in caplog.records if record.exc_info]

    damage()
