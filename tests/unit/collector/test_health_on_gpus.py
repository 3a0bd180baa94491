"""Health from reports shaped as a GPU's are, against the real catalogue."""

import pytest

from apufleet import known_issues
from apufleet.v1.fleet_pb2 import CreateKnownIssueRequest
from apufleet.v1.health_pb2 import GetStatusRequest
from apufleet_agent.config.installation import BARE
from apufleet_agent.health import faults
from apufleet_collector.findings import known_failures
from apufleet_collector.views import fleet
from apufleet_collector.views import health as fleet_health
from tests.support.health_model import Host, result
from tests.support.scripted_agent import fingerprint, report, schedule

DAY = 86400
FAILING = "failing own_failure"
LARGE = "memory/patterns/large"
pytestmark = pytest.mark.parametrize("database_url", ["sqlite"], indirect=True)


def on(device, case_id, fate="pass", **fields):
    case = result(case_id, fate, **fields)
    case.device = device
    return case


def basics(*gpus, fate="pass", **fields):
    """The basic cases in their order. `fate` is that of those of `numerics` that need a GPU."""
    gpus = gpus or ["gpu:0"]
    return [
        on("gpu", "probe/versions", **fields),
        *(on(gpu, name, **fields) for name in ("probe/kernel", "transfer/a") for gpu in gpus),
        on("gpu", "numerics/fp32-gemm", **fields),
        *(on(gpu, "numerics/sum", fate, **fields) for gpu in gpus),
        *(on(gpu, "attention/support", **fields) for gpu in gpus),
    ]


def job(host, check, *cases, spec=None, **attempt):
    offer = host.start(check, **(spec or {}))
    host.end(offer, *cases, **attempt)
    return offer


@pytest.fixture
def host(store):
    host = Host(store, device="gpu", catalogue=BARE.catalogue())
    job(host, "quick", *basics())
    assert host.health() == "healthy"
    return host


@pytest.mark.parametrize("case_id", ["probe/versions", "probe/doctor/no-findings"])
def test_a_case_that_needs_no_gpu_ends_no_fault_and_no_failure_to_open_it(host, case_id):
    job(host, "probe", on("gpu", "probe/open-device", "fail", ended_check=True))
    host.wedge()
    offer = job(host, "probe", case := on("gpu", case_id), spec={"cases": [case_id]})
    host.faults = faults.after_attempt(host.faults, offer, report(offer.key, case))
    assert host.health() == "failing fault own_failure"


def test_a_failure_to_open_one_of_several_gpus_ends_only_once_all_have_opened(host):
    first, second = on("gpu:0", "probe/kernel"), on("gpu:1", "probe/kernel")
    job(host, "probe", first, on("gpu", "probe/open-device", "fail", ended_check=True))
    job(host, "probe", first, outcome="yielded")
    assert host.health() == FAILING
    host.end(host.resume(), second)
    assert host.health() == "healthy"


def test_a_smaller_test_does_not_end_a_larger_ones_failure(host):
    for span, fate, health in [
        ("60GiB", "fail", FAILING),
        ("4GiB", "pass", f"{FAILING} skipped"),
        ("64GiB", "pass", "healthy"),
    ]:
        job(host, "memory", on("gpu:0", LARGE, fate), spec={"params": {"span": span}})
        assert host.health() == health


def test_a_case_that_is_named_like_a_stage_is_a_case(host):
    for fate in ("fail", "no memory"):
        job(host, "soak", on("gpu:0", "soak/server/start", fate), on("gpu:0", "soak/burst"))
    assert host.health().startswith(FAILING)


@pytest.mark.parametrize("fate", ["no memory", "unsupported"])
def test_a_check_that_ran_nothing_on_the_gpu_has_not_tested_it(host, fate):
    job(host, "quick", *basics(fate=fate))
    assert host.health().startswith("untested")


def test_an_old_agents_whole_run_serves_only_if_it_left_nothing_out(store):
    host = Host(store, device="gpu", catalogue=BARE.catalogue())
    for fate, health in (("no memory", "untested"), ("pass", "healthy")):
        job(
            host, "correctness", *basics(brief=False), on("gpu:0", "attention/a", fate, brief=False)
        )
        assert host.health().startswith(health)


def test_a_rule_of_the_doctor_that_cannot_be_applied_holds_no_host_back(host):
    rule = "probe/doctor/firmware"
    job(host, "quick", on("gpu", rule, "warn"), *basics())
    host.connect("b")
    unknown = on("gpu", "probe/doctor/not-examined", "unsupported", details={"not_examined": rule})
    job(host, "quick", unknown, *basics())
    assert host.health() == "healthy warned"


def test_a_gpu_that_vanishes_is_shown_and_keeps_its_failures(host):
    job(host, "quick", *basics("gpu:0", "gpu:1"))
    job(host, "quick", *basics())
    assert host.health() == "healthy skipped"
    job(host, "soak", on("gpu:1", "soak/burst", "fail"), on("gpu", "soak/gone", "fail"))
    job(host, "soak", on("gpu:0", "soak/burst"))
    assert host.reasons()[0].cases == ["soak/burst"]


@pytest.mark.parametrize("before", [[], [on("gpu", "probe/open-device", "error")], basics()])
def test_a_pass_on_the_cpu_does_not_stand_in_for_a_gpu_that_has_gone(store, before):
    host = Host(store, device="gpu", catalogue=BARE.catalogue())
    if before:
        job(host, "correctness", *before)
    host.device = "cpu"
    host.connect("b")
    job(host, "quick", *(on("cpu", case.id) for case in basics()))
    host.lose_state()
    assert host.health() == "untested not_run"
    assert "--device cpu" in host.reasons()[0].detail
    for device_named in (True, False):
        host.connect("b", device_named=device_named)
        assert host.health().startswith("healthy")


def test_a_gpu_that_only_torch_sees_has_not_gone(store):
    host = Host(store, catalogue=BARE.catalogue())
    job(host, "quick", *(on("cpu", case.id) for case in basics()))
    job(host, "quick", *basics(), spec={"devices": ["gpu"]})
    assert host.health() == "healthy"


def test_a_strict_failure_ends_with_a_pass_and_not_with_a_lenient_warning(host):
    for fate, strict, health in [
        ("fail", True, FAILING),
        ("warn", False, f"{FAILING} skipped"),
        ("pass", False, "healthy"),
    ]:
        job(host, "soak", on("gpu:0", "soak/burst", fate), spec={"strict": strict})
        assert host.health() == health


def test_one_command_is_offered_only_for_hosts_that_it_serves(store, host):
    store.apply(schedule(spec={"checks": ["matmul"]}, required=True))
    for name, device, expected in (("like", "gpu", True), ("unlike", "cpu", False)):
        Host(store, name, device=device, catalogue=BARE.catalogue())
        groups = store.read(fleet_health.status, GetStatusRequest()).groups
        assert next(g for g in groups if "schedule" in g.reason.cause).one_command == expected


def test_asking_for_a_gpu_that_was_never_there_leaves_a_cpu_host_healthy(store):
    host = Host(store, catalogue=BARE.catalogue())
    job(host, "quick", *(on("cpu", case.id) for case in basics()))
    missing = on("gpu", "probe/open-device", "error", ended_check=True)
    job(host, "quick", on("gpu", "probe/versions"), missing, spec={"devices": ["gpu"]})
    assert host.health() == "healthy not_run"


@pytest.mark.parametrize(
    ("spec", "options"),
    [
        ({"strict": True, "timeout": {"seconds": 7200}}, "--strict --timeout 7200s --seed"),
        ({"timeout": {"seconds": 500}}, "--runtime default --seed"),
    ],
)
def test_a_reasons_command_asks_as_much_as_the_job_that_failed(host, spec, options):
    job(host, "soak", on("gpu:0", "soak/burst", "fail"), spec=spec)
    job(host, "soak", on("gpu:0", "soak/other"), spec={"cases": ["other"]})
    assert options in host.reasons()[0].command


def test_a_known_issue_that_is_removed_during_a_job_covers_nothing(store, host):
    request = CreateKnownIssueRequest(cases=[LARGE], reason="reported", host=host.name)
    issue, offer = store.write(known_failures.create, request), host.start("memory")
    store.write(known_failures.remove, issue.id)
    failed = on("gpu:0", LARGE, "fail")
    host.end(offer, known_issues.apply(failed, offer.known_issues, fingerprint("a")))
    assert (host.health(), host.reasons()[0].detail) == (FAILING, f"{LARGE} on gpu:0: wrong")


def test_a_required_quick_needs_each_of_its_checks_and_nothing_outside_them(store, host):
    store.apply(schedule(required=True))
    job(host, "matmul", on("gpu:0", "matmul/huge", "error", brief=False))
    assert host.health() == "untested untested not_run"
    others = ("memory", "soak", "matmul", "bandwidth", "attention-speed")
    job(host, "quick", *basics(), *(on("gpu:0", f"{each}/a") for each in others), empty=["train"])
    assert host.health() == "healthy not_run"
    with store.database.reading() as db:
        assert "train" not in {each.check for each in [*fleet.verdicts(db), *host.saved.checks]}


def test_a_required_check_is_not_met_with_cases_left_out(store, host):
    store.apply(schedule(spec={"checks": ["memory"]}, required=True))
    for fate, health in (("no memory", "untested"), ("pass", "healthy"), ("no memory", "healthy")):
        job(host, "memory", on("gpu:0", "memory/small"), on("gpu:0", LARGE, fate, brief=False))
        assert host.health().startswith(health)


def test_a_scheduled_check_that_has_never_been_supported_is_not_stale(store, host):
    store.apply(schedule(spec={"checks": ["compile"]}, cron="@weekly"))
    store.wait(9 * DAY)
    job(host, "quick", *basics())
    assert host.health() == "stale stale"
    job(host, "compile", on("gpu:0", "compile/a", "unsupported"))
    assert host.health() == "healthy"


def test_a_variant_that_cannot_open_the_gpu_does_not_undo_the_default(store):
    host = Host(store, device="gpu", catalogue=BARE.catalogue())
    crash = on("gpu:0", "probe/kernel", "fail", ended_check=True, variant="HSA_ENABLE_SDMA=0")
    spec = {"variants": [{"env": {"HSA_ENABLE_SDMA": "0"}}, {}]}
    job(host, "correctness", crash, *basics(variant="default"), spec=spec, outcome="crashed")
    assert host.health() == "healthy"
