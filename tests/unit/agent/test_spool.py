import asyncio
import errno
from pathlib import Path

import pytest

from apufleet.v1 import job_pb2
from apufleet.v1.agent_pb2 import AttemptKey, AttemptReport
from apufleet.v1.job_pb2 import Attempt
from apufleet.v1.result_pb2 import VERDICT_FAIL, VERDICT_PASS, CaseResult, Telemetry
from apufleet_agent.reports.spool import Spool

KEY = AttemptKey(job_id="00c0ffee00c0ffee", number=2)
NAME = "00c0ffee00c0ffee-2"
PASSED = CaseResult(check="probe", id="probe/a", verdict=VERDICT_PASS, message="caf\u00e9\n")
END = AttemptReport(attempt=Attempt(outcome=job_pb2.ATTEMPT_OUTCOME_COMPLETED))


def interrupted(directory):
    """One case finished, and another running."""
    journal = Spool(directory, "boot-1").begin(KEY)
    asyncio.run(journal.about_to_run(CaseResult(check="probe", id="probe/a"), 1))
    journal.add(AttemptReport(cases=[PASSED]))
    asyncio.run(journal.about_to_run(CaseResult(check="probe", id="probe/b"), 2))
    return journal


def test_a_finished_report_comes_back_whole(tmp_path):
    journal = interrupted(tmp_path)
    journal.add(END)
    assert Spool(tmp_path, "boot-2").journals[NAME].report == journal.report


def test_a_restart_within_one_boot_is_a_loss_and_stays_one(tmp_path):
    interrupted(tmp_path)
    for boot in ("boot-1", "boot-2"):
        report = Spool(tmp_path, boot).journals[NAME].report
        assert report.attempt.outcome == job_pb2.ATTEMPT_OUTCOME_LOST
        assert list(report.cases) == [PASSED]


def test_an_unclean_reboot_counts_against_the_running_case(tmp_path):
    interrupted(tmp_path)
    report = Spool(tmp_path, "boot-2").journals[NAME].report
    assert report.attempt.outcome == job_pb2.ATTEMPT_OUTCOME_CRASHED
    assert [(case.id, case.verdict) for case in report.cases] == [
        ("probe/a", VERDICT_PASS),
        ("probe/b", VERDICT_FAIL),
    ]


def test_a_file_torn_anywhere_still_gives_a_report(tmp_path):
    path = interrupted(tmp_path).path
    whole = path.read_bytes()
    result_ends = whole.rindex(b"\n")
    for length in range(len(whole)):
        path.write_bytes(whole[:length] + bytes(length % 2 * 7))
        report = Spool(tmp_path, "boot-1").journals[NAME].report
        assert (report.key, report.attempt.outcome) == (KEY, job_pb2.ATTEMPT_OUTCOME_LOST)
        assert length <= result_ends or list(report.cases) == [PASSED]


def test_only_an_ended_and_acknowledged_report_is_removed(tmp_path):
    spool = Spool(tmp_path, "boot-1")
    journal = spool.begin(KEY)
    spool.forget(KEY, "")
    assert journal.path.exists()
    journal.add(END)
    spool.forget(KEY, "")
    assert not spool.journals
    assert not list(tmp_path.iterdir())


def test_a_refused_report_is_set_aside(tmp_path):
    spool = Spool(tmp_path, "boot-1")
    spool.begin(KEY).add(END)
    spool.forget(KEY, "no such job")
    assert [path.suffix for path in tmp_path.iterdir()] == [".refused"]
    assert not Spool(tmp_path, "boot-1").journals


def test_a_newer_format_is_left_untouched(tmp_path):
    (path := tmp_path / f"{NAME}.jsonl").write_text('{"format": 2}')
    assert not Spool(tmp_path, "boot-1").journals
    assert path.read_text() == '{"format": 2}'


def test_results_survive_in_memory_when_the_disk_is_full(tmp_path):
    journal = Spool(tmp_path, "boot-1").begin(KEY)
    journal.path.unlink()
    journal.path.symlink_to("/dev/full")
    journal.add(AttemptReport(cases=[PASSED]))
    assert list(journal.report.cases) == [PASSED]


def test_an_id_that_is_a_path_is_refused(tmp_path):
    with pytest.raises(OSError, match="cannot name a file"):
        Spool(tmp_path, "boot-1").begin(AttemptKey(job_id="../job", number=1))


@pytest.mark.parametrize("boot", ["boot-1", "boot-2"])
def test_the_telemetry_so_far_outlives_the_agent(tmp_path, boot):
    journal = interrupted(tmp_path)
    for samples in (5, 9, 9):
        so_far = Telemetry(samples=samples, throttling=[{"reason": "thm_gfx", "ratio": 0.5}])
        asyncio.run(journal.about_to_run(CaseResult(id="probe/c"), 3, so_far))
    for _ in range(2):
        assert Spool(tmp_path, boot).journals[NAME].report.attempt.telemetry == so_far


def test_what_a_full_disk_refused_is_written_before_what_follows(tmp_path):
    journal = Spool(tmp_path, "boot-1").begin(KEY)
    aside = journal.path.rename(tmp_path / "aside")
    journal.path.symlink_to("/dev/full")
    journal.add(AttemptReport(cases=[PASSED]))
    aside.replace(journal.path)
    journal.add(END)
    assert Spool(tmp_path, "boot-1").journals[NAME].report == journal.report


def test_a_finished_report_that_has_lost_a_case_is_a_loss(tmp_path):
    (journal := interrupted(tmp_path)).add(END)
    journal.path.write_bytes(journal.path.read_bytes().replace(b"VERDICT_PASS", bytes(12)))
    for _ in range(2):
        report = Spool(tmp_path, "boot-1").journals[NAME].report
        assert (report.attempt.outcome, len(report.cases)) == (job_pb2.ATTEMPT_OUTCOME_LOST, 0)


@pytest.mark.parametrize(("refusal", "left"), [("", []), ("unknown", ["a-1.refused"])])
def test_what_a_read_only_disk_kept_is_cleared_later(tmp_path, monkeypatch, refusal, left):
    def read_only(*_, **__):
        raise OSError(errno.EROFS, "Read-only file system")

    spool, key = Spool(tmp_path, ""), AttemptKey(job_id="a", number=1)
    journal = spool.begin(key)
    with monkeypatch.context() as patch:
        for name in ("open", "rename", "unlink"):
            patch.setattr(Path, name, read_only)
        journal.add(
            AttemptReport(attempt={"outcome": "ATTEMPT_OUTCOME_COMPLETED", "reason": "end"})
        )
        spool.forget(key, refusal)
    assert spool.is_writable()
    assert [path.name for path in tmp_path.iterdir()] == left
    assert all('"end"' in path.read_text() for path in tmp_path.iterdir())


def test_a_second_refusal_of_one_attempt_keeps_both_reports(tmp_path):
    spool, key = Spool(tmp_path, ""), AttemptKey(job_id="a", number=1)
    for _ in range(2):
        spool.begin(key).add(AttemptReport(attempt={"outcome": "ATTEMPT_OUTCOME_COMPLETED"}))
        spool.forget(key, "unknown")
    assert {path.name for path in tmp_path.iterdir()} == {"a-1.refused", "a-1.2.refused"}
