from datetime import timedelta

import pytest

from apufleet.errors import InvalidInput
from apufleet.v1.schedule_pb2 import Schedule
from apufleet_cli.schedules.file import ScheduleFile

TIDY = """
[schedules.a]
checks = ["probe", "matmul"]
labels = { rack = "3", spare = "true" }
every = "5m"
windows = ["Sat,Sun"]
time_zone = "UTC"
max_hosts = 2
devices = ["gpu", "cpu"]
params = { "matmul.sizes" = "256,512" }
variants = [{}, { HSA_ENABLE_SDMA = "0" }]
timeout = "2h"
seed = 0
"""
CASUAL = """\ufeff[schedules.a]
check = "probe, matmul"
label = "rack=3 spare=true"
every = "5 min"
window = "Sat,Sun"
timezone = "UTC"
max-hosts = "2"
device = "GPU,cpu"
params.matmul.sizes = [256, 512]
variant = ["default", "HSA_ENABLE_SDMA=0"]
Timeout = "2 hours"
seed = 0
""".replace("\n", "\r\n")


@pytest.fixture
def read(tmp_path):
    def read(text):
        (tmp_path / "s.toml").write_bytes(text.encode())
        return ScheduleFile(tmp_path / "s.toml")

    return read


@pytest.mark.parametrize("text", [TIDY, CASUAL], ids=["tidy", "casual"])
def test_as_people_type_it(read, text):
    spec = {
        "checks": ["probe", "matmul"],
        "devices": ["gpu", "cpu"],
        "params": {"matmul.sizes": "256,512"},
        "variants": [{}, {"env": {"HSA_ENABLE_SDMA": "0"}}],
        "timeout": timedelta(hours=2),
        "seed": 0,
    }
    when = {"every": timedelta(minutes=5), "windows": ["Sat,Sun"], "time_zone": "UTC"}
    labels = {"rack": "3", "spare": "true"}
    expected = Schedule(name="a", spec=spec, labels=labels, max_hosts=2, **when)
    assert read(text).schedules == [expected]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("evry = '5m'", "evry: unknown key 'evry'; did you mean 'every'"),
        ("every = 30", "every: '30' needs a unit"),
        ("check = 'probe'", "check: sets checks a second time"),
        ("hosts = 'halo-1'", "hosts: .*by their labels"),
        ("labels = { rocm = 7.10 }", "labels: put 7.1 in quotes"),
        ("labels = 'rack'", "labels: .*KEY=VALUE"),
        ("on_join = 'no'", "on_join: expected true or false"),
        ("max_hosts = -1", "max_hosts: expected a whole number"),
        ("priority = true", "priority: expected a whole number"),
        ("windows = 22:00:00", "windows: expected text"),
        ("[schedules.b.1]\nchecks = 'probe'", "1: a name with a dot needs quotes"),
    ],
)
def test_a_refusal_has_its_line_key_and_cause(read, line, message):
    text = f"[schedules.a]\nchecks = 'quick'\nevery = '1h'\n[schedules.b]\nchecks = 'quick'\n{line}"
    with pytest.raises(InvalidInput, match=rf"s\.toml: line 6: schedules\.b\.{message}"):
        read(text)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("# Nothing.", "has no .schedules.NAME. table"),
        ("[schedules]", "has no .schedules.NAME. table"),
        ("[schedule.a]\nchecks = 'quick'", "line 1: schedule: unknown key"),
        ("[[schedules]]\nname = 'a'", "line 1: schedules: give each schedule a table"),
        ("[schedules]\nchecks = 'quick'", "line 2: schedules.checks: this must be inside"),
        ("[schedules.a]\nevery = '1h'", "line 1: schedules.a: says nothing to run"),
        ("[schedules.a]\nevery = 1h", "line 2.*need quotes"),
    ],
)
def test_files_of_the_wrong_shape(read, text, message):
    with pytest.raises(InvalidInput, match=message):
        read(text)


def test_only_an_explicit_false_ends_a_pause(read):
    text = "[schedules.a]\ncheck = 'quick'\n[schedules.b]\ncheck = 'quick'\npaused = false"
    assert read(text).unpause == ["b"]
