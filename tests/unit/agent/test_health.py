"""The agent's side of health: Nagios's states, faults, and its saved state."""

import dataclasses
import json

import msgspec
import pytest

from apufleet.stacks import build_of
from apufleet.v1 import job_pb2
from apufleet.v1.agent_pb2 import AttemptReport, Offer
from apufleet.v1.job_pb2 import JobSpec
from apufleet.v1.result_pb2 import CaseResult
from apufleet.v1.standing_pb2 import HealthRecord
from apufleet.verdicts import QUARANTINED
from apufleet_agent.config.installation import BARE
from apufleet_agent.health import faults, printing, state
from apufleet_agent.health.assessment import Evidence, State, assess
from apufleet_agent.health.faults import Faults
from apufleet_agent.health.own_record import OwnRecord
from apufleet_agent.health.state import RuntimeStatus, SavedState
from apufleet_agent.reports.spool import Spool
from apufleet_agent.simulation import SimulatedHost
from apufleet_agent.telemetry.kernel_log import KernelLog

NOW, DAY = 10**9, 86400
OLD, NEW = (build_of({"torch": version}) for version in ("1", "2"))
HUNG = "ring gfx_0.0.0 timeout, signaled seq=7, emitted seq=9"


def attempt(results, job="j1", torch="1", device="gpu", **spec):
    """A run of `correctness` with these results in `transfer`, and one pass in each other check."""
    offer = Offer(spec=JobSpec(checks=["correctness"], runtime="r", devices=[device], **spec))
    offer.key.job_id = job
    report = AttemptReport(key=offer.key)
    report.attempt.outcome = job_pb2.ATTEMPT_OUTCOME_COMPLETED
    report.attempt.fingerprint.digest = "d"
    report.attempt.fingerprint.components["torch"] = torch
    for check in ("probe", "transfer", "numerics", "attention"):
        for name, word in (results if check == "transfer" else {"a": "PASS"}).items():
            case = CaseResult(check=check, id=f"{check}/{name}", device=device, brief=name == "a")
            case.message = QUARANTINED if word == "QUARANTINED" else ""
            case.MergeFrom(CaseResult(verdict=f"VERDICT_{'WARN' if case.message else word}"))
            report.cases.append(case)
    return offer, report


def own(saved, host="halo", journals=None):
    return OwnRecord(saved, host, BARE.catalogue(), journals or {})


def ran(saved, results, **options):
    record = own(saved)
    record.add(*attempt(results, **options), NOW)
    return record.saved


def told(saved, shared):
    record = HealthRecord.FromString(saved.record)
    for standing in record.standings:
        standing.shared = shared
    return msgspec.structs.replace(saved, record=record.SerializeToString())


def health(state, build=OLD, saved=None, max_age=None, **changes):
    fields = {
        "runtimes": {"r": RuntimeStatus("gpu", build, lacks=frozenset({"llm"}))},
        "pid": 1,
        **(saved or {}),
    }
    evidence = Evidence(msgspec.structs.replace(state, **fields), Faults(), True, True, NOW, 0, 0)
    return assess(dataclasses.replace(evidence, **changes), (), max_age)


def judged(state, **options):
    found = health(state, **options)
    return found.state.name, *(problem.kind for problem in found.problems)


NOTHING = own(SavedState()).saved
PASSED = ran(NOTHING, {"a": "PASS"})
FAILED = ran(NOTHING, {"a": "FAIL", "b": "PASS"})
OWN, SHARED = ("CRITICAL", "own_failure"), ("WARNING", "shared_failure")
UNTESTED = ("UNKNOWN", "untested")


def test_what_is_not_tested_is_never_ok():
    assert judged(PASSED) == ("OK",)
    for saved in (NOTHING, ran(PASSED, {"a": "SKIP"}), ran(PASSED, {"a": "ERROR"})):
        assert judged(saved)[:2] == UNTESTED
    on_cpu = ran(NOTHING, {"a": "PASS"}, device="cpu")
    assert judged(on_cpu) == judged(PASSED, build=NEW) == UNTESTED
    assert judged(PASSED, running=False) == judged(PASSED, monotonic=61) == ("UNKNOWN", "agent")
    assert judged(PASSED, faults=Faults(blind="no permission")) == ("UNKNOWN", "blind")


def test_an_old_pass_warns_unless_ages_are_ignored():
    late = NOW + 9 * DAY
    assert (
        judged(PASSED, now=late) == judged(PASSED, now=NOW + 9, max_age=8) == ("WARNING", "stale")
    )
    assert judged(PASSED, now=late, max_age=0) == ("OK",)


def test_a_warning_is_shown_and_a_quarantined_case_warns():
    warned = health(ran(NOTHING, {"a": "WARN"}))
    assert printing.as_line(warned, NOW).startswith(
        "APUFLEET OK - passed attention, numerics, probe, transfer; transfer warns in runtime r"
    )
    assert judged(ran(NOTHING, {"a": "PASS", "b": "QUARANTINED"})) == ("WARNING", "quarantined")
    assert judged(ran(NOTHING, {"a": "QUARANTINED", "b": "PASS"})) == UNTESTED


def test_a_new_failure_waits_only_briefly_for_the_collector():
    connected = {"saved": {"connected": True}}
    assert judged(FAILED) == OWN
    assert judged(FAILED, **connected) == ("WARNING", "new_failure")
    assert judged(FAILED, **connected, now=NOW + 121) == OWN
    again = ran(told(FAILED, False), {"a": "FAIL", "b": "FAIL"}, job="j2")
    assert judged(told(FAILED, False), **connected) == judged(again, **connected) == OWN


def test_an_excuse_covers_only_the_same_cases_on_the_same_build():
    excused = told(FAILED, True)
    assert judged(excused) == judged(ran(excused, {"a": "FAIL"}, job="j2")) == SHARED
    assert json.loads(printing.as_json(health(excused)))["health"] == "failing"
    assert judged(ran(excused, {"a": "FAIL", "b": "FAIL"})) == OWN
    assert judged(ran(excused, {"a": "FAIL"}, job="j2", torch="2"), build=NEW) == OWN
    assert judged(ran(ran(excused, {"a": "PASS"}, job="j2"), {"a": "FAIL"}, job="j3")) == OWN
    assert judged(excused, build=NEW) == (*SHARED, "untested")


def test_a_stuck_worker_is_critical_until_a_reboot_and_a_removed_runtime_is_not():
    stuck = {"saved": {"attention": "stuck"}}
    assert judged(PASSED, **stuck) == ("CRITICAL", "stuck_worker")
    assert judged(PASSED, **stuck, running=False, this_boot=False) == ("UNKNOWN", "agent")
    offer, report = attempt({"a": "FAIL"})
    offer.spec.runtime = "gone"
    (record := own(PASSED)).add(offer, report, NOW)
    assert judged(record.saved) == ("OK",)


def test_an_attempt_that_took_the_host_down_counts_without_a_collector_and_once(tmp_path):
    offer, _ = attempt({"a": "PASS"})
    offer.key.number = 1
    journal = Spool(tmp_path, "one boot").begin(offer.key, offer)
    running = {"check": "transfer", "id": "transfer/a", "device": "gpu:0"}
    with journal.path.open("a") as file:
        file.write("\n" + json.dumps({"running": running, "seconds": 1}))
    journals = Spool(tmp_path, "the next").journals
    saved = own(PASSED, journals=journals).saved
    assert judged(saved) == OWN
    assert own(saved, journals=journals).saved == saved
    assert judged(own(PASSED, "clone", journals).saved) == UNTESTED
    # As from a collector that has lost the report to a restore.
    record = own(saved)
    record.replace(HealthRecord.FromString(PASSED.record))
    record.withdraw_power_loss("another job")
    assert judged(record.saved, now=record.now())[:2] == OWN
    record.withdraw_power_loss(offer.key.job_id)
    assert judged(record.saved, max_age=0) == ("OK",)


def test_the_agent_goes_by_its_collectors_clock():
    (record := own(PASSED)).replace(HealthRecord(time=NOW))
    assert record.now() == pytest.approx(NOW, abs=60)


@pytest.mark.parametrize(
    ("verdict", "troubles", "said"),
    [
        ("pass", {}, UNTESTED),
        ("fail", {"gpu:0 transfer/a": "fail"}, (*OWN, "untested")),
        ("fail", {}, (*OWN, "untested")),
    ],
)
def test_the_first_releases_failures_stand_and_its_passes_prove_nothing(verdict, troubles, said):
    place = {"check": "transfer", "runtime": "r", "device": "gpu", "build": OLD}
    check = {**place, "verdict": verdict, "time": NOW, "job_id": "j", "troubles": troubles}
    saved = state.decode(json.dumps({"checks": [check]}).encode())
    assert judged(saved) == judged(own(saved).saved) == said


@pytest.mark.parametrize(
    ("lines", "after", "state"),
    [
        ([HUNG], 5, State.WARNING),
        ([HUNG], 60, State.CRITICAL),
        ([HUNG, "Ring gfx_0.0.0 reset succeeded"], 60, State.OK),
        ([HUNG, "GPU reset begin!", "GPU reset(1) succeeded!"], 60, State.OK),
        (["GPU reset begin!"], 60, State.CRITICAL),
        (["GPU reset(1) succeeded!", "GPU reset begin!", "GPU reset(2) failed"], 1, State.CRITICAL),
        (["MES failed to respond to msg=REMOVE_QUEUE"], 60, State.WARNING),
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
    assert {"passed=4;;;0", "faults=1;;;0", "oldest=0s;;;0"} <= set(data.split())
