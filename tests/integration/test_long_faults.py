"""Faults that outlast the timeouts, against real daemons whose timeouts are short."""

import contextlib
import functools
import json
import os
import resource
import shutil
import sqlite3
import time

import msgspec
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from apufleet.v1 import job_pb2
from apufleet.v1.agent_pb2 import AttemptProgress, OfferReply
from apufleet.v1.result_pb2 import CONDITIONS_DISTURBED, VERDICT_FAIL, VERDICT_PASS
from apufleet_agent.health import state
from apufleet_agent.reports import harm
from apufleet_collector.db import migrations, urls
from apufleet_collector.db.database import Database
from apufleet_collector.maintenance import backups
from tests.chaos.proxy import Proxy
from tests.support import hurried
from tests.support.databases import running_postgres
from tests.support.light_runtime import LightPython, write_config
from tests.support.processes import stat, stopped
from tests.support.scripted_agent import case, report, schedule
from tests.support.waiting import wait_for

YEAR = 365 * 86400
GATED = "before('mm', wait_for_gate)"
ONE_CASE = {"params": {"sizes": "8", "dtypes": "fp32", "steps": "1"}, "hosts": "a", "now": True}


@pytest.mark.parametrize("who", ["agent", "both", "worker"])
def test_time_in_which_a_process_was_stopped_is_no_hang(fleet, tmp_path, who):
    python, collector = LightPython(tmp_path / "stack", GATED), fleet.collector()
    agent = fleet.agent("a", collector, python=python)
    with collector.client() as client:
        [job] = client.submit("matmul", timeout=6, **ONE_CASE)
        worker = wait_for(python.reached, "the gate")
        pids = {"agent": [agent.process.pid], "worker": [worker, int(stat(worker)[1])]}
        with stopped(*pids.get(who, pids["agent"] + pids["worker"])):
            python.open_gate()
            # The stall limit is 3 s.
            time.sleep(4)
        job = client.wait(job, timeout=60)
    assert job.verdict == VERDICT_PASS
    if who == "worker":
        assert "stopped or froze" in job.attempts[0].reason
    else:
        assert (len(job.attempts), job.cases[0].conditions) == (1, CONDITIONS_DISTURBED)


def test_nor_is_it_a_hang_at_exit(fleet, tmp_path):
    python = LightPython(tmp_path / "stack", "import atexit; atexit.register(wait_for_gate)")
    collector = fleet.collector()
    agent = fleet.agent("a", collector, python=python)
    with collector.client() as client:
        [job] = client.submit("matmul", timeout=6, **ONE_CASE)
        worker = wait_for(python.reached, "its exit")
        with stopped(agent.process.pid, worker):
            # It has 5 s to exit.
            time.sleep(5.5)
        time.sleep(0.5)
        python.open_gate()
        assert client.wait(job, timeout=60).verdict == VERDICT_PASS


def test_a_real_hang_is_found_however_often_the_agent_is_paused(fleet, tmp_path):
    python, collector = LightPython(tmp_path / "stack", "before('mm', hang)"), fleet.collector()
    agent = fleet.agent("a", collector, python=python)
    with collector.client() as client:
        [job] = client.submit("matmul", timeout=4, **ONE_CASE)
        wait_for(python.reached, "the hang")

        def ended():
            with stopped(agent.process.pid):
                time.sleep(0.7)
            time.sleep(0.7)
            return client.job(job).state == job_pb2.JOB_STATE_FINISHED

        wait_for(ended, "the verdict")
        job = client.job(job)
    assert (job.verdict, job.cases[0].message[:4], len(job.attempts)) == (VERDICT_FAIL, "hung", 1)


def test_a_job_that_ran_after_a_backup_runs_again_after_the_restore(fleet, light, tmp_path):
    collector = fleet.collector()
    agent = fleet.agent("a", collector, python=light)
    url = urls.sqlite(collector.state_dir / "collector.db")
    with collector.client() as client:
        agent.stop()
        [job] = client.submit("matmul", **ONE_CASE)
        backups.back_up(url, tmp_path / "backup.db")
        agent.start()
        assert client.wait(job, timeout=60).verdict == VERDICT_PASS
        wait_for(lambda: not list((agent.state_dir / "spool").iterdir()), "the acknowledgement")
    collector.stop()
    for path in collector.state_dir.glob("collector.db*"):
        path.unlink()
    backups.restore(tmp_path / "backup.db", url)
    collector.start()
    with collector.client() as client:
        [urgent] = client.submit("matmul", **ONE_CASE)
        ended = client.wait([job.id, urgent.id], timeout=60)
        assert [each.verdict for each in ended] == [VERDICT_PASS] * 2


def test_a_file_that_a_read_only_disk_cut_short_is_no_crash_after_a_reboot(fleet, tmp_path):
    python, collector = LightPython(tmp_path / "stack", GATED), fleet.collector()
    agent = fleet.agent("a", collector, python=python)
    with collector.client() as client:
        [job] = client.submit("matmul", **ONE_CASE)
        wait_for(python.reached, "the gate")
        [file] = (agent.state_dir / "spool").iterdir()
        first, *rest = map(json.loads, file.read_text().split("\n")[1:])
        python.open_gate()
        assert client.wait(job, timeout=60).verdict == VERDICT_PASS
    agent.stop()
    file.write_text("\n".join(map(json.dumps, [first | {"boot_id": "an earlier one"}, *rest])))
    saved = state.load(agent.state_dir)
    state.save(agent.state_dir, msgspec.structs.replace(saved, counted=()))
    agent.start()
    wait_for(lambda: not file.exists(), "the acknowledgement")
    agent.stop()
    saved = state.load(agent.state_dir)
    assert harm.POWER_LOSS.encode() not in saved.record + saved.unrecorded


def test_an_agent_that_accepts_from_memory_and_runs_nothing_gets_a_new_attempt(fleet, script):
    """As one of 0.1.0 does after a restore."""
    collector = fleet.collector()
    agent = script.agent(collector, "a")
    script.operator(collector).submit()
    for _ in range(10):
        agent.send(offer_reply=OfferReply(key=agent.expect("offer").key, accepted=True))
        agent.status()
    key = agent.accept().key
    assert key.number == 11
    # One that has begun and then denies it must list its attempts again.
    agent.status()
    agent.status()
    assert "is not running it" in agent.ending().details()


@pytest.mark.parametrize("change", ["outcome = NULL", "outcome = 'lost'"])
def test_a_database_that_changes_under_a_stream_is_settled(fleet, script, change):
    collector = fleet.collector()
    agent = script.agent(collector, "a")
    script.operator(collector).submit()
    key = agent.accept().key
    if "NULL" in change:
        agent.report(key, case("probe/a"))
    agent.sync()
    with contextlib.closing(sqlite3.connect(collector.state_dir / "collector.db")) as db, db:
        db.execute(f"UPDATE attempts SET {change}")
    assert "differ on what is running" in agent.ending().details()


def test_a_start_with_the_clock_a_year_ahead_leaves_nothing_stuck(fleet, light, tmp_path):
    (home := tmp_path / "collector").mkdir()
    hurried.set_clock(home, YEAR)
    collector = fleet.collector(secure=True, hurry=True)
    agent = fleet.agent("a", collector, python=light)
    offset = lambda: state.load(agent.state_dir).clock_offset  # noqa: E731
    wait_for(lambda: offset() > YEAR / 2, "the agent to take the collector's time")
    with collector.client() as client:
        client.apply_schedules([schedule(every={"seconds": 2}, labels={"no": "host"})])
        wait_for(lambda: next(client.schedules()).last_time.seconds > time.time() + YEAR / 2)
        hurried.set_clock(home, 0)
        ticks = set()
        wait_for(lambda: ticks.add(next(client.schedules()).last_time.seconds) or len(ticks) > 3)
        assert abs(next(client.schedules()).last_time.seconds - time.time()) < 60
    wait_for(lambda: abs(offset()) < 60, "the agent to follow")
    # Its certificate has been issued anew.
    assert collector.get("/healthz")[0] == 200
    assert "a clock has gone back" in collector.log


def test_the_page_outlives_a_new_certificate_that_cannot_be_loaded_at_first(fleet, tmp_path):
    collector = fleet.collector(secure=True, hurry=True)
    limit = functools.partial(resource.prlimit, collector.process.pid, resource.RLIMIT_FSIZE)
    limit((0, resource.RLIM_INFINITY))
    hurried.set_clock(tmp_path / "collector", -YEAR)
    wait_for(lambda: collector.get("/healthz")[0] == 503, "it to find that it cannot write")
    time.sleep(0.5)
    limit((resource.RLIM_INFINITY,) * 2)
    wait_for(lambda: collector.get("/healthz")[0] == 200, "it to recover")


def signs_of_life(collector, operator):
    serving = health_pb2_grpc.HealthStub(operator.channel).Check(health_pb2.HealthCheckRequest())
    return {
        serving.status == serving.SERVING,
        collector.get("/healthz")[0] == 200,
        "apufleet_database_up 1" in collector.metrics(),
    }


def test_a_database_that_takes_no_writes_is_down_and_its_hosts_stay_online(fleet, script, light):
    collector = fleet.collector(hurry=True)
    fleet.agent("a", collector, python=light)
    operator, pid = script.operator(collector), collector.process.pid
    assert signs_of_life(collector, operator) == {True}
    resource.prlimit(pid, resource.RLIMIT_FSIZE, (0, resource.RLIM_INFINITY))
    wait_for(lambda: signs_of_life(collector, operator) == {False}, "each sign to go")
    wait_for(lambda: operator.host("a").last_seen_at.seconds < time.time() - hurried.LONGEST)
    assert operator.host("a").online
    assert "may be out of date" in collector.cli("status").stdout
    assert "may be out of date" in collector.get("/")[1]
    resource.prlimit(pid, resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
    wait_for(lambda: signs_of_life(collector, operator) == {True}, "each sign to come back")


def test_a_host_whose_report_finds_no_room_stays_online(fleet, script):
    collector = fleet.collector(hurry=True)
    agent, operator = script.agent(collector, "a"), script.operator(collector)
    operator.submit()
    key = agent.accept().key
    # Room for small writes alone.
    with contextlib.closing(sqlite3.connect(collector.state_dir / "collector.db")) as db:
        db.execute("PRAGMA wal_checkpoint(TRUNCATE)")
    room = 900 << 10
    resource.prlimit(collector.process.pid, resource.RLIMIT_FSIZE, (room, resource.RLIM_INFINITY))
    noise = (case(f"probe/{n}", details={"noise": os.urandom(4000).hex()}) for n in range(400))
    agent.send(report=report(key, *noise))
    assert "cannot use the database" in agent.ending().details()
    wait_for(lambda: operator.host("a").last_seen_at.seconds < time.time() - hurried.LONGEST)
    assert signs_of_life(collector, operator) == {False}
    assert operator.host("a").online


def test_a_collector_that_lags_another_changes_no_times(postgres, fleet, light, tmp_path):
    url = postgres.new_database()
    right = fleet.collector("--db", url, name="right", hurry=True)
    fleet.agent("a", right, python=light)
    (home := tmp_path / "lagging").mkdir()
    hurried.set_clock(home, -180)
    lagging = fleet.collector("--db", url, name="lagging", hurry=True)
    lagging.wait_for_log("ahead of this one's")
    with right.client() as client:
        seen = client.host("a").last_seen_at.seconds
        wait_for(lambda: client.host("a").last_seen_at.seconds > seen + 3)
    assert "brought back" not in lagging.log


@pytest.fixture
def own_postgres():
    with running_postgres() as server:
        yield server


def test_a_frozen_postgresql_is_down_and_does_not_hold_up_sigterm(own_postgres, fleet, script):
    collector = fleet.collector("--db", own_postgres.new_database(), hurry=True)
    operator = script.operator(collector)
    with own_postgres.frozen():
        collector.wait_for_log("has not answered")
        assert signs_of_life(collector, operator) == {False}
        assert "does not answer" in collector.cli("hosts").stderr
    wait_for(lambda: signs_of_life(collector, operator) == {True}, "it to recover")
    assert collector.cli("hosts").returncode == 0
    with own_postgres.frozen():
        assert collector.stop() == 0
    assert "Traceback" not in collector.log


@pytest.mark.slow
def test_nor_does_one_that_keeps_a_starting_collector_waiting(postgres, fleet):
    collector = fleet.collector("--db", url := postgres.new_database(), hurry=True)
    assert collector.stop() == 0
    with contextlib.closing(Database(urls.parse(url))) as database, database.writing() as db:
        db.exec_driver_sql(f"LOCK TABLE {migrations.VERSION_TABLE}")
        collector.launch()
        waiting = "SELECT count(*) FROM pg_locks WHERE NOT granted AND relation = '{}'::regclass"
        wait_for(lambda: db.exec_driver_sql(waiting.format(migrations.VERSION_TABLE)).scalar())
        assert collector.stop() == 0


def test_of_two_clones_the_first_is_kept_and_the_operator_is_told(fleet, light, tmp_path):
    collector = fleet.collector(secure=True, hurry=True)
    first = fleet.agent("a", collector, python=light)
    ignored = shutil.ignore_patterns("*.sock")
    shutil.copytree(first.state_dir, tmp_path / "clone/state", ignore=ignored)
    access = ["--name", "a", "--collector", collector.address]
    clone = fleet.agent("clone", None, *access, python=light)
    clone.wait_for_log("is a clone of that one")
    with collector.client() as client:
        wait_for(lambda: "a second machine has this name" in collector.cli("status").stdout)
        [job] = client.submit("matmul", **ONE_CASE)
        assert len(client.wait(job, timeout=60).attempts) == 1
        assert 'kind="shared_name"' in collector.metrics()
        assert first.log.count("connected to") == 1
        assert "running job" not in clone.log
        first.stop()
        clone.wait_for_log("connected to the collector")


LARGE = """
import random
from apufleet_checks.cases import Case

def cases(plan):
    def run(trial):
        trial.details["noise"] = random.randbytes(4000).hex()
    return [Case(str(number), run) for number in range(100)]
"""


@pytest.mark.slow
def test_a_report_arrives_over_a_link_that_takes_longer_than_any_timeout(fleet, tmp_path):
    collector = fleet.collector(hurry=True)
    with (
        contextlib.closing(Proxy(collector.address, 400_000)) as link,
        collector.client() as client,
    ):
        options = ["--config", write_config(tmp_path, LARGE), "--collector", link.address]
        agent = fleet.agent("a", None, *options, "--insecure", python=None)
        agent.wait_for_log("connected to")
        [job] = client.submit("site", hosts="a", now=True)
        agent.wait_for_log("completed after 100 cases")
        began = time.monotonic()
        job = client.wait(job, timeout=60)
    assert time.monotonic() - began > hurried.LONGEST
    assert (job.tally.passed, len(job.attempts)) == (100, 1)
    assert agent.log.count("connected to") == 1


@pytest.mark.slow
def test_a_whole_report_does_too_from_an_agent_of_the_first_release(fleet, script):
    collector = fleet.collector(hurry=True)
    operator = script.operator(collector)
    with contextlib.closing(Proxy(collector.address, 400_000)) as link:
        collector.address = link.address
        agent = script.agent(collector, "a")
        [job] = operator.submit()
        key = agent.accept().key
        agent.send(progress=AttemptProgress(key=key, progress={"tally": {"failed": 100}}))
        cases = [case(f"probe/{n}", "fail", details={"traceback": "x" * 4000}) for n in range(100)]
        assert not agent.report(key, *cases).refusal
    assert operator.job(job.id).tally.failed == 100
