"""A real agent, collector and worker on a built host: waiting, starting, yielding and resuming."""

import signal
import subprocess
import sys

import pytest

from apufleet.v1 import host_pb2, job_pb2, result_pb2
from apufleet.v1.result_pb2 import VERDICT_FAIL, VERDICT_PASS, VERDICT_WARN
from apufleet_agent.idleness.observer import Observer
from apufleet_agent.idleness.ownership import Ownership
from apufleet_agent.runtimes.worker import TOKEN
from apufleet_agent.simulation import GIB, SimulatedHost
from apufleet_agent.telemetry.sampler import Sampler
from tests.support.crowding import BROWSER, CASES, NEWCOMER, PARAMS, Crowded
from tests.support.engine import Engine
from tests.support.fleet import run
from tests.support.processes import is_running
from tests.support.scrapes import Scrape
from tests.support.waiting import wait_for


@pytest.fixture
def crowd(fleet, tmp_path):
    made = []
    yield lambda **options: made.append(Crowded(fleet, tmp_path, **options)) or made[-1]
    for each in made:
        each.close()


def conditions(job):
    return {result_pb2.Conditions.Name(case.conditions) for case in job.cases}


def test_a_job_waits_and_says_why_and_starts_when_the_host_is_free(crowd):
    it = crowd()
    it.host.gpu.set_load(busy=97, celsius=78, watts=118, megahertz=2850)
    reason = "llama-server is using the GPU"
    wait_for(lambda: it.client.host("a").state_reason == reason, "the busy state")
    job = it.submit()
    assert reason in it.client.job(job).reason
    assert f"busy: {reason}" in it.collector.cli("hosts").stdout
    assert Scrape(it.agent.metrics()).value("apufleet_host_state", state="busy") == 1
    status = ("apufleet-agent", "status", "--root", it.host.root, "--state-dir", it.agent.state_dir)
    wait_for(lambda: f"busy: {reason}" in run(*status).stdout, "status to agree")
    assert not it.client.job(job).attempts
    it.host.gpu.set_load(busy=0, celsius=50, watts=9, megahertz=600)
    it.at_gate()
    job = it.finish(job)
    assert (job.verdict, conditions(job)) == (VERDICT_PASS, {"CONDITIONS_RESIDENT"})
    assert job.attempts[0].host_state == host_pb2.HOST_STATE_RESIDENT


def test_it_yields_on_each_signal_alone_and_resumes(crowd):
    it = crowd()
    job = it.submit()
    signals = it.signals()
    for count, (name, (showing, reason)) in enumerate(signals.items(), start=1):
        worker = it.at_gate()
        with showing:
            wait_for(lambda: len(it.yields(job)) == count, f"a yield on {name}")  # noqa: B023
            assert reason in it.yields(job)[-1], name
            assert not is_running(worker)
    job = it.finish(job)
    assert job.verdict == VERDICT_PASS
    last = job.attempts[-1].number
    assert [(case.id, case.attempt) for case in job.cases[1:]] == [(id, last) for id in CASES[1:]]
    assert job.cases[0].attempt == job.attempts[0].number


def test_a_suite_completes_beside_a_ticking_compositor_and_browser(crowd):
    it = crowd(resident=False, probe=False, real_torch=True)

    def tick(seconds):
        it.host.add_process(NEWCOMER, "kwin_wayland", gtt=GIB // 4, gfx=90 + seconds * 0.03)
        it.host.add_process(BROWSER, "firefox", gtt=GIB, gfx=9 + seconds * 0.08, compute=0.1)
        it.host.set_cpu_ticks(busy=round(seconds * 80), idle=round(seconds * 3120))

    it.python.open_gate()
    tick(0)
    with it.meanwhile(tick):
        (job,) = it.client.wait(it.client.submit(["quick"], hosts=["a"]), timeout=150)
    assert [attempt.outcome for attempt in job.attempts] == [job_pb2.ATTEMPT_OUTCOME_COMPLETED]
    assert job.attempts[0].host_state == host_pb2.HOST_STATE_IDLE
    assert job.tally.passed > 50


def test_beside_an_unwatched_rocm_client_it_works_in_slices_and_marks_its_timings(crowd):
    it = crowd(probe=False, idle='slice = "0"')
    job = it.finish(it.submit())
    assert it.yields(job) == ["pausing to see whether llama-server is at work"]
    assert (job.verdict, conditions(job)) == (VERDICT_PASS, {"CONDITIONS_UNWATCHED"})


def test_now_ignores_load_and_marks_its_timings_but_respects_a_hold(crowd):
    it = crowd()
    it.service.requests = 1
    wait_for(lambda: it.client.host("a").state == host_pb2.HOST_STATE_BUSY, "the busy state")
    job = it.submit(now=True)
    worker = it.at_gate()
    it.hold("ci", "--for", "1h")
    assert not is_running(worker)
    wait_for(lambda: "holds it for ci" in it.client.job(job).reason, "the reason")
    wait_for(lambda: it.client.host("a").state == host_pb2.HOST_STATE_HELD, "the held state")
    it.hold("--release", "ci")
    job = it.finish(job)
    assert (len(it.yields(job)), job.verdict) == (1, VERDICT_PASS)
    assert conditions(job) == {"CONDITIONS_DISTURBED"}


@pytest.mark.parametrize("when", ["during", "just after"])
def test_a_gpu_reset_ends_the_job_and_quarantines_the_case(crowd, when):
    it = crowd(resident=False, probe=False)
    if when == "just after":
        it.agent.stop()
        (config := it.agent.state_dir / "slow.toml").write_text('idle.aftermath = "100s"')
        it.agent.start("--config", config)
    job = it.submit()
    worker = it.at_gate()
    if when == "just after":
        it.python.open_gate()
        wait_for(lambda: not is_running(worker), "the worker to end")
    it.host.log(3600, "GPU reset begin!")
    job = it.client.wait(job, timeout=60)
    blamed = CASES[1 if when == "during" else 2]
    assert (job.verdict, job.attempts[0].harm.case_id) == (VERDICT_FAIL, blamed)
    assert f"the GPU was reset {when} {blamed}" in job.reason
    assert not is_running(worker)

    def verdict():
        return {case.id: case.verdict for case in it.finish(it.submit(now=True)).cases}[blamed]

    assert verdict() == VERDICT_WARN
    (quarantine,) = it.client.quarantines()
    it.client.clear_quarantine(quarantine.id)
    assert verdict() == VERDICT_PASS


def test_a_cordon_stops_scheduled_work_only(crowd):
    it = crowd(resident=False, probe=False)
    options = [f"--param={key}={value}" for key, value in PARAMS.items()]
    assert (
        it.collector.cli("schedules", "add", "s", "matmul", "--every", "30d", *options).returncode
        == 0
    )
    assert it.collector.cli("schedules", "run", "s").returncode == 0
    worker = it.at_gate()
    (scheduled,) = it.client.jobs()
    assert it.collector.cli("cordon", "a", "--reason", "upgrade").returncode == 0
    wait_for(lambda: it.yields(scheduled) == ["cordoned: upgrade"], "a yield")
    assert not is_running(worker)
    assert Scrape(it.agent.metrics()).value("apufleet_host_state", state="held") == 1
    assert it.finish(it.submit()).verdict == VERDICT_PASS
    assert it.client.job(scheduled).state == job_pb2.JOB_STATE_QUEUED
    it.collector.cli("uncordon", "a")
    assert it.client.wait(scheduled, timeout=60).verdict == VERDICT_PASS


def test_an_upgrade_is_checked_with_no_restart_and_sighup_rereads_the_runtimes(crowd, tmp_path):
    it = crowd(resident=False, probe=False)
    add = ("schedules", "add", "s", "probe", "--case", "kernel", "--on-stack-change")
    assert it.collector.cli(*add).returncode == 0
    it.host.write("proc/sys/kernel/osrelease", "7.1.0")
    (job,) = it.client.wait(wait_for(lambda: list(it.client.jobs()), "a job"), timeout=60)
    assert job.attempts[0].fingerprint.components["kernel"] == "7.1.0"

    config = tmp_path / "agent.toml"
    good = config.read_text()
    config.write_text(good + "\n[runtimes.broken")
    it.agent.process.send_signal(signal.SIGHUP)
    it.agent.wait_for_log("keeping the old runtimes")
    config.write_text(f'{good}\n[runtimes.next]\npython = "{sys.executable}"')
    it.agent.process.send_signal(signal.SIGHUP)
    wait_for(lambda: [each.name for each in it.client.host("a").runtimes][1:] == ["next"], "it")


@pytest.mark.parametrize("contained", [False, True])
def test_a_workers_own_cpu_time_and_gpu_client_are_not_an_intruders(tmp_path, contained):
    spin = f"# {TOKEN}\nimport os, time\nprint(os.getpid(), flush=True)\n"
    spin += "while time.process_time() < 0.5: pass\nprint(flush=True)\ninput()"
    engine = Engine(tmp_path / "engine")
    engine.add_image("rocm", "sha256:1")
    prefix = [engine.path, "run", "--name", "box", "rocm"] if contained else []
    ownership = Ownership()
    ownership.update(True, [])
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([*prefix, sys.executable, "-c", spin], **pipes) as process:
        worker = int(process.stdout.readline())
        process.stdout.readline()
        ticks = ownership.update(True, [worker, 1])
        process.communicate("\n")
    assert (worker in ownership.pids, 1 in ownership.pids) == (True, False)
    assert ticks >= 45


def test_a_worker_that_kfd_still_lists_after_its_exit_is_no_intruder(tmp_path):
    host = SimulatedHost(tmp_path)
    observer = Observer(Sampler(tmp_path))
    observer.observe(own_job=True)
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as worker:
        for pid in (worker.pid, NEWCOMER):
            host.add_process(pid, "python", kfd=True)
        assert list(observer.observe(own_job=True).clients) == [NEWCOMER]
    for own_job in (True, True, False):
        assert list(observer.observe(own_job=own_job).clients) == [NEWCOMER]


def test_outside_the_hosts_pid_namespace_the_state_is_unknown(tmp_path, monkeypatch):
    SimulatedHost(tmp_path).write("proc/self/comm", "agent")
    monkeypatch.setattr("apufleet_agent.idleness.observer.shares_host_pids", lambda: False)
    assert "pid namespace" in Observer(Sampler(tmp_path)).observe().unreadable
