import dataclasses

import msgspec
import pytest

from apufleet.stacks import build_of
from apufleet.v1 import job_pb2
from apufleet.v1.agent_pb2 import AttemptReport, FailingCheck, FailingChecks, Offer
from apufleet.v1.job_pb2 import JobSpec
from apufleet.v1.result_pb2 import CaseResult
from apufleet_agent.health import faults, printing
from apufleet_agent.health.assessment import Evidence, State, assess
from apufleet_agent.health.faults import Faults
from apufleet_agent.health.state import (
    RuntimeStatus,
    SavedState,
    after_attempt,
    apply_shared_failures,
)
from apufleet_agent.simulation import SimulatedHost
from apufleet_agent.telemetry.kernel_log import KernelLog

NOW, DAY = 10**9, 86400
OLD, NEW = (build_of({"torch": version}) for version in ("1", "2"))
HUNG = "ring gfx_0.0.0 timeout, signaled seq=7, emitted seq=9"


def attempt(results, job="j1", torch="1", device="gpu", barred=(), **spec):
    offer = Offer(spec=JobSpec(checks=["transfer"], runtime="r", devices=[device], **spec))
    offer.key.job_id = job
    for name in barred:
        offer.quarantined.add(case_id=f"transfer/{name}", fingerprint_digest="d")
    report = AttemptReport()
    report.attempt.outcome = job_pb2.ATTEMPT_OUTCOME_COMPLETED
    report.attempt.fingerprint.digest = "d"
    report.attempt.fingerprint.components["torch"] = torch
    report.cases.extend(
        CaseResult(check="transfer", id=f"transfer/{name}", device=device, verdict=f"VERDICT_{v}")
        for name, v in results.items()
    )
    return offer, report


def ran(checks, results, **options):
    return after_attempt(checks, *attempt(results, **options), now=NOW)


def told(checks, *shared, job="j1", build=OLD, present=OLD):
    told = FailingCheck(runtime="r", check="transfer", device="gpu", job_id=job, build=build)
    told.shared_cases.extend(f"transfer/{name}" for name in shared)
    runtimes = {"r": RuntimeStatus("gpu", present)}
    return apply_shared_failures(checks, FailingChecks(checks=[told]), runtimes)


def health(checks, build=OLD, saved=None, **changes):
    fields = {"runtimes": {"r": RuntimeStatus("gpu", build)}, "pid": 1, **(saved or {})}
    evidence = Evidence(SavedState(checks, **fields), Faults(), True, True, NOW, 0, 0)
    return assess(dataclasses.replace(evidence, **changes), (), 8 * DAY)


def judged(checks, **options):
    found = health(checks, **options)
    return found.state.name, *(problem.kind for problem in found.problems)


PASSED = ran((), {"a": "PASS"})
FAILED = ran((), {"a": "FAIL", "b": "PASS"})
OWN, SHARED = ("CRITICAL", "own_failure"), ("WARNING", "shared_failure")


def test_what_is_not_tested_is_never_ok():
    assert judged(PASSED) == ("OK",)
    for checks in ((), ran((), {"a": "SKIP"}), ran((), {"a": "ERROR"})):
        assert judged(checks) == ("UNKNOWN", "untested")
    assert judged(ran((), {"a": "PASS"}, device="cpu")) == ("UNKNOWN", "untested")
    assert judged(PASSED, now=NOW + 9 * DAY) == judged(PASSED, build=NEW) == ("WARNING", "stale")
    assert judged(PASSED, running=False) == judged(PASSED, monotonic=61) == ("UNKNOWN", "agent")
    assert judged(PASSED, faults=Faults(blind="no permission")) == ("UNKNOWN", "blind")


def test_a_quarantined_case_is_not_tested_and_mends_nothing():
    assert ran((), {"a": "WARN"}, barred="a")[0].verdict == "error"
    partly = ran((), {"a": "WARN", "b": "PASS"}, barred="a")
    assert judged(partly) == ("WARNING", "quarantined")
    assert judged(ran(partly, {"b": "PASS"}, cases=["b"])) == ("WARNING", "quarantined")
    assert judged(ran(partly, {"a": "PASS"}, cases=["a"])) == ("OK",)
    assert judged(ran(FAILED, {"a": "WARN", "b": "PASS"}, barred="a")) == (*OWN, "quarantined")


def test_a_new_failure_waits_only_briefly_for_the_collector():
    connected = {"saved": {"connected": True}}
    assert judged(FAILED) == OWN
    assert judged(FAILED, **connected) == ("WARNING", "new_failure")
    assert judged(FAILED, **connected, now=NOW + 121) == judged(told(FAILED), **connected) == OWN


def test_an_excuse_covers_only_the_same_cases_on_the_same_build():
    excused = told(FAILED, "a")
    assert judged(excused) == judged(ran(excused, {"a": "FAIL"}, job="j2")) == SHARED
    assert judged(told(excused)) == OWN
    more = ran(excused, {"a": "FAIL", "b": "FAIL"})
    assert judged(more) == judged(told(more, "a")) == OWN
    upgraded = ran(excused, {"a": "FAIL"}, job="j2", torch="2")
    assert judged(upgraded, build=NEW) == judged(told(upgraded, "a", present=NEW), build=NEW) == OWN
    assert judged(ran(ran(excused, {"a": "PASS"}, job="j2"), {"a": "FAIL"}, job="j3")) == OWN


def test_the_last_host_of_a_rollback_keeps_its_excuse():
    assert judged(told(told(FAILED, "a"), present=NEW), build=NEW) == SHARED


def test_a_stuck_worker_is_critical_until_a_reboot_and_a_removed_runtime_is_not():
    stuck = {"saved": {"attention": "stuck"}}
    assert judged(PASSED, **stuck) == ("CRITICAL", "stuck_worker")
    assert judged(PASSED, **stuck, running=False, this_boot=False) == ("UNKNOWN", "agent")
    assert judged((*PASSED, msgspec.structs.replace(FAILED[0], runtime="gone"))) == ("OK",)


@pytest.mark.parametrize(
    ("lines", "after", "state"),
    [
        ([HUNG], 5, State.WARNING),
        ([HUNG], 60, State.CRITICAL),
        ([HUNG, "Ring gfx_0.0.0 reset succeeded"], 60, State.OK),
        ([HUNG, "GPU reset begin!", "GPU reset(1) succeeded!"], 60, State.OK),
        (["GPU reset begin!"], 60, State.CRITICAL),
        (["GPU reset(1) succeeded!", "GPU reset begin!", "GPU reset(2) failed"], 1, State.CRITICAL),
        (["MES failed to respond to msg=REMOVE_QUEUE"], 60, State.CRITICAL),
        (["Failed to export SMU metrics table!"], 60, State.WARNING),
        (["[gfxhub] page fault (src_id:0 ring:24 vmid:8 pasid:32771)"], 60, State.OK),
    ],
)
def test_only_a_fault_with_no_recovery_is_critical(tmp_path, lines, after, state):
    SimulatedHost(tmp_path).log(100, *lines)
    found = faults.after_log(Faults(), KernelLog(tmp_path).read())
    assert health(PASSED, faults=found, log_now=100 + after).state == state


def test_a_fault_outlasts_the_kernels_buffer_but_not_a_clean_run_or_a_reboot(tmp_path):
    host = SimulatedHost(tmp_path)
    host.log(100, HUNG)
    events = KernelLog(tmp_path).read()
    hung = faults.after_log(Faults(), events)
    (tmp_path / "dev/kmsg").write_text("")
    assert faults.after_log(hung, KernelLog(tmp_path).read()).unrecovered
    for unconvincing in (attempt({"a": "PASS"}, device="cpu"), attempt({"a": "PASS", "b": "FAIL"})):
        assert faults.after_attempt(hung, *unconvincing) == hung
    proven = faults.after_attempt(hung, *attempt({"a": "PASS"}))
    assert not faults.after_log(proven, events).unrecovered
    host.reboot()
    assert not faults.after_log(hung, KernelLog(tmp_path).read()).unrecovered


def test_the_line_stays_one_short_line_with_one_bar():
    line = printing.as_line(health(PASSED, saved={"attention": "a|b\n\x1b[2J" + "é" * 999}), NOW)
    assert line.isprintable()
    assert len(line.encode()) < 1024
    _, data = line.split("|")
    assert {"passed=1;;;0", "faults=1;;;0", "oldest=0s;;;0"} <= set(data.split())
