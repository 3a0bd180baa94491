"""Makes an observation from a sample of the host and the state of its processes."""

import math
import os
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from apufleet_agent.idleness.borrowing import Borrowing
from apufleet_agent.idleness.observations import Client, GpuLoad, Observation, Service
from apufleet_agent.idleness.ownership import Ownership, shares_host_pids
from apufleet_agent.idleness.thresholds import Thresholds
from apufleet_agent.telemetry.clients import Process
from apufleet_agent.telemetry.cpu import CpuTimes, read_stat
from apufleet_agent.telemetry.files import read_bytes
from apufleet_agent.telemetry.memory import absent_mem_info
from apufleet_agent.telemetry.processes import read_process_stat
from apufleet_agent.telemetry.sampler import Sample, Sampler
from apufleet_agent.telemetry.sensors import Quantity, Sensors
from apufleet_agent.telemetry.sources import Source, read_together

_TICKS_A_SECOND = os.sysconf("SC_CLK_TCK")
_HOT_SPOTS = ("gfx", "cpu")
_CONFINED = "the agent cannot tell its own GPU work from others' outside the host's pid namespace"
_IO = re.compile(rb"(?m)^[rw]char: ([0-9]{1,20})$")


class Observer:
    def __init__(self, sampler: Sampler, afterglow: float = Thresholds.afterglow) -> None:
        self._afterglow = afterglow
        self._afterglow_until = -math.inf
        self._sampler = sampler
        self._proc = f"{sampler.root}/proc"
        self._ownership = Ownership()
        # A simulated or captured tree does not count our CPU time.
        self._is_real = os.path.exists(f"{self._proc}/self")
        self._confined = _CONFINED if self._is_real and not shares_host_pids() else ""
        self._cpu: CpuTimes | None = None
        self._own_ticks = 0
        # What the last observation was made from.
        self.seen: tuple[Sample | None, CpuTimes | None] = (None, None)
        self._in_job = False
        self._processes: Sequence[Process] = ()
        # Set while a job tests a running server.
        self.borrowing: Borrowing | None = None
        self._borrowed: tuple[set[int], set[int]] = (set(), set())
        # Reading about a hung process can block too.
        self._source = Source(self._read_processes)

    def observe(
        self,
        services: Sequence[Service] = (),
        own_job: bool = False,
        own_gpu: bool = False,
        fresh: bool = False,
    ) -> Observation:
        self._sampler.clients.eager = own_job
        ours, last = own_job or self._in_job, self.seen[0]
        # No card rests until it has been seen once without our own job's afterglow.
        glowing = last is not None and last.time <= self._afterglow_until
        sample = self._sampler.sample(fresh or ours or glowing)
        if ours:
            self._afterglow_until = sample.time + self._afterglow
        self._in_job, self._processes = own_job, sample.clients.processes if sample.clients else ()
        read_together([self._source])
        cpu, own_ticks, clients = self._source.value or (None, 0, {})
        self.seen = (sample, cpu)
        sensors = sample.sensors.values()
        heat = [
            each.readings.get((Quantity.TEMPERATURE, n)) for each in sensors for n in _HOT_SPOTS
        ]
        memory = sample.host_memory
        return Observation(
            time=sample.time,
            cpu=cpu,
            own_ticks=own_ticks,
            clients=clients,
            gpus=[_load(each, each.busy) for each in sensors if each.busy is not None],
            gpu_memory=sum(each.vram_used + each.gtt_used for each in sample.memory.values()),
            available=memory.available / memory.total if memory else None,
            temperature=max(filter(None, heat), default=None),
            services=services,
            own_job=own_job,
            own_gpu=own_gpu,
            borrowed=self._borrowed[0],
            started_for_us=self._borrowed[1],
            hidden=bool(sample.clients and sample.clients.hidden),
            unreadable=self._confined
            if sample.gpus and self._confined
            else _unreadable(sample, cpu),
        )

    def _read_processes(self) -> tuple[CpuTimes | None, int, dict[int, Client]]:
        processes = self._processes
        pids = [process.pid for process in processes]
        used = self._ownership.update(self._in_job, pids)
        lent, borrowed, new = self.borrowing.update(pids) if self.borrowing else (0, set(), set())
        used, self._borrowed = (
            None if used is None or lent is None else used + lent,
            (borrowed, new),
        )
        before, self._cpu = self._cpu, read_stat(self._sampler.root)
        if used is None:
            # Whatever the host did while a worker of ours ended is put down to that worker.
            used = self._cpu.busy - before.busy if self._cpu and before else 0
        self._own_ticks += used if self._is_real else 0
        ours = self._ownership.pids | self._ownership.departed
        foreign = (each for each in processes if each.pid not in ours)
        return self._cpu, self._own_ticks, {each.pid: self._client(each) for each in foreign}

    def _client(self, process: Process) -> Client:
        engines: Counter[str] = Counter()
        for drm in process.drm:
            engines.update(drm.engines)
        seconds = {engine: nanoseconds / 1e9 for engine, nanoseconds in engines.items()}
        client = Client(process.name, process.uses_kfd, sum(process.memory.values()), seconds)
        if not client.computes:
            return client
        stat = read_process_stat(process.pid, self._proc)
        io = _IO.findall(read_bytes(f"{self._proc}/{process.pid}/io") or b"")
        return replace(
            client,
            cpu_seconds=stat.ticks / _TICKS_A_SECOND if stat else None,
            io_bytes=sum(map(int, io)) if len(io) == 2 else None,
        )


def _load(sensors: Sensors, busy: float) -> GpuLoad:
    traffic, npu = sensors.parts(Quantity.DRAM_TRAFFIC), sensors.parts(Quantity.NPU_ACTIVITY)
    return GpuLoad(
        busy=busy,
        power=sensors.readings.get((Quantity.POWER, "gfx")),
        socket_power=sensors.socket_power,
        dram_traffic=sum(traffic.values()) if traffic else None,
        npu_busy=max(npu.values(), default=None),
    )


def _unreadable(sample: Sample, cpu: CpuTimes | None) -> str:
    if cpu is None:
        return "the CPU's load cannot be read"
    for gpu in sample.gpus:
        sensors = sample.sensors[gpu.pci]
        if gpu.pci in sample.stuck:
            return "a GPU is stuck powering down or up"
        # A discrete card that has powered down has no readings, and no work either.
        if gpu.pci not in sample.asleep and (sensors.busy is None or sensors.socket_power is None):
            return f"the GPU's {'load' if sensors.busy is None else 'power'} cannot be read"
        if gpu.pci not in sample.memory:
            return f"the GPU's {absent_mem_info(sample.mem_info.get(gpu.pci, {}))} cannot be read"
    if sample.gpus and sample.clients is None:
        return "the GPU's clients cannot be read"
    return ""
