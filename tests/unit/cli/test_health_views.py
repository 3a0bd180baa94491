"""`status` and `hosts` on terminals of several widths, for fleets of several sizes."""

import fnmatch
import re

import pytest

from apufleet.policy.health_reasons import submit
from apufleet.printing.host_names import shortened
from apufleet.printing.status import exit_status, print_status
from apufleet.printing.terminal import width
from apufleet.v1.health_pb2 import GetStatusResponse
from apufleet.v1.host_pb2 import Host
from apufleet_cli.hosts import print_hosts

HEALTHS = ("failing", "untested", "stale", "degraded", "healthy")
HOSTILE = "誤り \x1b]0;title\x07\nsecond line " * 20
LONG = "strix-halo-gpu-node-{:04}.rack-12.building-c.datacentre-west.example.org"


def reason(health, number=0, **fields):
    return {
        "health": f"HEALTH_{health.upper()}",
        "cause": f"cause {number} of being {health}",
        "detail": "numerics/sum: off by 3",
        "command": f"apufleet submit numerics --host halo-{number}",
        **fields,
    }


def crowd(causes, name="halo-{}", **fields):
    names = [name.format(number) for number in range(1000)]
    groups = [
        {
            "reason": reason(HEALTHS[5 * n // causes], n, **fields),
            "hosts": names[n : 2 * n + 1],
            "worst_host": names[n],
        }
        for n in range(causes)
    ]
    counts = dict.fromkeys(HEALTHS, 200)
    return GetStatusResponse(hosts=1000, **counts, offline_hosts=names[:300], groups=groups)


@pytest.fixture
def screen(capsys, monkeypatch):
    def screen(columns, show, *arguments, **options):
        monkeypatch.setenv("COLUMNS", str(columns))
        show(*arguments, **options)
        return capsys.readouterr().out.splitlines()

    return screen


def test_a_small_fleet_is_told_in_full(screen):
    groups = [
        {"reason": reason("failing", 1), "hosts": ["halo-1", "halo-2"], "worst_host": "halo-1"}
    ]
    status = GetStatusResponse(hosts=3, failing=2, healthy=1, offline_hosts=["c"], groups=groups)
    assert screen(80, print_status, status) == [
        "3 hosts: 2 failing, 1 healthy",
        "1 offline: c",
        "",
        "failing   cause 1 of being failing",
        "          2 hosts: halo-1, halo-2",
        "          on halo-1: numerics/sum: off by 3",
        "          $ apufleet submit numerics --host halo-1",
    ]
    assert screen(80, print_status, GetStatusResponse(hosts=1, healthy=1)) == ["1 host: 1 healthy"]


@pytest.mark.parametrize("causes", [1, 4, 5, 9, 12, 13, 400])
@pytest.mark.parametrize("fields", [{}, {"cause": HOSTILE, "detail": HOSTILE}])
def test_any_fleet_fits_one_screen_and_every_cause_is_accounted_for(screen, causes, fields):
    lines = screen(80, print_status, crowd(causes, **fields))
    assert len(lines) <= 23
    assert all(line.isprintable() and width(line) <= 80 for line in lines)
    shown = sum(line.startswith((*HEALTHS, "warning")) for line in lines)
    left_out = re.search(r"And (\d+) more cause", "\n".join(lines))
    assert shown + int(left_out[1] if left_out else 0) == causes
    assert shown >= min(causes, 7)
    assert "--verbose" in lines[-1]


def test_verbose_leaves_nothing_out(screen):
    text = "\n".join(screen(80, print_status, crowd(40), verbose=True))
    assert text.count("$ apufleet") == 40
    assert "halo-299" in text
    assert "more" not in text


def test_a_long_command_is_whole_and_its_folds_are_counted(screen):
    command = "apufleet submit numerics" + " --case numerics/sum" * 9
    lines = screen(80, print_status, crowd(30, LONG, command=command))
    assert f"          $ {command}" in lines
    assert sum(max(-(-len(line) // 80), 1) for line in lines) <= 23


@pytest.mark.parametrize(
    ("fields", "fail_on", "expected"),
    [
        ({"failing": 1, "untested": 1}, [], 1),
        ({"untested": 1}, [], 3),
        ({"stale": 1}, ["degraded"], 3),
        ({"stale": 1}, ["stale"], 1),
        ({"degraded": 1, "offline_hosts": ["a"], "groups": [{"reason": reason("healthy")}]}, [], 0),
        ({"degraded": 1}, ["degraded"], 1),
        ({"offline_hosts": ["a"]}, ["offline"], 1),
        ({"groups": [{"reason": reason("healthy")}]}, ["warning"], 1),
        ({"healthy": 2}, ["untested", "stale", "degraded", "warning", "offline"], 0),
        ({"hosts": 0}, [], 3),
    ],
)
def test_exit_status(fields, fail_on, expected):
    assert exit_status(GetStatusResponse(**{"hosts": 2, **fields}), fail_on) == expected


@pytest.mark.parametrize("columns", [80, 120])
@pytest.mark.parametrize("name", ["halo-{}", LONG, "x" * 120 + "{}" + "y" * 120])
def test_hosts_takes_one_line_a_host(screen, columns, name):
    found = [
        Host(
            name=name.format(number),
            health=f"HEALTH_{health.upper()}",
            health_reasons=[reason(health), reason("healthy")],
            online=number != 2,
            state="HOST_STATE_BUSY",
            state_reason=HOSTILE,
            attention="a worker is stuck" * (number == 1),
            labels={"rack": "a", "room": "the one at the end of the corridor"},
            gpus=[{"gfx_target": "gfx1151"}],
            runtimes=[{"name": "rocm", "device": "gpu"}],
            queued_jobs=12,
        )
        for number, health in enumerate(HEALTHS)
    ]
    _, *rows = lines = screen(columns, print_hosts, found)
    assert all(line.isprintable() and width(line) <= columns for line in lines)
    for host, health, row in zip(found, HEALTHS, rows, strict=True):
        shown, said, state = row.split()[:3]
        assert fnmatch.filter([each.name for each in found], shown) == [host.name]
        assert (said, state == "offline") == (health, not host.online)
        assert "cause 0 of" in row


def test_a_name_is_shortened_as_far_as_it_can_be_and_matches_no_other():
    names = [
        f"halo-{n}.research-computing.{at}.a-university.edu" for n in "12" for at in ("e", "w")
    ]
    names += ["inference-cluster-1", "inference-cluster-of-rack-01", "inference-cluster-of-rack-02"]
    short = shortened(names, 20)
    assert all(fnmatch.filter(names, short[name]) == [name] for name in names)
    assert max(map(len, short.values())) < 30


def test_names_that_differ_in_several_places_are_told_apart():
    names = [f"{a}{'-' * 40}{b}{'.' * 40}{c}" for a in "ab" for b in "cd" for c in "ef"]
    short = shortened([*names, "tiny"], 20)
    assert len(set(short.values())) == 9
    assert short["tiny"] == "tiny"
    assert all(fnmatch.fnmatchcase(name, form) for name, form in short.items())


@pytest.mark.parametrize(
    ("health", "count", "verbose", "named"),
    [
        ("stale", 3, False, 3),
        ("stale", 90, False, 1),
        ("stale", 90, True, 90),
        ("failing", 3, True, 1),
        ("untested", 3, True, 1),
    ],
)
def test_one_command_serves_hosts_that_only_need_a_run(screen, health, count, verbose, named):
    names = [f"halo-{number}" for number in range(count)]
    group = {"reason": reason(health, command=submit(names[0], ["quick"])), "hosts": names}
    group["worst_host"] = names[0]
    group["one_command"] = health == "stale"
    lines = screen(
        80, print_status, GetStatusResponse(hosts=count, groups=[group]), verbose=verbose
    )
    assert f"          $ {submit(','.join(names[:named]), ['quick'])}" in lines


def test_a_long_detail_gets_a_second_line_for_its_message(screen):
    detail = "numerics/matmul/batched-ragged/fp32 on gpu:0: 12 elements are wrong, the worst by 41"
    groups = [{"reason": reason("failing", detail=detail), "hosts": ["halo-0"]}]
    lines = screen(80, print_status, GetStatusResponse(hosts=1, failing=1, groups=groups))
    assert " ".join(line.strip() for line in lines[4:6]) == detail
