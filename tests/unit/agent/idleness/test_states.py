"""The host's state from made-up observations, on a made-up clock."""

from dataclasses import replace

import pytest

from apufleet.errors import InvalidInput
from apufleet.printing.words import state_name
from apufleet_agent.idleness.observations import Client, GpuLoad, Observation, Service
from apufleet_agent.idleness.observer import Observer
from apufleet_agent.idleness.states import Judgement, advance
from apufleet_agent.idleness.thresholds import Thresholds, load_thresholds
from apufleet_agent.simulation import GIB, SimulatedHost
from apufleet_agent.telemetry.cpu import CpuTimes
from apufleet_agent.telemetry.sampler import Sampler
from tests.support.published import capture

AT_REST = GpuLoad(busy=0, power=0, socket_power=9, dram_traffic=1e9, npu_busy=0)
AT_WORK = GpuLoad(busy=0.97, power=80, socket_power=120, dram_traffic=45e9, npu_busy=0)
MODEL = Client("llama-server", True, 30 * GIB, {}, cpu_seconds=0, io_bytes=0)
DESKTOP = {2: Client("kwin", False, GIB // 4, {"gfx": 500, "compute": 2}), 3: Client("firefox")}


class Host:
    """32 CPUs. `run` lets time pass at given rates, and returns the state at its end."""

    def __init__(self, clients=None, gpu=AT_REST, cpus=32, **limits):
        self.limits, self.judgement = Thresholds(**limits), Judgement()
        gpus = [gpu] if gpu else []
        self.now = Observation(0, CpuTimes(0, 0, cpus), clients=clients or {}, gpus=gpus)

    def run(self, seconds, step=1, cores=0, own=0, use=None, **changes):
        self.now = replace(self.now, **changes)
        for _ in range(round(seconds / step)):
            cpu, clients = self.now.cpu, dict(self.now.clients)
            for pid, rates in (use or {}).items():
                clients[pid] = self._used(clients[pid], step, **rates)
            self.now = replace(
                self.now,
                time=self.now.time + step,
                cpu=CpuTimes(
                    cpu.busy + round((cores + own) * step * 100),
                    cpu.total + round(cpu.cpus * step * 100),
                    cpu.cpus,
                ),
                own_ticks=self.now.own_ticks + round(own * step * 100),
                clients=clients,
            )
            self.judgement = advance(self.judgement, self.now, self.limits)
        return f"{state_name(self.judgement.state)}: {self.judgement.reason}"

    @staticmethod
    def _used(client, step, cpu=0, io=0, **engines):
        seconds = dict(client.engine_seconds)
        seconds |= {name: seconds.get(name, 0) + share * step for name, share in engines.items()}
        if client.cpu_seconds is None:
            return replace(client, engine_seconds=seconds)
        used = {
            "cpu_seconds": client.cpu_seconds + cpu * step,
            "io_bytes": client.io_bytes + io * step,
        }
        return replace(client, engine_seconds=seconds, **used)


def test_a_host_is_unknown_until_watched_and_busy_until_settled():
    host = Host()
    assert host.run(100).startswith("unknown")
    assert host.run(30).startswith("idle")
    assert host.run(5, cores=16) == "busy: the CPU is in use"
    assert host.run(120) == "busy: settling; a moment ago, the CPU is in use"
    assert host.run(1).startswith("idle")


def test_a_model_resident_for_days_and_a_request_that_fdinfo_never_shows():
    host = Host({1: MODEL})
    assert host.run(2 * 86400, step=60) == "resident: llama-server holds the GPU, at rest"
    assert host.judgement.unwatched == ("llama-server",)
    assert host.run(1, gpus=[AT_WORK]) == "busy: llama-server is using the GPU"


def test_two_idle_rocm_processes_that_pin_busy_at_100(tmp_path):
    built = SimulatedHost(tmp_path)
    built.gpu.write("gpu_metrics", capture("gpu_metrics/v3_0_strix_halo_busy100.bin").read_bytes())
    for pid in (900001, 900002):
        built.add_process(pid, "python", gtt=GIB, kfd=True)
    seen = Observer(Sampler(tmp_path)).observe()
    assert seen.gpus[0].busy == 1
    assert Host(seen.clients, seen.gpus[0]).run(200).startswith("resident: python")


def test_busy_is_corroborated_by_power_or_traffic_or_else_the_package():
    for load, state in [
        (replace(AT_REST, busy=1, power=30), "busy"),
        (replace(AT_REST, busy=1, dram_traffic=40e9), "busy"),
        (replace(AT_WORK, busy=0.1), "idle"),
        (GpuLoad(busy=1, socket_power=110), "busy"),
        (GpuLoad(busy=1, socket_power=42), "idle"),
    ]:
        assert Host(gpu=load).run(200).startswith(state), load


def test_a_runtime_that_spins_one_core_is_at_rest_until_it_does_more():
    host = Host({1: MODEL}, cpus=2)
    spinning = {"cores": 1, "use": {1: {"cpu": 1}}}
    assert host.run(130, **spinning).startswith("resident")
    assert host.run(5, step=0.1, own=0.9, own_job=True, own_gpu=True, **spinning).startswith("res")
    assert host.run(0.4, step=0.1, cores=2, use={1: {"cpu": 2}}) == (
        "busy: llama-server is at work, going by its CPU time"
    )


def test_a_runtime_that_begins_to_spin_is_learnt():
    host = Host({1: MODEL})
    host.run(130)
    assert host.run(10, cores=1, use={1: {"cpu": 1}}).startswith("busy")
    assert host.run(200, cores=1, use={1: {"cpu": 1}}).startswith("resident")


def test_a_client_that_works_on_many_cores_never_settles():
    assert Host({1: MODEL}).run(1000, cores=8, use={1: {"cpu": 8}}) == "busy: the CPU is in use"


@pytest.mark.parametrize("own_job", [False, True])
def test_a_desktop_counts_only_above_the_same_thresholds_at_rest_and_in_a_job(own_job):
    host, ticking = Host(DESKTOP), {2: {"gfx": 0.04, "compute": 0.001}, 3: {"gfx": 0.1}}
    host.run(130, cores=1, use=ticking)
    assert host.run(5, 0.1, cores=1, use=ticking, own_job=own_job).startswith("idle")
    assert host.judgement.desktop_in_use
    # A page loads.
    assert host.run(0.2, 0.1, cores=6, use={3: {"gfx": 0.9}}).startswith("idle")
    assert host.judgement.suspicious_at == host.now.time
    assert host.run(0.3, 0.1, use={3: {"gfx": 0.9}}) == "busy: firefox is using the GPU"
    host.run(1000)
    assert not host.judgement.desktop_in_use


def test_a_game_that_has_only_just_started_shows_as_soon_as_any_other():
    host = Host()
    host.run(130)
    host.run(2, step=0.1)
    game = {"clients": {5: Client("game")}, "use": {5: {"gfx": 1}}}
    assert host.run(0.5, step=0.1, **game) == "busy: game is using the GPU"


def test_our_own_job_and_the_load_that_it_leaves_are_not_someone_elses():
    host = Host()
    host.run(130)
    job = {"own_job": True, "own_gpu": True, "gpus": [AT_WORK], "gpu_memory": 20 * GIB}
    assert host.run(30, step=0.1, own=30, **job).startswith("idle")
    assert host.run(2, own_job=False, own_gpu=False, gpu_memory=0).startswith("idle")
    assert host.run(10, gpus=[AT_REST]).startswith("idle")
    host.run(1, **job)
    assert host.run(10, own_job=False, own_gpu=False, gpu_memory=0).startswith("busy")


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"clients": {1: MODEL, 9: Client("python", True)}}, "python has opened the GPU"),
        ({"clients": {1: replace(MODEL, memory=31 * GIB)}}, "llama-server is taking GPU memory"),
        ({"gpu_memory": 10 * GIB}, "something is taking GPU memory"),
        ({"use": {1: {"compute": 1}}}, "llama-server is using the GPU"),
        ({"use": {1: {"io": 1e7}}}, "llama-server is at work, going by its I/O"),
        ({"gpus": [replace(AT_REST, npu_busy=0.6)]}, "the NPU is in use"),
        ({"available": 0.01}, "memory is low"),
        ({"services": [Service("chat", "llama-server", 2)]}, "chat has requests"),
        ({"temperature": 101}, "it is too hot"),
    ],
)
def test_each_sign_alone_shows_within_one_look(change, reason):
    host = Host({1: MODEL})
    host.run(130)
    assert host.run(0.1, step=0.1, **change) == f"busy: {reason}"


def test_an_overheated_host_must_cool():
    host = Host(settle=0)
    host.run(1, temperature=100)
    assert host.run(1, temperature=95).startswith("busy")
    assert host.run(1, temperature=85).startswith("idle")


def test_a_probe_watches_its_client_only_while_it_answers():
    host = Host({1: MODEL})
    host.run(1, services=[Service("chat", "llama-server", 0)])
    assert host.judgement.unwatched == ()
    host.run(1, services=[Service("chat", "llama-server", None)])
    assert host.judgement.unwatched == ("llama-server",)


@pytest.mark.parametrize(
    ("requests", "problem"), [(None, "does not answer"), (0, "is not running")]
)
def test_a_server_that_is_hung_or_gone_is_mentioned_and_frees_the_host(requests, problem):
    host = Host({1: MODEL})
    silent = Service("chat", "llama-server", 1, "is too busy to answer")
    assert host.run(1, services=[silent]) == "busy: chat is too busy to answer"
    state = host.run(130, services=[Service("chat", "llama-server", requests, problem)])
    assert state == f"resident: llama-server holds the GPU, at rest; chat {problem}"
    assert host.judgement.unwatched == ("llama-server",)


def test_one_servers_answer_does_not_vouch_for_another_of_its_name():
    host = Host({1: MODEL})
    host.run(1, services=[Service("a", "llama-server", 0), Service("b", "llama-server", None)])
    assert host.judgement.unwatched == ("llama-server",)


def test_a_model_of_a_hidden_process_is_resident():
    assert Host().run(130, gpu_memory=30 * GIB).startswith("resident: a process that cannot be")


def test_a_hidden_client_is_unwatched_during_our_job_too():
    host = Host()
    host.run(130, gpu_memory=2 * GIB)
    assert not host.judgement.unwatched
    host.run(1, hidden=True)
    host.run(1, own_job=True, own_gpu=True, gpu_memory=9 * GIB)
    assert host.judgement.unwatched == ("a process that cannot be seen",)


def test_a_burst_is_remembered_and_one_frame_between_two_close_looks_is_none():
    host = Host(DESKTOP)
    host.run(130)
    host.run(0.005, step=0.005, use={2: {"gfx": 0.4}})
    assert host.judgement.suspicious_at < 0
    host.run(0.2, step=0.1, use={3: {"gfx": 1}})
    burst = host.now.time
    assert host.run(1, step=0.1).startswith("idle")
    assert host.judgement.suspicious_at == burst


def test_one_failed_read_is_passing_and_many_are_unknown():
    host = Host()
    host.run(130)
    assert host.run(1, unreadable="it cannot be read").startswith("idle")
    assert host.run(5) == "unknown: it cannot be read"
    assert host.run(100, unreadable="").startswith("unknown")
    assert host.run(30).startswith("idle")


def test_a_host_with_no_gpu_is_judged_by_its_cpu():
    host = Host(gpu=None, cpus=4)
    assert host.run(130, cores=0.2).startswith("idle")
    assert host.run(2, cores=1).startswith("busy")


def test_thresholds_as_people_type_them(tmp_path):
    table = {"gpu-busy": "50 %", "cpu": 0.25, "gpu_power": 15, "memory_growth": "8GiB"}
    table |= {"client_io": "1 MiB/s", "slice": "5 min", "temperature": "95 °C", "settle": "1h"}
    limits = load_thresholds((tmp_path, {"idle": table}), settle=30)
    assert (limits.gpu_busy, limits.cpu, limits.gpu_power, limits.temperature) == (
        0.5,
        0.25,
        15,
        95,
    )
    assert (limits.memory_growth, limits.client_io, limits.slice) == (8 * GIB, 1 << 20, 300)
    assert limits.settle == 30


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ({"gpu_busy": 30}, "idle.gpu_busy: '30' is ambiguous"),
        ({"memory_growth": 256}, "idle.memory_growth: '256' needs a unit"),
        ({"slice": 10}, "idle.slice: '10' needs a unit"),
        ({"gpu_bussy": "3%"}, "did you mean 'gpu_busy'"),
    ],
)
def test_a_bad_threshold_is_refused_with_its_place(tmp_path, table, message):
    with pytest.raises(InvalidInput, match=message):
        load_thresholds((tmp_path, {"idle": table}), None)
