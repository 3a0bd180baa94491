"""A host's health after each kind of history. The agent and the collector must say the same."""

import shlex
from datetime import timedelta

import pytest
from sqlalchemy import select

from apufleet.v1.agent_pb2 import AgedEvent
from apufleet.v1.finding_pb2 import (
    FINDING_STATE_RESOLVED,
    AcceptFindingRequest,
    ListFindingsRequest,
)
from apufleet.v1.fleet_pb2 import CreateKnownIssueRequest, PauseScheduleRequest
from apufleet.v1.health_pb2 import HEALTH_FAILING, HEALTH_HEALTHY, GetStatusRequest
from apufleet.v1.host_pb2 import Runtime
from apufleet_collector.db.schema import quarantines, standings
from apufleet_collector.dispatch import offers
from apufleet_collector.findings import known_failures, triage
from apufleet_collector.hosts import kernel_events
from apufleet_collector.jobs import transitions
from apufleet_collector.maintenance import future_times
from apufleet_collector.schedules import definitions
from apufleet_collector.views import fleet, health
from tests.support.health_model import BASIC, CATALOGUE, SELECTED, Host, result
from tests.support.scripted_agent import case, fingerprint, hello, schedule, timing

DAY = 86400
SUM, DEEP = "numerics/sum", "numerics/deep"
FAILING = "failing own_failure"
pytestmark = pytest.mark.parametrize("database_url", ["sqlite"], indirect=True)


@pytest.fixture
def host(store):
    """A host that has passed `quick`."""
    host = Host(store)
    assert host.health() == "untested untested"
    host.run()
    assert host.health() == "healthy"
    return host


def findings(store, **filters):
    return list(store.read(triage.page, ListFindingsRequest(**filters)).findings)


def verdict(store, check):
    with store.database.reading() as db:
        return next(each for each in fleet.verdicts(db) if each.check == check)


@pytest.mark.parametrize("fate", ["no memory", "unsupported", "quarantined", "error"])
def test_not_running_a_case_does_not_end_its_failure(store, host, fate):
    failed_in = host.run("correctness", {DEEP: "fail"})
    host.run("correctness", {DEEP: fate})
    host.run("quick")
    assert host.health().startswith(FAILING)
    assert (verdict(store, "numerics").job, len(findings(store))) == (failed_in, 1)
    assert [each.place[2] for each in store.read(fleet.failures)] == ["numerics"]
    host.run("numerics", cases=[DEEP])
    assert (host.health(), findings(store)) == ("healthy", [])


def test_a_pass_with_less_memory_does_not_end_a_failure(host):
    def run(fate, budget, **fields):
        offer, workers = host.start("numerics", cases=[DEEP]), [{"memory_budget": budget}]
        host.end(offer, result(DEEP, fate, **fields), environments=workers)

    run("fail", 9000)
    run("pass", 2000, message="in part, without 1 of its problems: needs 8 MiB of GPU memory")
    assert host.health() == f"{FAILING} skipped"
    run("pass", 8900, message="scaled down from 16GiB to 8GiB by the budget")
    assert host.health() == "healthy"


@pytest.mark.parametrize("reported_as", [DEEP, "numerics/aftermath"])
def test_a_case_that_reset_the_gpu_fails_until_it_is_let_run_and_passes(host, reported_as):
    cases = [result(each) for each in BASIC] + [result(DEEP)] * (reported_as != DEEP)
    harm = {"case_id": DEEP, "reason": "the GPU was reset"}
    last = result(reported_as, "fail", ended_check=True, brief=False)
    host.end(host.start("correctness"), *cases, last, outcome="crashed", harm=harm)
    with host.store.database.reading() as db:
        assert (
            f"quarantine {db.scalar(select(quarantines.c.public_id))})" in host.reasons()[1].detail
        )
    host.run("correctness", {DEEP: "quarantined"})
    assert host.health() == f"{FAILING} quarantined"
    assert host.reasons()[0].command.startswith("apufleet quarantine clear 0123ab; apufleet submit")
    host.run("correctness")
    assert host.health() == "healthy"


@pytest.mark.parametrize("fate", ["no memory", "unsupported", "quarantined", "error"])
def test_a_run_that_tested_nothing_is_no_pass_and_renews_no_age(store, host, fate):
    passed_at = verdict(store, "numerics").checked_at
    store.wait(DAY)
    host.run(all_cases=fate)
    assert host.health().startswith("untested")
    assert verdict(store, "numerics").verdict in ("skip", "error")
    assert verdict(store, "numerics").checked_at == passed_at
    host.run("numerics", cases=[SUM])
    host.run("probe")
    assert host.health().startswith("untested")
    host.run()
    assert host.health() == "healthy"


@pytest.mark.parametrize("reported", [True, False])
def test_a_job_whose_every_attempt_is_lost_leaves_the_host_untested(store, host, reported):
    store.submit(host.name, spec={"checks": ["numerics"]})
    for _ in range(6):
        assert host.health() == "healthy"
        offer = host.resume()
        if reported:
            host.end(offer, outcome="lost", reason=f"{SUM}: the worker was killed")
        else:
            host.time_out(offer.key)
    assert host.health() == "untested not_run"
    assert "given up" in host.reasons()[0].detail


def test_part_of_the_basic_cases_is_not_enough(store):
    host = Host(store)
    host.run("matmul")
    host.run("probe")
    host.run("numerics", cases=[SUM])
    offer = host.start("numerics")
    store.write(transitions.cancel, offer.key.job_id)
    host.end(offer, result("numerics/add"), outcome="cancelled")
    [reason] = host.reasons()
    assert (reason.kind, reason.checks) == ("untested", ["numerics"])
    assert reason.command == "apufleet submit quick --runtime default --host halo --now --wait"
    host.run("correctness")
    assert host.health() == "healthy"


def test_a_job_that_yields_and_resumes_counts_as_whole(store):
    host = Host(store)
    host.end(host.start("quick"), *map(result, BASIC[:2]), outcome="yielded")
    assert host.health() == "untested untested"
    host.end(host.resume(), *map(result, SELECTED["quick"][2:]))
    assert host.health() == "healthy"


def test_an_upgrade_or_a_broken_runtime_leaves_the_host_untested(host):
    host.connect("b")
    assert "since its build changed" in host.reasons()[0].cause
    host.run("probe")
    host.run(fates={SUM: "no memory"})
    assert host.health() == "untested not_run"
    host.run("correctness")
    assert host.health() == "healthy"
    host.connect("b", problem="python has no torch")
    assert [(each.kind, each.detail) for each in host.reasons()] == [("not_run", host.problem)]


def test_a_runtime_that_cannot_start_is_an_error_of_each_check(store, host):
    error = case("runtime/start", "error", message="no such image", ended_check=True)
    error.device = ""
    host.end(host.start("quick"), error, stack=None)
    assert host.health() == "untested not_run"
    assert verdict(store, "matmul").verdict == "error"
    host.run()
    assert host.health() == "healthy"


def test_age_is_judged_check_by_check_and_case_by_case(store, host):
    store.wait(7 * DAY)
    host.run("probe")
    host.run("numerics", {SUM: "no memory"})
    assert host.health() == "healthy skipped"
    store.wait(2 * DAY)
    assert (host.health(), host.reasons()[0].checks) == ("stale stale skipped", ["numerics"])
    host.run("numerics", cases=[SUM])
    assert host.health() == "healthy"


def test_a_pass_from_a_clock_that_was_ahead_is_stale(store, host):
    store.wait(-DAY)
    assert host.health() == "stale stale"


def test_it_stays_so_when_its_time_comes_and_hides_no_later_run(store, host):
    store.apply(schedule(spec={"checks": ["quick"]}, cron="@daily"))
    store.wait(30 * DAY)
    host.run("correctness")
    host.run("matmul")
    store.wait(-30 * DAY)
    store.write(future_times.undate_passes)
    store.wait(30 * DAY)
    assert "the clock was wrong" in host.reasons()[0].cause
    store.wait(-29 * DAY)
    host.run()
    assert host.health() == "healthy"


def test_a_clock_that_is_some_hours_behind_for_a_while_costs_no_pass(store, host):
    store.wait(-8 * 3600)
    store.write(future_times.undate_passes)
    store.wait(8 * 3600)
    assert host.health() == "healthy"


def test_the_command_for_a_required_check_lifts_what_keeps_it_from_running(store, host):
    store.apply(schedule(spec={"checks": ["correctness"]}, required=True))
    host.run("correctness", {DEEP: "quarantined"})
    assert host.health().startswith("untested")
    assert host.reasons()[0].command.startswith("apufleet quarantine clear 0123ab; apufleet submit")


def test_a_trial_runtime_counts_only_for_one_who_names_it(store):
    trial = Runtime(name="next", device="cpu", fingerprint=fingerprint("b"), trial=True)
    host = Host(store, others=[trial])
    host.run()
    host.run(fates={SUM: "fail"}, runtime="next")
    assert host.health() == "healthy trial"
    named = store.read(lambda db, now: health.of_hosts(db, now, runtime="next"))[host.name]
    assert named.health == host.saved.assess(host.now, 1000, ["next"]).health == HEALTH_FAILING


def test_an_unsupported_case_does_not_count_but_is_shown_if_it_used_to_pass(store):
    host = Host(store)
    host.run("correctness", {SUM: "unsupported"})
    assert host.health() == "healthy"
    host.run("correctness", {SUM: "unsupported", DEEP: "unsupported"})
    assert (host.health(), host.reasons()[0].cases) == ("healthy skipped", [DEEP])


def test_a_fault_fails_the_host_until_its_agent_says_otherwise(store, host):
    host.wedge()
    assert host.health() == "failing fault"
    store.write(offers.connect, hello(host.name, catalogue=CATALOGUE), "::1")
    assert host.at_collector().health == HEALTH_FAILING


def test_a_failed_reset_fails_a_host_whose_agent_is_of_the_first_release(store, host):
    store.see(host.epoch)
    event = AgedEvent(event={"kind": "reset_failed", "message": "GPU reset(1) failed"})
    store.write(kernel_events.store, host.epoch.host_id, [event])
    assert host.at_collector().reasons[0].kind == "fault"
    store.wait(1)
    on_gpu = result("probe/kernel")
    on_gpu.device = "gpu:0"
    host.end(host.start("probe", devices=["gpu"]), on_gpu)
    assert host.at_collector().health == HEALTH_HEALTHY


def test_a_failure_in_a_hosts_first_job_is_a_finding_and_has_its_command(store):
    host = Host(store)
    host.run("matmul", all_cases="fail", params={"sizes": "64"}, seed=7)
    [finding] = findings(store)
    assert finding.summary == "matmul/square fails, and has never passed on this host"
    assert shlex.split(host.reasons()[0].command)[2:] == shlex.split(
        "matmul --runtime default --param sizes=64 --seed 7 --host halo --now --wait"
    )


def test_a_failure_ends_when_its_case_leaves_the_check_but_not_when_it_is_not_chosen(store, host):
    host.end(host.start("numerics"), result(SUM), result("numerics/old", "fail"))
    host.run("quick")
    host.run("numerics", cases=[SUM])
    assert host.health() == FAILING
    host.run("numerics")
    [resolved] = findings(store, states=[FINDING_STATE_RESOLVED])
    assert (host.health(), resolved.note) == ("healthy", "the check no longer has it")
    host.end(host.start("matmul", params={"sizes": "64"}), result("matmul/64", "fail"))
    host.run("matmul")
    assert host.health() == FAILING


def test_a_doctors_failure_ends_once_its_rule_is_applied_and_finds_nothing(host):
    rule, kernel = "probe/doctor/firmware", result("probe/kernel")
    host.end(host.start("probe"), kernel, result(rule, "fail"))
    unknown = result("probe/doctor/not-examined", "unsupported", details={"not_examined": rule})
    host.end(host.start("probe"), kernel, unknown)
    assert host.health() == FAILING
    host.run()
    assert host.health() == "healthy"


def test_a_crash_on_opening_the_device_ends_with_any_case_that_runs_there(host):
    host.end(host.start("numerics"), result("numerics/open-device", "fail", ended_check=True))
    host.run("numerics", all_cases="no memory", cases=[DEEP])
    assert host.health().startswith(FAILING)
    host.run("numerics", cases=[SUM])
    assert host.health() == "healthy"


def test_a_known_issue_ends_a_failure_for_as_long_as_it_is_there(store, host):
    job = host.run(fates={SUM: "fail"})
    request = CreateKnownIssueRequest(cases=[SUM], reason="reported", job_id=job)
    issue = store.write(known_failures.create, request)
    assert (host.health(), findings(store)) == ("healthy known_issue", [])
    store.write(known_failures.remove, issue.id)
    assert (host.health(), len(findings(store))) == (FAILING, 1)
    assert host.reasons()[0].detail == f"{SUM} on cpu: wrong"


def test_accepting_a_finding_does_not_end_its_failure(store, host):
    host.run(fates={SUM: "fail"})
    store.write(triage.accept, AcceptFindingRequest(id=findings(store)[0].id))
    host.run(fates={SUM: "fail"})
    assert (host.health(), findings(store)) == (FAILING, [])


def test_an_agent_that_has_lost_its_state_is_untested_until_it_is_told(host):
    host.run(fates={SUM: "fail"})
    host.lose_state()
    assert host.at_agent().reasons[0].kind == "untested"
    assert host.health() == FAILING


def test_a_failure_that_the_collector_has_lost_still_counts(store, host):
    with store.database.reading() as db:
        backup = [row._asdict() for row in db.execute(standings.select())]
    host.run(fates={SUM: "fail"})
    host.confer()
    with store.database.writing() as db:
        db.execute(standings.delete())
        db.execute(standings.insert(), backup)
    assert host.health() == FAILING
    host.run("probe")
    assert host.health() == FAILING
    host.run()
    assert host.health() == "healthy"


@pytest.mark.parametrize(
    ("old", "new", "health"), [("pass", "fail", FAILING), ("fail", "pass", "healthy")]
)
def test_a_report_that_comes_late_does_not_undo_a_newer_one(store, host, old, new, health):
    offer = host.start("quick")
    host.end(offer, *(result(each, old) for each in SELECTED["quick"]), send=False)
    host.time_out(offer.key)
    host.end(host.resume(), *(result(each, new) for each in SELECTED["quick"]))
    host.send()
    assert (host.health(), bool(findings(store))) == (health, new == "fail")


def test_an_experiment_says_nothing_but_a_scheduled_variant_counts(store, host):
    env = {"HSA_ENABLE_SDMA": "0"}
    host.run("matmul", all_cases="fail", env=env)
    assert (host.health(), findings(store)) == ("healthy", [])
    store.apply(schedule(spec={"checks": ["matmul"], "env": env}, every=timedelta(seconds=60)))
    assert host.health() == FAILING
    host.run("matmul", env=env)
    assert host.health() == "healthy"
    store.live(60, host.epoch)
    host.end(host.resume(), result("matmul/square", "fail"))
    assert (host.health(), len(findings(store))) == (FAILING, 1)
    store.write(definitions.remove, "nightly")
    assert host.health() == "healthy"


def test_a_check_that_a_schedule_asks_for_grows_stale(store, host):
    store.apply(schedule(spec={"checks": ["matmul"]}, cron="@monthly"))
    store.wait(31 * DAY)
    host.run()
    assert host.health() == "healthy"
    store.wait(2 * DAY)
    [reason] = host.reasons()
    assert (reason.kind, "overdue" in reason.cause) == ("stale", True)
    host.run("matmul")
    assert host.health() == "healthy"
    store.wait(33 * DAY)
    host.run()
    assert host.health() == "stale stale"
    store.write(definitions.pause, PauseScheduleRequest(name="nightly", paused=True))
    assert host.health() == "healthy"


def test_a_site_can_ask_for_more(store, host):
    store.apply(
        schedule(spec={"checks": ["correctness"]}, required=True, max_age=timedelta(days=20))
    )
    assert host.health() == "untested untested"
    host.run("correctness")
    store.wait(19 * DAY)
    assert host.health() == "healthy"
    store.wait(2 * DAY)
    assert host.health() == "stale stale"


def test_a_schedules_patterns_ask_nothing_of_a_check_that_they_do_not_match(store, host):
    spec = {"checks": ["correctness"], "cases": [DEEP]}
    store.apply(schedule(spec=spec, required=True))
    assert host.reasons()[0].checks == ["numerics"]
    host.run("correctness", cases=[DEEP])
    assert host.health() == "healthy"


def test_a_check_with_no_brief_case_holds_no_host_back(store):
    host = Host(store)
    store.apply(schedule(cron="@daily"))
    store.wait(9 * DAY)
    host.end(host.start("quick"), result("probe/kernel"), empty=["numerics"])
    assert host.health() == "healthy"


def test_a_slow_host_is_degraded_until_that_is_accepted(store, host):
    for value in [100] * 5 + [50] * 3:
        host.end(host.start("matmul"), timing("matmul/square", value))
    [reason] = host.reasons()
    assert host.health() == "degraded slow"
    assert reason.detail.startswith("50 % slower in matmul/square")
    assert reason.command.startswith("apufleet submit matmul ")
    store.write(triage.accept, AcceptFindingRequest(id=reason.finding_id))
    assert host.health() == "healthy"


def test_a_whole_run_by_an_agent_of_the_first_release_serves(store):
    host = Host(store)
    host.end(host.start("correctness"), *map(case, SELECTED["correctness"]))
    assert host.health() == "healthy"
    host.connect("b")
    assert host.health() == "untested untested"


def test_a_group_of_failures_is_told_by_the_host_with_the_most_cases(store, host):
    Host(store, "a", "b").run("numerics", {SUM: "fail"})
    Host(store, "b", "c").run("numerics", {SUM: "fail", DEEP: "fail"})
    group = store.read(health.status, GetStatusRequest()).groups[0]
    assert (group.hosts, group.worst_host, group.reason.case_count) == (["a", "b"], "b", 2)


def test_the_status_counts_each_host_once_and_groups_by_cause(store, host):
    for name in "ab":
        Host(store, name, "b").run(fates={SUM: "fail", "matmul/square": "warn"})
    store.see(Host(store, "new").epoch, connected=False)
    status = store.read(health.status, GetStatusRequest())
    counts = (status.hosts, status.failing, status.untested, status.healthy)
    assert (counts, status.offline_hosts) == ((4, 2, 1, 1), ["new"])
    assert [(each.reason.kind, each.hosts) for each in status.groups] == [
        ("shared_failure", ["a", "b"]),
        ("untested", ["new"]),
        ("warned", ["a", "b"]),
    ]


def test_a_whole_run_from_the_future_is_undated_although_a_brief_one_has_followed(store, host):
    store.apply(schedule(spec={"checks": ["quick"]}, cron="@daily"))
    store.wait(30 * DAY)
    host.run("matmul")
    store.wait(-30 * DAY)
    host.run()
    store.write(future_times.undate_passes)
    assert host.health() == "healthy"


def test_a_pass_from_the_future_does_not_end_a_first_release_agents_fault(store, host):
    on_gpu = result("probe/kernel")
    on_gpu.device = "gpu:0"
    store.wait(30 * DAY)
    host.end(host.start("probe", devices=["gpu"]), on_gpu)
    store.wait(-30 * DAY)
    store.see(host.epoch)
    event = AgedEvent(event={"kind": "reset_failed", "message": "GPU reset(1) failed"})
    store.write(kernel_events.store, host.epoch.host_id, [event])
    assert host.at_collector().reasons[0].kind == "fault"
