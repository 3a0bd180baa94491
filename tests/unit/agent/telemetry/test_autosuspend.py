"""A discrete card beside the APU, under a model of the kernel's runtime power management."""

import asyncio
import re
from types import SimpleNamespace

import pytest

from apufleet.v1 import host_pb2, job_pb2
from apufleet.v1.agent_pb2 import Offer
from apufleet_agent.idleness.monitor import IdleMonitor
from apufleet_agent.idleness.observer import Observer
from apufleet_agent.idleness.thresholds import Thresholds
from apufleet_agent.jobs.attempt import AttemptRun
from apufleet_agent.reports.journal import Journal
from apufleet_agent.runtimes.fingerprints import host_components
from apufleet_agent.simulation import GIB, SimulatedHost
from apufleet_agent.telemetry import files, sampler
from tests.support.scrapes import scrape

# The files that amdgpu_pm.c serves.
TOUCHES = re.compile(r"gpu_metrics|hwmon/.*|\w+_busy_percent|pp_\w+|power_dpm_\w+")


class Machine:
    """As in Linux 6.12, a read of those files wakes the card and restarts its timer."""

    def __init__(self, root):
        self.host = SimulatedHost(root)
        # New processes are clients of the card.
        self.apu = self.host.gpu
        self.card = self.host.gpu = self.host.add_gpu(card=2, bus=0x03)
        self.card.write("mem_info_vram_vendor", "samsung")
        self.card.write("power/control", "auto")
        self.card.write("power/autosuspend_delay_ms", 5000)
        self.now, self.read_at, self.has_display = 0, [], False
        self.wake()
        self.sampler = sampler.Sampler(root)
        self.observer = Observer(self.sampler)

    def wake(self):
        self._used_at = self.now
        self._set_status("active")

    def _set_status(self, status):
        self.status = status
        self.card.write("power/runtime_status", status)

    def after(self, seconds, action):
        self.now += seconds
        if self.status == "active" and self.now >= self._used_at + 5 and not self.has_display:
            self._set_status("suspended")
        with files.recording() as seen:
            result = action()
        prefix = f"{self.card.directory}/"
        if any(TOUCHES.fullmatch(path.removeprefix(prefix)) for path in seen):
            self.read_at.append(self.now)
            self.wake()
        return result

    def busy_after(self, seconds):
        found = self.after(seconds, lambda: scrape(self.sampler))
        assert not found.down
        assert found.value("apu_gpu_busy_ratio", pci=self.apu.pci) == 0
        return found.value("apu_gpu_busy_ratio", pci=self.card.pci)

    def work(self, busy):
        self.card.set_load(busy=busy, celsius=60, watts=200, megahertz=2500)


@pytest.fixture
def machine(tmp_path, monkeypatch):
    machine = Machine(tmp_path)
    monkeypatch.setattr(sampler, "time", SimpleNamespace(monotonic=lambda: machine.now))
    machine.busy_after(1)
    machine.busy_after(1)
    return machine


@pytest.mark.parametrize("period", [0.5, 4])
def test_polls_and_scrapes_let_it_power_down_and_it_is_neither_sick_nor_zero(machine, period):
    for _ in range(round(8 / period)):
        assert not machine.after(period / 2, machine.observer.observe).unreadable
        machine.busy_after(period / 2)
    assert machine.busy_after(4) is None
    assert machine.status == "suspended"
    assert max(machine.read_at) <= 2


@pytest.mark.parametrize("status", ["suspending", "resuming"])
def test_a_card_on_its_way_down_or_up_is_left_alone_and_is_down_if_it_stays_so(machine, status):
    machine.has_display, reads = True, len(machine.read_at)
    machine.card.write("power/runtime_status", status)
    assert [machine.busy_after(seconds) for seconds in (60, 10)] == [None, None]
    found = machine.after(1, lambda: scrape(machine.sampler))
    assert found.down == {"gpu_metrics", "hwmon"}
    assert found.value("apu_gpu_busy_ratio", pci=machine.card.pci) is None
    assert "stuck" in machine.after(1, lambda: machine.observer.observe(own_job=True)).unreadable
    assert len(machine.read_at) == reads
    machine.wake()
    assert machine.busy_after(1) == 0


@pytest.mark.parametrize(
    "lost", ["gpu_metrics", "gpu_metrics|gpu_busy_percent", r"gpu_metrics|.*_percent|hwmon/.*"]
)
def test_a_partial_reading_starts_no_rest(machine, lost):
    machine.has_display, directory = True, machine.card.directory
    paths = [p for p in directory.rglob("*") if re.fullmatch(lost, str(p.relative_to(directory)))]
    contents = {path: path.read_bytes() for path in paths if path.is_file()}
    for path in contents:
        path.write_bytes(b"")
    assert machine.after(7, lambda: scrape(machine.sampler)).down
    for path, content in contents.items():
        path.write_bytes(content)
    assert machine.busy_after(0.1) == 0
    machine.work(90)
    assert machine.busy_after(0.1) == 0


def test_a_card_that_always_lacks_a_source_still_powers_down(machine):
    machine.card.write("gpu_metrics", "")
    machine.sampler = sampler.Sampler(machine.host.root)
    for _ in range(6):
        machine.after(4, machine.sampler.sample)
    assert machine.status == "suspended"


def test_it_does_not_rest_until_a_look_after_a_jobs_afterglow_and_then_powers_down(machine):
    def look(seconds, own_job=False):
        machine.after(seconds, lambda: machine.observer.observe(own_job=own_job))
        return machine.read_at[-1] == machine.now

    assert [look(1, own_job=True) for _ in range(2)] == [True, True]
    assert [look(seconds) for seconds in (1, 4, 4, 4, 4)] == [True, True, True, False, False]
    assert machine.status == "suspended"
    assert not look(1, own_job=True)


def test_a_job_does_not_start_on_a_card_that_began_work_while_it_rested(machine):
    monitor = IdleMonitor(machine.sampler, Thresholds(settle=0))
    offer = Offer(spec=job_pb2.JobSpec(devices=["gpu"]))

    async def scenario():
        for _ in range(2):
            machine.now += 1
            await monitor.poll()
            machine.work(95)
        assert not monitor.wait_reason()
        return await AttemptRun(offer, {}, monitor, Journal(offer.key), lambda: None).run()

    report = asyncio.run(scenario())
    assert report.attempt.outcome == job_pb2.ATTEMPT_OUTCOME_YIELDED
    assert report.attempt.reason == "something is using the GPU"
    assert report.attempt.host_state == host_pb2.HOST_STATE_BUSY
    assert not report.cases


def test_a_card_that_stays_awake_keeps_its_series_and_shows_work_of_hidden_processes(machine):
    machine.has_display = True
    machine.work(90)
    assert [machine.busy_after(4) for _ in range(2)] == [0, 0.9]
    machine.work(50)
    assert machine.busy_after(0.1) == 0.5


def test_work_that_wakes_it_shows_at_once_and_then_it_sleeps_again(machine):
    assert machine.busy_after(5) is None
    machine.wake()
    machine.work(90)
    assert machine.busy_after(0.1) == 0.9
    machine.work(2)
    assert [machine.busy_after(4) for _ in range(3)] == [0.02, 0.02, None]


@pytest.mark.parametrize(
    "sign",
    [
        lambda machine: machine.card.set_memory(vram=GIB, gtt=0),
        lambda machine: machine.host.add_process(10, "game", vram=GIB, gfx=2),
    ],
    ids=["memory", "engine time"],
)
def test_another_sign_of_use_has_it_read_at_once(machine, sign):
    machine.host.add_process(10, "game", vram=GIB, gfx=1)
    machine.sampler = sampler.Sampler(machine.host.root)
    assert [machine.busy_after(1) for _ in range(2)] == [0, 0]
    machine.work(90)
    assert machine.busy_after(1) == 0
    sign(machine)
    assert machine.busy_after(1) == 0.9


@pytest.mark.parametrize("on_card", [True, False])
def test_it_is_always_read_under_a_rocm_client_of_its_own(machine, on_card):
    machine.host.gpu = machine.card if on_card else machine.apu
    machine.host.add_process(10, "python", vram=GIB, kfd=True)
    machine.busy_after(1)
    machine.work(90)
    assert machine.busy_after(1) == (0.9 if on_card else 0)


@pytest.mark.parametrize(
    ("name", "value"),
    [("control", "on"), *(("autosuspend_delay_ms", each) for each in (-1, "", 3_600_000))],
)
def test_a_card_that_would_not_power_down_soon_is_always_read(machine, name, value):
    machine.has_display = True
    machine.card.write(f"power/{name}", value)
    machine.busy_after(60)
    machine.work(90)
    assert machine.busy_after(0.1) == 0.9


def test_fingerprints_wake_it_only_once_and_stay_the_same(machine):
    first, *later = (machine.after(60, lambda: host_components(machine.host.root)) for _ in "123")
    assert first["performance_level"] == "auto"
    assert later == [first, first]
    assert machine.read_at[-1] == 62
