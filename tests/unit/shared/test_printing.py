import io
import json
import random
import subprocess
import sys

import pytest

from apufleet.printing import json_form
from apufleet.printing.jobs import print_job
from apufleet.printing.progress import ProgressView
from apufleet.printing.several_jobs import print_results
from apufleet.printing.terminal import print_table, width
from apufleet.v1 import job_pb2
from apufleet.v1.job_pb2 import Job
from apufleet.v1.result_pb2 import VERDICT_FAIL, VERDICT_PASS, VERDICT_SKIP, CaseResult

HOSTILE = "[/red] :smile: \x1b]0;title\x07 \x9b2J \r\u202e"
SPELT_OUT = r"[/red] :smile: \x1b]0;title\x07 \x9b2J \r\u202e"


class Terminal(io.StringIO):
    def isatty(self):
        return True


def case(name, verdict=VERDICT_PASS, **fields):
    return CaseResult(check=name.split("/")[0], id=name, device="cpu", verdict=verdict, **fields)


def job(*cases, **fields):
    stack = {"digest": "d1", "components": {"torch": "2.9", "firmware.mes": "0x80"}}
    defaults = {
        "id": "0123456789abcdef",
        "host": "halo-1",
        "state": job_pb2.JOB_STATE_FINISHED,
        "verdict": VERDICT_PASS,
        "spec": {"checks": ["quick"], "runtime": "rocm", "devices": ["cpu"], "seed": 0},
        "attempts": [{"outcome": job_pb2.ATTEMPT_OUTCOME_COMPLETED, "fingerprint": stack}],
    }
    return Job(cases=cases, **{**defaults, **fields})


def running(host, check="matmul", **progress):
    progress = {"check": check, "device": "cpu", "steps": 3, **progress}
    return Job(id=host, host=host, state=job_pb2.JOB_STATE_RUNNING, progress=progress)


@pytest.fixture
def printed(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")

    def printed(job, **options):
        print_job(job, **options)
        return capsys.readouterr().out

    return printed


def test_the_header_says_where_and_on_what(printed):
    text = printed(job(case("probe/a", details={"blas": "mkl"})))
    assert text.startswith("Job 0123456789abcdef on halo-1: finished, pass\n")
    assert "rocm, device cpu, seed 0" in text
    assert "torch 2.9" in text
    assert not any(word in text for word in ("attempts", "firmware.mes", "mkl"))


def test_verbose_adds_details_and_the_fingerprint(printed):
    text = printed(job(case("probe/a", details={"blas": "mkl"})), verbose=True)
    assert "blas: mkl" in text
    assert "firmware.mes  0x80" in text


def test_a_failure_is_told_in_full(printed):
    rerun = "apufleet-agent run " + "--case x " * 20 + "--seed 1"
    details = {"signal": "SIGSEGV", "stderr": "one\n  two", "rerun": rerun}
    crash = case("matmul/x", VERDICT_FAIL, message="crashed\nbadly", details=details)
    crashed = job(crash, attempts=[{"number": 1, "outcome": job_pb2.ATTEMPT_OUTCOME_CRASHED}])
    brief = "crashed\n  badly\n  stderr:  one\n             two\n  rerun: "
    assert f"FAIL matmul/x on cpu\n  {brief}{rerun}\n" in printed(crashed)
    text = printed(crashed, verbose=True)
    assert "attempts\n  1  crashed" in text
    story = "crashed\n  badly\n  signal: SIGSEGV\n  stderr:\n    one\n      two\n  rerun: "
    assert f"FAIL matmul/x on cpu\n  {story}{rerun}\n" in text


def test_passes_are_counted_and_skips_are_named(printed):
    speed = [{"name": "speed", "value": 2e9, "unit": "B/s"}]
    many = job(
        *(case(f"numerics/{n}") for n in range(300)),
        case("numerics/odd", VERDICT_SKIP, message="no fp8"),
        *(case(f"bandwidth/{n}", measurements=speed) for n in range(30)),
    )
    text = printed(many)
    assert "numerics (300), bandwidth (30)" in text
    assert "numerics/7" not in text
    assert "numerics/odd: no fp8" in text
    text = printed(many, verbose=True)
    assert text.count("2 GB/s") == 30
    assert "numerics/299" in text


def test_eighty_columns_lose_no_id_and_no_measurement(printed):
    measurements = [{"name": f"time_{n}", "value": n / 1000, "unit": "s"} for n in range(1, 9)]
    ids = [f"attention/{'long-' * 9}{n}" for n in range(2)]
    text = printed(job(*(case(name, measurements=measurements) for name in ids)))
    assert max(map(len, text.splitlines())) <= 80
    assert all(name in text for name in ids)
    assert all(text.count(f"{n} ms") == 2 for n in range(1, 9))


def test_a_pipe_is_eighty_columns_wide_unless_told_otherwise(capsys, monkeypatch):
    def lines():
        print_table([["東京", "", "word " * 20], ["abc", "", "x"]], ["name", "unused", "text"])
        return capsys.readouterr().out.splitlines()

    assert lines() == ["NAME  TEXT", "東京 " + " word" * 15, "     " + " word" * 5, "abc   x"]
    monkeypatch.setenv("COLUMNS", "1000")
    assert lines() == ["NAME  TEXT", "東京 " + " word" * 20, "abc   x"]


@pytest.mark.parametrize("room", [40, 80, 120])
def test_any_table_fits_and_loses_nothing(capsys, monkeypatch, room):
    monkeypatch.setenv("COLUMNS", str(room))
    draw = random.Random(room)
    for _ in range(60):
        count = draw.randint(1, 7)
        rows = [
            [
                "".join(draw.choices("abcdef東/. ", k=draw.choice([0, 3, 12, 40, 130])))
                for _ in range(count)
            ]
            for _ in range(3)
        ]
        print_table(rows, indent=2, right=[1])
        text = capsys.readouterr().out
        assert max(map(width, text.splitlines())) <= room
        assert "".join(text.split()) == "".join("".join(map("".join, rows)).split())


@pytest.mark.parametrize("verbose", [False, True])
@pytest.mark.parametrize("count", [1, 2])
def test_text_from_hosts_stays_text(monkeypatch, count, verbose):
    monkeypatch.setattr(sys, "stdout", screen := Terminal())
    monkeypatch.setenv("NO_COLOR", "1")
    measurements = [{"name": HOSTILE, "unit": HOSTILE}]
    fields = {"message": HOSTILE, "variant": HOSTILE, "details": {HOSTILE: HOSTILE}}
    bad = case(HOSTILE, VERDICT_FAIL, measurements=measurements, **fields)
    skipped = case(HOSTILE, VERDICT_SKIP, **fields)
    timed = case(HOSTILE, measurements=measurements, definition=HOSTILE, **fields)
    jobs = [job(bad, bad, skipped, timed, host=HOSTILE + name, reason=HOSTILE) for name in "ab"]
    print_results(jobs[:count], verbose=verbose)
    assert SPELT_OUT in screen.getvalue()
    assert screen.getvalue().replace("\n", "").isprintable()


def test_values_from_a_newer_collector_still_print(printed):
    assert "unknown" in printed(job(case("a/b", 99), state=99, attempts=[{"outcome": 99}]))


def test_json_has_proto_names_and_default_values():
    (plain,) = json.loads(json_form.dumps([Job(created_at={"seconds": 1})]))
    assert (plain["attempts"], plain["verdict"]) == ([], "VERDICT_UNSPECIFIED")
    assert plain["created_at"] == "1970-01-01T00:00:01Z"
    assert json.loads(json_form.dumps(Job(reason=HOSTILE)))["reason"] == HOSTILE
    assert json_form.dumps([]) == "[]"


def test_a_log_gets_a_line_for_each_check_and_not_each_case(capsys):
    with ProgressView() as view:
        for done in range(50):
            view.update(running("h", cases_done=done, case_id=f"matmul/{done}"))
        view.update(running("h", "train", steps_done=1))
    out, err = capsys.readouterr()
    assert not out
    assert err == "h: running, matmul on cpu (1 of 3)\nh: running, train on cpu (2 of 3)\n"


def test_a_log_of_a_large_fleet_stays_short(capsys):
    with ProgressView() as view:
        for number in range(1000):
            view.update(running(f"h{number}"))
    assert len(capsys.readouterr().err.splitlines()) < 20


def test_the_live_view_shows_running_jobs_first_and_obeys_no_host(monkeypatch):
    monkeypatch.setattr(sys, "stderr", screen := Terminal())
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "200")
    with ProgressView() as view:
        for number in range(100):
            view.update(job(id=str(number)))
        view.update(running("busy", case_id=HOSTILE))
    assert SPELT_OUT in screen.getvalue()
    assert "101 jobs: 100 pass, 1 running" in screen.getvalue()


def test_printing_imports_neither_grpc_nor_rich():
    code = (
        "import sys, apufleet.printing.jobs, apufleet.printing.progress, apufleet_cli.main;"
        "list(apufleet_cli.main.main.commands.values());"
        "print(sorted({'grpc', 'rich'} & set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"
