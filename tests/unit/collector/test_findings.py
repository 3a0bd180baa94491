"""From reports to findings, on both engines."""

import pytest

from apufleet.errors import Conflict, InvalidInput
from apufleet.printing.status import print_status
from apufleet.v1 import finding_pb2 as api
from apufleet.v1.fleet_pb2 import CordonHostsRequest
from apufleet.v1.health_pb2 import GetStatusRequest
from apufleet.v1.history_pb2 import ListSeriesRequest
from apufleet_collector.dispatch import offers
from apufleet_collector.findings import reruns, time_series, triage
from apufleet_collector.hosts import cordons
from apufleet_collector.views import fleet, health, jobs
from tests.support.scripted_agent import case, schedule, timing

GEMM, SMALL = "matmul/bf16/4096", "matmul/bf16/1024"
BOARD = {"board": "AXB35", "kernel": "6.17"}
sqlite_only = pytest.mark.parametrize("database_url", ["sqlite"], indirect=True)


class Bench:
    def __init__(self, store):
        self.store, self.host_epochs = store, {}

    def run(self, *cases, host="halo", stack="a", times=1, spec=None):
        if host not in self.host_epochs:
            self.host_epochs[host] = self.store.connect(host)
        for _ in range(times):
            self.store.wait(1)
            self.store.submit(host, spec=spec)
            job = self.store.run(self.host_epochs[host], *cases, stack=stack)
        return job

    def gemm(self, value, times=1, **options):
        return self.run(timing(GEMM, value), times=times, **options)

    def page(self, **filters):
        return self.store.read(triage.page, api.ListFindingsRequest(**filters))

    def findings(self, **filters):
        return list(self.page(**filters).findings)

    def history(self, **filters):
        with self.store.database.reading() as db:
            return time_series.page(db, ListSeriesRequest(**filters)).series

    def verdicts(self):
        with self.store.database.reading() as db:
            return {each.check: each.verdict for each in fleet.verdicts(db)}

    def reruns(self):
        for host_id in self.store.read(offers.due).reruns:
            self.store.write(reruns.queue, host_id)
        return [job for job in self.store.jobs(states=["JOB_STATE_QUEUED"]) if job.rerun]

    def answer(self, how, finding, note=""):
        request = getattr(api, f"{how.title()}FindingRequest")(id=finding.id[:8], note=note)
        return self.store.write(getattr(triage, how), request)


@pytest.fixture
def bench(store):
    return Bench(store)


def test_a_regression_from_suspicion_to_recovery(bench, store):
    good = bench.run(timing(GEMM, 100), timing(SMALL, 50), timing("matmul/fp32/1", 9), times=5)
    slow = (timing(GEMM, 69), timing(SMALL, 40))
    bad = bench.run(*slow, timing("matmul/fp32/1", 9), stack="b")
    assert bench.page().coverage.suspected == 2
    for _ in range(2):
        assert bench.findings() == []
        [rerun] = bench.reruns()
        assert (rerun.spec.checks, rerun.spec.cases) == (["matmul"], [SMALL, GEMM])
        store.run(bench.host_epochs["halo"], *slow, stack="b")
    assert bench.reruns() == []

    [finding] = bench.findings()
    assert finding.summary == f"31 % slower in {GEMM} and 1 more case"
    assert finding.cause.summary == "kernel kernel-a -> kernel-b"
    assert (finding.cause.last_good_job_id, finding.cause.first_bad_job_id) == (good.id, bad.id)
    assert finding.began_at == bad.ended_at
    [series] = bench.history(cases=[GEMM])
    assert series.baseline == pytest.approx(100)
    assert [bool(point.stack_changes) for point in series.points] == [
        *[False] * 5,
        True,
        False,
        False,
    ]

    assert bench.answer("acknowledge", finding, "reported").note == "reported"
    bench.gemm(100, 3)
    assert bench.findings()[0].summary == f"20 % slower in {SMALL} and 1 more case"
    bench.run(timing(SMALL, 50), times=3)
    assert bench.findings() == []
    assert len(bench.findings(states=[api.FINDING_STATE_RESOLVED])) == 1
    with pytest.raises(Conflict, match="already resolved"):
        bench.answer("accept", finding)


def test_accepting_makes_the_new_level_the_baseline(bench):
    bench.gemm(100, 5)
    bench.gemm(80, 3)
    [finding] = bench.findings()
    assert finding.cause.summary == "nothing that is recorded"
    with pytest.raises(InvalidInput, match="one line"):
        bench.answer("accept", finding, "two\nlines")
    assert bench.answer("accept", finding).state == api.FINDING_STATE_ACCEPTED
    assert bench.findings() == []
    assert bench.history()[0].baseline == pytest.approx(80)
    bench.gemm(60, 3)
    assert bench.findings()[0].summary == f"25 % slower in {GEMM}"


@sqlite_only
def test_only_comparable_runs_count(bench):
    bench.gemm(100, 5)
    for options in ({"conditions": "disturbed"}, {"conditions": "unwatched"}, {"verdict": "error"}):
        bench.run(timing(GEMM, 10, **options), times=3)
    for options in ({"conditions": "resident"}, {"definition": "v2"}):
        bench.run(timing(GEMM, 10, **options), times=3)
    bench.gemm(10, 3, spec={"env": {"HSA_ENABLE_SDMA": "0"}})
    bench.gemm(0)
    assert (bench.findings(), bench.reruns()) == ([], [])
    assert bench.page().coverage == api.Coverage(judged=1, learning=3, runs_needed=5)
    main, other, *_ = bench.history()
    assert len(main.points) == 11
    assert other.summary == "too little history: 3 of 5 clean runs"


@sqlite_only
def test_throttling_and_lower_clocks_are_named(bench):
    bench.run(timing(GEMM, 100, telemetry={"clock_hertz": {"mean": 2.9e9}}), times=5)
    hot = {"clock_hertz": {"mean": 2e9}, "throttling": [{"reason": "thm_gfx", "ratio": 0.9}]}
    bench.run(timing(GEMM, 70, telemetry=hot), times=3)
    expected = "throttling (thm_gfx); lower GPU clock (2,900 -> 2,000 MHz)"
    assert bench.findings()[0].cause.summary == expected


@sqlite_only
@pytest.mark.parametrize(
    ("others", "said"),
    [
        (70, "points to the build: 2 of 2 other hosts that took the same change show it too"),
        (100, "points to this machine: 0 of 2 other hosts that took the same change show it too"),
    ],
)
def test_bad_build_or_bad_machine(bench, others, said):
    for host in "abcd":
        bench.gemm(100, 5, host=host)
    # It has never seen the old build, so it is no evidence.
    bench.gemm(70, 5, host="new", stack="b")
    for host, value in (("a", 70), ("b", others), ("c", others)):
        bench.gemm(value, 3, host=host, stack="b")
    evidence = bench.findings(host="a")[0].attribution.summary
    assert evidence == f"{said}; 0 of 1 host on other builds show it"


def test_an_outlier_among_its_own_build_even_if_it_reported_first(bench, store):
    odd = {**BOARD, "kernel": "6.18"}
    bench.gemm(70, host="odd", stack=odd)
    bench.gemm(70, host="quiet", stack={**BOARD, "power_profile": "quiet"})
    for host, value in zip("abcd", (100, 101, 99, 100), strict=True):
        bench.gemm(value, host=host, stack=BOARD)
    for _ in range(2):
        assert [job.host for job in bench.reruns()] == ["odd"]
        store.run(bench.host_epochs["odd"], timing(GEMM, 70), stack=odd)
    [finding] = bench.findings()
    assert (finding.host, finding.summary) == ("odd", f"30 % slower than its peers in {GEMM}")
    assert finding.cause.summary == "kernel 6.17 -> 6.18"
    bench.answer("accept", finding)
    bench.gemm(70, host="odd", stack=odd)
    assert bench.findings() == []


def test_the_first_burn_in_of_a_host_has_the_speed_of_its_peers(bench, store):
    for host, value in zip("abc", (100, 101, 99), strict=True):
        bench.gemm(value, host=host, stack=BOARD)
    job = bench.run(timing(GEMM, 70), case("stress/load/01"), host="new", stack=BOARD)
    assert [round(each.peer_value) for each in store.read(jobs.get, job.id).cases] == [100, 0]


def test_a_burn_in_has_the_sensors_of_each_peers_latest_one(bench, store):
    def burn_in(host, celsius, seconds=300, verdict="pass", stack=BOARD):
        read = {"samples": 5, "temperature_celsius": {"maximum": celsius}}
        parts = (
            case("stress/load/01", seconds=seconds, telemetry={"samples": 1}),
            case("stress/load/12", verdict, seconds=seconds, telemetry=read),
        )
        return bench.run(*parts, host=host, stack=stack)

    for host, celsius in (("a", 60), ("a", 80), ("b", 82)):
        burn_in(host, celsius)
    burn_in("brief", 50, seconds=10)
    burn_in("failed", 51, verdict="fail")
    burn_in("other", 52, stack={"board": "other"})
    loads = store.read(jobs.get, burn_in("new", 97, seconds=2400).id).peer_loads
    assert [each.temperature_celsius.maximum for each in loads] == [80, 82]


def test_a_case_that_used_to_pass(bench):
    for host in "abc":
        good = bench.run(case("probe/x"), host=host)
    assert bench.findings() == []
    bench.run(case("probe/other"), host="c", stack="between")
    for host in "bc":
        bench.run(case("probe/x", "fail", message="wrong\nmore"), host=host, stack="b", times=2)
    finding, _ = bench.findings()
    assert finding.summary == "probe/x used to pass and now fails"
    assert (finding.cases[0].message, finding.cause.last_good_job_id) == ("wrong", good.id)
    assert finding.cause.summary == "kernel kernel-a -> kernel-b"
    assert finding.attribution.suspect == api.SUSPECT_BUILD
    bench.run(case("probe/x"), host="c")
    bench.run(case("probe/x", "warn", details={"known_issue": "1"}), host="b")
    assert bench.findings() == []


@sqlite_only
@pytest.mark.parametrize("broken", [("probe/import-torch", "fail"), ("probe/open-device", "error")])
def test_a_torch_that_no_longer_imports_or_finds_the_gpu(bench, broken):
    bench.run(case("probe/x"))
    bench.run(case(*broken), stack="b", times=2)
    assert bench.findings()[0].kind == api.FINDING_KIND_NEW_FAILURE
    bench.run(case("probe/x"))
    assert (bench.findings(), bench.verdicts()) == ([], {"probe": "pass"})


@sqlite_only
def test_a_fused_back_end_that_has_gone(bench):
    def support(fused, stack):
        bench.run(case("attention/support", details={"fused": fused}), stack=stack)

    support("flash, efficient", "a")
    support("efficient", "b")
    [finding] = bench.findings()
    assert finding.summary == "fused attention back end flash has gone"
    assert finding.cause.summary == "kernel kernel-a -> kernel-b"
    support("flash, efficient", "c")
    assert bench.findings() == []


@sqlite_only
def test_a_few_passes_do_not_hide_a_failure_but_a_whole_run_does(bench):
    bench.run(case("probe/gone", "fail"))
    bench.run(case("probe/x"))
    bench.run(case("matmul/x", "fail"), spec={"env": {"HSA_ENABLE_SDMA": "0"}})
    assert bench.verdicts() == {"probe": "fail"}
    bench.run(case("probe/x"), spec={"checks": ["probe"]})
    assert bench.verdicts() == {"probe": "pass"}


def test_a_rerun_keeps_to_the_window_of_its_schedule_and_to_a_cordon(bench, store):
    bench.gemm(100, 5)
    host_epoch = bench.host_epochs["halo"]
    store.apply(schedule(cron="1 0 * * *", windows=["00:00-00:05"]))
    store.live(60, host_epoch)
    store.run(host_epoch, timing(GEMM, 50))
    store.live(600, host_epoch)
    [rerun] = bench.reruns()
    assert "outside the window" in rerun.reason
    assert store.offer(host_epoch) is None
    store.write(cordons.change, CordonHostsRequest(hosts={"all": True}, cordoned=True))
    assert "cordoned" in store.job(rerun.id).reason
    store.apply(prune=True)
    assert bench.reruns() == []


@pytest.mark.parametrize("learn", [False, True])
def test_a_schedule_may_learn_its_baselines_by_reruns(bench, store, learn):
    host_epoch = bench.host_epochs["halo"] = store.connect("halo")
    store.apply(schedule(cron="1 0 * * *", learn_baselines=learn))
    store.live(60, host_epoch)
    store.run(host_epoch, timing(GEMM, 100))
    # A disturbed run does not count, and is made up for.
    for conditions in ("clean", "disturbed", "clean", "clean", "clean") * learn:
        assert len(bench.reruns()) == 1
        store.run(host_epoch, timing(GEMM, 100, conditions))
    assert bench.reruns() == []
    bench.gemm(70, 3, stack="b")
    assert [each.summary for each in bench.findings()] == [f"30 % slower in {GEMM}"] * learn


@sqlite_only
def test_undoing_a_second_fall_leaves_the_first(bench):
    for value, times in ((100, 5), (80, 3), (50, 3), (80, 5)):
        bench.gemm(value, times)
    assert [each.summary for each in bench.findings()] == [f"20 % slower in {GEMM}"]


@sqlite_only
def test_a_slowdown_before_an_upgrade_is_not_blamed_on_it(bench):
    bench.gemm(100, 5)
    bench.gemm(70, 2)
    bench.gemm(70, stack="b")
    assert bench.findings()[0].cause.summary == "nothing that is recorded"


@sqlite_only
def test_a_host_that_rolled_back_is_still_evidence(bench):
    for host in "ab":
        bench.gemm(100, 5, host=host)
        bench.gemm(70, 3, host=host, stack="b")
    bench.gemm(100, 3, host="b")
    [finding] = bench.findings()
    assert (finding.attribution.same_build_affected, finding.attribution.other_builds) == (1, 0)


@sqlite_only
def test_a_finding_ends_when_its_series_is_no_longer_run(bench, store):
    bench.gemm(100, 5)
    bench.gemm(70, 3)
    store.live(31 * 86400, bench.host_epochs["halo"])
    bench.run(timing(GEMM, 70, definition="v2"))
    assert bench.findings() == []


@sqlite_only
def test_a_disturbed_rerun_is_tried_again_but_not_for_ever(bench, store):
    bench.gemm(100, 5)
    bench.gemm(70)
    for _ in range(3):
        assert len(bench.reruns()) == 1
        store.run(bench.host_epochs["halo"], timing(GEMM, 70, "disturbed"))
    assert bench.reruns() == []


def test_a_failure_is_shared_only_if_most_of_its_build_has_each_failing_case(bench, store):
    def shared():
        return {each.place[0]: each.shared for each in store.read(fleet.failures)}

    bench.run(case("probe/x", "fail"), case("probe/y"), host="a", stack=BOARD)
    bench.run(case("probe/x"), host="older", stack={**BOARD, "kernel": "6.1"})
    assert shared() == {"a": False}
    other_board = {**BOARD, "board": "other"}
    bench.run(case("probe/x", "fail"), case("probe/y", "fail"), host="b", stack=other_board)
    assert shared() == {"a": True, "b": False}
    bench.run(case("probe/x"), host="c", stack=BOARD)
    assert shared() == {"a": False, "b": False}


def test_the_status_gives_the_figure_of_the_slowest_host_and_names_it(bench, store, capsys):
    for host, speed in {"a": 80, "b": 50, "c": 70}.items():
        bench.gemm(100, 5, host=host)
        bench.gemm(speed, 3, host=host, stack="b")
    status = store.read(health.status, GetStatusRequest())
    [group] = [
        each for each in status.groups if each.reason.cause.startswith("it is slower than it")
    ]
    assert (group.hosts, group.worst_host) == (["a", "b", "c"], "b")
    assert group.reason.change == pytest.approx(-0.5)
    assert " --host b " in group.reason.command
    print_status(status, verbose=True)
    assert f"worst on b: 50 % slower in {GEMM}" in capsys.readouterr().out
