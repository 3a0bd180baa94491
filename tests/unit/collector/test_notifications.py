"""What is told, and when, on a clock that the tests move."""

from datetime import timedelta

import pytest
from sqlalchemy import delete, select, update

from apufleet.printing import receivers as printing
from apufleet.v1.agent_pb2 import EventBatch
from apufleet.v1.finding_pb2 import (
    AcceptFindingRequest,
    AcknowledgeFindingRequest,
    ListFindingsRequest,
)
from apufleet.v1.fleet_pb2 import CordonHostsRequest, CreateKnownIssueRequest
from apufleet.v1.host_pb2 import Runtime
from apufleet_collector.db.schema import hosts, outbox
from apufleet_collector.findings import known_failures, triage
from apufleet_collector.hosts import cordons, kernel_events
from apufleet_collector.maintenance import retention
from apufleet_collector.notify import grouping, troubles
from apufleet_collector.notify import outbox as queue
from apufleet_collector.notify.receivers import PARTLY, Message
from apufleet_collector.notify.tracking import Tracker
from apufleet_collector.notify.troubles import Trouble
from tests.support.health_model import Host, result
from tests.support.histories import counts
from tests.support.scripted_agent import fingerprint, schedule, timing

MINUTE, HOUR, DAY = 60, 3600, 86400
SUM = "numerics/sum"
WRONG = {SUM: "fail"}
sqlite_only = pytest.mark.parametrize("database_url", ["sqlite"], indirect=True)


class Reader:
    """Does a collector's rounds, and reads the messages that they make."""

    def __init__(self, store):
        self.store, self.away = store, []
        store.write(queue.register, ["json"], None)
        self.restart()

    def restart(self):
        self.tracker = Tracker("https://fleet", timedelta(minutes=15), self.store.now)

    def look(self, *, sweep=True):
        with self.store.database.writing() as db:
            present = update(hosts).where(hosts.c.name.not_in(self.away))
            db.execute(present, {"last_seen_at": self.store.now})
            changed = self.tracker.with_news(db)
        changed += self.store.read(self.tracker.changed) if sweep else []
        if changed:
            self.store.write(self.tracker.update, changed)
        self.store.write(self.tracker.tell)

    def after(self, *pauses, sweep=True):
        """The titles of the messages so far, and of those after each pause, by default of 10 s."""
        self.look(sweep=sweep)
        for seconds in pauses or [10]:
            self.store.wait(seconds)
            self.look(sweep=sweep)
        with self.store.database.writing() as db:
            rows = db.execute(select(outbox).order_by(outbox.c.id)).all()
            db.execute(delete(outbox))
        if rows:
            self.body, self.tone = rows[-1].body, rows[-1].tone
        return [row.title for row in rows]


@pytest.fixture
def reader(store):
    return Reader(store)


def healthy(store, *names):
    made = [Host(store, name) for name in names]
    for each in made:
        each.run()
    return made


@pytest.fixture
def host(store, reader):
    return healthy(store, "halo")[0]


def finding_id(store):
    return store.read(triage.page, ListFindingsRequest()).findings[0].id


def reset(host, sequence=1, age=0):
    event = {"kind": "reset", "boot_id": "b", "sequence": sequence, "message": "GPU reset begin!"}
    batch = EventBatch(events=[{"event": event, "age": {"seconds": age}}])
    host.store.write(kernel_events.store, host.epoch.host_id, batch.events)


def gemm(host, speed, times):
    for _ in range(times):
        host.end(host.start("matmul"), timing("matmul/square", speed))


def test_a_failure_is_told_once_with_its_change_and_so_is_its_end(store, reader, host):
    assert reader.after() == []
    host.connect("b")
    host.run(fates={SUM: "fail", "probe/kernel": "fail"})
    assert reader.after(2, sweep=False) == ["halo is failing numerics, probe"]
    found = finding_id(store)
    assert reader.body.splitlines() == [
        "What: numerics/sum and 1 more case used to pass and now fail in runtime default: wrong",
        "Changed: kernel kernel-a -> kernel-b",
        f"To do: Undo that change, and test again. Details: apufleet findings show {found}",
        f"https://fleet/findings/{found}",
    ]
    for _ in range(3):
        host.run(fates={SUM: "fail", "probe/kernel": "fail"})
        assert reader.after(10, DAY) == []
    host.run()
    assert reader.after(2, sweep=False) == ["halo is no longer failing numerics, probe"]
    assert ("it passes again" in reader.body, "Now: healthy" in reader.body) == (True, True)
    assert reader.after(2 * DAY) == []
    assert [counts(store.database)[name] for name in ("news", "troubles")] == [0, 0]


@sqlite_only
def test_a_failure_that_ends_while_no_collector_looks_is_still_told(reader, host):
    host.run(fates=WRONG)
    host.run()
    assert reader.after() == ["halo is no longer failing numerics"]
    assert "numerics/sum in runtime default: it passes again, after 2 s" in reader.body


@sqlite_only
@pytest.mark.parametrize("how", ["known issue", "case removed", "runtime removed"])
def test_every_way_to_stop_failing_is_told_and_not_called_a_pass(store, reader, host, how):
    host.run(fates=WRONG)
    assert reader.after() == ["halo is failing numerics"]
    if how == "runtime removed":
        store.write(triage.accept, AcceptFindingRequest(id=finding_id(store)))
    assert reader.after() == []
    if how == "known issue":
        issue = CreateKnownIssueRequest(cases=[SUM], reason="upstream", host="halo")
        store.write(known_failures.create, issue)
    elif how == "case removed":
        host.end(host.start("numerics"), result("numerics/add"))
    else:
        host.connect("a", runtime="another")
    assert reader.after() == ["halo is no longer failing numerics"]
    assert "passes" not in reader.body
    assert ("Now: untested" in reader.body) == (how == "runtime removed")


@sqlite_only
def test_the_end_of_one_failure_says_that_another_stands(reader, host):
    host.run(fates={SUM: "fail", "probe/kernel": "fail"})
    reader.after()
    host.run(fates=WRONG)
    assert reader.after() == ["halo is no longer failing probe"]
    assert ("Now: failing: numerics fails" in reader.body, reader.tone) == (True, "info")


@sqlite_only
def test_a_failure_in_an_experiment_does_not_call_the_host_failing(reader, host):
    for fates, told in (({}, []), (WRONG, ["halo has a new failure in numerics"])):
        host.run("numerics", fates, env={"HSA_ENABLE_SDMA": "0"})
        assert reader.after() == told
    host.run("numerics", env={"HSA_ENABLE_SDMA": "0"})
    assert reader.after() == ["halo has recovered in numerics"]


@sqlite_only
def test_a_reset_with_its_fault_and_its_failure_is_one_message(reader, host):
    reset(host)
    assert reader.after(3) == []
    host.run(fates=WRONG)
    host.wedge()
    host.say()
    assert reader.after(10, MINUTE) == ["halo is failing: the GPU has not recovered from a fault"]
    assert "Also: halo is failing numerics\nAlso: halo had a GPU reset" in reader.body


@sqlite_only
def test_a_fault_is_news_at_once_and_ends_with_a_reboot(store, reader, host):
    host.wedge()
    host.say()
    assert reader.after(sweep=False) == ["halo is failing: the GPU has not recovered from a fault"]
    host.say()
    assert counts(store.database)["news"] == 0
    host.connect("a", problem="there is no GPU")
    assert reader.after(HOUR) == []
    host.connect("a")
    store.see(host.epoch, reasons=[])
    assert reader.after() == ["halo has recovered from a GPU fault"]


@sqlite_only
def test_resets_are_told_once_until_they_have_ceased(reader, host):
    reset(host, 1, age=5 * HOUR)
    assert reader.after() == []
    for sequence, told in ((2, 1), (2, 0), (3, 0), (4, 0)):
        reset(host, sequence)
        assert reader.after(10, 12 * HOUR) == ["halo had a GPU reset"] * told
    assert reader.after(2 * DAY) == []
    reset(host, 5)
    assert reader.after(sweep=False) == ["halo had a GPU reset"]
    assert "Changed" not in reader.body


def test_a_reset_that_a_wrong_clock_has_put_in_the_future_silences_no_other(store, reader, host):
    store.wait(365 * DAY)
    reset(host, 1)
    store.wait(-365 * DAY)
    assert reader.after() == []
    reset(host, 2)
    assert reader.after() == ["halo had a GPU reset"]


def test_a_reset_after_an_update_is_told_again_with_that_update(store, reader, host):
    reset(host, 1)
    assert reader.after(10, HOUR) == ["halo had a GPU reset"]
    host.connect("b")
    assert reader.after(HOUR) == []
    for sequence, told in ((2, 1), (3, 0)):
        reset(host, sequence)
        assert reader.after() == ["halo had a GPU reset"] * told
    assert "Changed 1h ago: kernel kernel-a -> kernel-b" in reader.body


@sqlite_only
def test_a_finding_that_grows_by_another_check_is_not_told_again(reader, host):
    host.run(fates={"probe/kernel": "fail"})
    assert reader.after() == ["halo is failing probe"]
    host.run(fates={SUM: "fail", "probe/kernel": "fail"})
    assert reader.after(10, DAY) == []


@sqlite_only
def test_a_failure_waits_for_hosts_that_are_still_at_work_but_not_for_long(store, reader):
    first, second, third = healthy(store, *"abc")
    offers = [each.start("numerics") for each in (first, second, third)]
    for each, offer in zip((first, second), offers, strict=False):
        each.end(offer, result(SUM, "fail"))
        assert reader.after(50) == []
    assert reader.after(30) == ["2 hosts are failing numerics"]


@sqlite_only
@pytest.mark.parametrize("answer", ["acknowledge", "accept"])
def test_a_slowdown_and_the_answers_to_it(store, reader, host, answer):
    gemm(host, 30e12, 6)
    host.connect("b")
    host.run()
    gemm(host, 20e12, 3)
    if answer == "acknowledge":
        store.write(triage.acknowledge, AcknowledgeFindingRequest(id=finding_id(store)))
        assert reader.after() == []
    else:
        assert reader.after() == ["halo is slower in matmul"]
        assert "33 % slower in matmul/square" in reader.body
        assert "30 TFLOP/s -> 20 TFLOP/s\nChanged: kernel kernel-a -> kernel-b" in reader.body
    if answer == "accept":
        store.write(triage.accept, AcceptFindingRequest(id=finding_id(store)))
        assert reader.after() == []
    else:
        gemm(host, 30e12, 3)
        assert reader.after() == ["halo is no longer slower in matmul"]


@sqlite_only
@pytest.mark.parametrize(("pause", "ends_well"), [(30, False), (DAY, True)])
def test_a_flapping_host_is_damped_and_its_last_state_is_told(reader, host, pause, ends_well):
    told = []
    for fates in [WRONG, {}] * 3 + [WRONG] * (not ends_well):
        host.run(fates=fates)
        told += reader.after(10, pause)
        assert not fates or told[-1] == "halo is failing numerics"
    begun, ended = "halo is failing numerics", "halo is no longer failing numerics"
    assert (told, "comes and goes" in reader.body) == ([begun, ended, begun], True)
    assert reader.after(2 * DAY) == [ended] * ends_well


@sqlite_only
def test_hosts_that_fail_through_a_night_are_one_message_and_a_summing_up(store, reader):
    fleet, told = healthy(store, *"abcde"), []
    for each in fleet:
        each.connect("new")
        each.run(fates=WRONG)
        told += reader.after(10, HOUR)
    assert (told, "summed up within 12 hours" in reader.body) == (["a is failing numerics"], True)
    assert reader.after(8 * HOUR) == ["4 hosts are failing numerics"]
    assert "Hosts: b, c, d, e\n" in reader.body
    for each in fleet:
        each.run(fates=WRONG)
    assert reader.after(DAY) == []
    told = []
    for each in fleet:
        each.run()
        told += reader.after(10, HOUR)
    assert told == ["a is no longer failing numerics", "4 hosts are no longer failing numerics"]


@sqlite_only
def test_another_cause_is_not_held_back_by_the_first(store, reader):
    first, second, third = healthy(store, *"abc")
    for each, stack, fates in (
        (first, "new", WRONG),
        (second, "newer", WRONG),
        (third, "a", {"numerics/add": "fail"}),
    ):
        each.connect(stack)
        each.run(fates=fates)
        assert reader.after() == [f"{each.name} is failing numerics"]


@sqlite_only
def test_a_host_that_stays_offline_unless_that_is_expected(store, reader):
    healthy(store, "a", "b", "mended", "retired", "present")
    store.connect("laptop", labels={"sleeps": "true"})
    store.write(cordons.change, CordonHostsRequest(hosts={"names": ["mended"]}, cordoned=True))
    reader.look()
    reader.away = ["a", "b", "mended", "retired", "laptop"]
    assert reader.after(14 * MINUTE) == []
    assert reader.after(MINUTE, 45, HOUR) == ["3 hosts are offline"]
    while not store.write(retention.remove_some, "retired"):
        pass
    reader.away = []
    assert reader.after() == ["2 hosts are back online"]


@sqlite_only
def test_an_outage_of_the_collector_blames_no_host(store, reader):
    healthy(store, "a", "gone")
    reader.away = ["a", "gone"]
    assert reader.after(15 * MINUTE) == []
    store.wait(DAY)
    reader.restart()
    assert reader.after(MINUTE) == []
    reader.away = ["gone"]
    assert reader.after(15 * MINUTE, 45) == ["gone is offline"]


@sqlite_only
def test_a_host_that_stays_stale_or_untested(reader, host):
    assert reader.after(8 * DAY + 1, 14 * MINUTE) == []
    assert reader.after(MINUTE) == ["halo is stale"]
    host.connect("b")
    assert reader.after(2 * DAY) == []
    host.run()
    assert reader.after(10, 2 * DAY) == ["halo is no longer stale"]
    host.connect("c")
    assert reader.after(HOUR) == []
    host.connect("c", problem="libhip is missing")
    assert reader.after(15 * MINUTE) == ["halo is untested"]
    assert "runtime default cannot start: libhip is missing" in reader.body


@sqlite_only
def test_nothing_is_kept_without_a_receiver_and_turning_one_on_does_not_flood(store):
    for each in healthy(store, *"abc"):
        each.run(fates={"probe/kernel": "fail"})
        each.run()
        each.connect(f"stack-{each.name}")
        each.run(fates=WRONG)
        reset(each)
    assert counts(store.database)["news"] == 0
    store.wait(HOUR)
    reader = Reader(store)
    assert (len(reader.after(10, HOUR)), reader.body.count("Also: ")) == (1, 2)
    store.write(queue.register, [], store.now)
    assert not any(counts(store.database)[name] for name in ("receivers", "troubles", "outbox"))


def simulate(store, arrivals, **fields):
    """The hosts of each message, for troubles that come at these seconds with these causes."""
    known, sent, start = {}, [], store.now
    moments = sorted({at + wait for at, _ in arrivals for wait in (0, 10)} | {DAY})
    for moment in moments:
        now = start + timedelta(seconds=moment)
        for host_id, (at, cause) in enumerate(arrivals):
            if at == moment:
                named = (host_id, "s", troubles.FAILING, "rocm", "numerics", cause)
                own = {"certain": True, "detail": "", "weight": 0, "finding_id": None, **fields}
                due = now + timedelta(seconds=10)
                known[host_id] = Trouble(*named, **own, began_at=now, due_at=due)
        for groups in grouping.plan(list(known.values()), set(), start, now).messages:
            sent.append(sum(len(group.hosts) for group in groups))
            known |= {it.host_id: troubles.told(it, now) for g in groups for it in g.troubles}
    return sent


@sqlite_only
def test_a_thousand_hosts_never_make_a_flood(store):
    assert simulate(store, [(host // 10, "update") for host in range(1000)]) == [1000]
    night = [(host // 20 * 600, "update") for host in range(1000)]
    assert simulate(store, night) == [20, 980]
    assert simulate(store, night, certain=False) == [20, 20, 20, 940]
    assert simulate(store, [(0, f"own {host}") for host in range(1000)]) == [1000]
    trickle = simulate(store, [(host * 30, f"own {host}") for host in range(100)])
    assert (len(trickle) <= 16, sum(trickle)) == (True, 100)


def test_a_queue_keeps_its_order_backs_off_and_is_bounded(store):
    def attempt(error):
        number, message = store.write(queue.claim, "json")
        assert store.write(queue.claim, "json") is None
        store.write(queue.settle, "json", number, error)
        return message

    def state():
        with store.database.reading() as db:
            return queue.states(db)[0]

    store.write(queue.register, ["json"], None)
    for number in range(52):
        store.write(queue.add, Message("info", str(number), "text"))
    for pause in (5, 10, 20, 40, 60, 60, 60, 60, 60):
        attempt("refused")
        store.wait(pause - 1)
        assert not store.read(queue.is_due, "json")
        store.wait(1)
    assert (state().waiting, state().dropped, state().error) == (50, 2, "refused")
    first = attempt("")
    assert (first.title, attempt("").title, state().error) == ("2", "3", "")
    assert "delayed" in first.body
    assert "2 earlier messages never reached you" in first.body

    # The collector that has claimed it dies.
    store.write(queue.claim, "json")
    store.wait(30)
    assert attempt("").title == "4"
    store.wait(4 * DAY)
    attempt("refused")
    store.wait(5)
    assert (attempt("").title, state().waiting) == ("51", 0)


@sqlite_only
def test_no_one_message_holds_up_a_queue(store):
    def attempt(error):
        store.wait(MINUTE)
        number, message = store.write(queue.claim, "json")
        store.write(queue.settle, "json", number, error)
        return message.title

    def failures():
        with store.database.reading() as db:
            return printing.failures(queue.states(db))

    store.write(queue.register, ["json"], None)
    for title in "abc":
        store.write(queue.add, Message("info", title, "text"))
    assert "".join(attempt("it answers with HTTP status 400") for _ in range(8)) == "aaaaabcc"
    assert (attempt(PARTLY), store.read(queue.is_due, "json")) == ("c", False)
    assert failures()[0].endswith(PARTLY)
    with store.database.writing() as db:
        queue.forget_errors(db, ["json"])
    assert failures() == []


@sqlite_only
def test_a_bad_update_is_told_of_a_host_that_once_flapped(store, reader):
    (host,) = healthy(store, "halo")
    for speed, runs in ((100, 6), (90, 4), (100, 4), (90, 4)):
        gemm(host, speed, runs)
        reader.after()
    store.wait(5 * DAY)
    host.connect("b")
    host.run()
    gemm(host, 10, 5)
    assert len(reader.after()) == 1
    assert "kernel-a -> kernel-b" in reader.body


@sqlite_only
def test_a_runtime_that_is_missing_during_a_rebuild_is_not_told(store, reader):
    (host,) = healthy(store, "halo")
    reader.after(HOUR)
    host.connect("a", problem="llama-server is not there")
    assert reader.after(10, 2 * MINUTE) == []
    host.connect("b")
    assert reader.after(10, HOUR) == []


@sqlite_only
def test_a_lost_gpu_is_told_of_a_host_that_is_known_to_be_untested(store, reader):
    host = Host(store, "halo", device="gpu")
    host.run()
    host.connect("b")
    assert reader.after(10, DAY, MINUTE) == ["halo is untested"]
    host.device = "cpu"
    host.connect("c")
    assert reader.after(10, HOUR, DAY) == ["halo is untested"]
    assert "the GPU has gone" in reader.body


@sqlite_only
def test_a_reset_that_is_reported_late_is_not_put_down_to_a_later_update(store, reader):
    (host,) = healthy(store, "halo")
    reader.after(DAY)
    host.connect("b")
    host.run()
    reset(host, 1, age=5 * HOUR)
    assert len(reader.after(15)) == 1
    assert "What: 5" in reader.body
    assert "Changed" not in reader.body


def test_a_trial_runtime_gets_no_scheduled_job_and_no_message(store, reader):
    trial = Runtime(name="next", device="cpu", fingerprint=fingerprint("b"), trial=True)
    host = Host(store, others=[trial])
    host.run()
    host.run(all_cases="fail", runtime="next")
    assert reader.after(60, 3600) == []
    store.apply(schedule(spec={"checks": ["quick"], "runtime": "all"}, cron="@hourly"))
    store.live(3600, host.epoch)
    assert [job.spec.runtime for job in store.jobs() if job.schedule] == ["default"]
