"""A run's telemetry, from samples of a built host at made-up times."""

from dataclasses import replace

import pytest

from apufleet.v1.result_pb2 import BETTER_HIGHER, CaseResult, Range
from apufleet_agent.jobs.run_telemetry import efficiency, gpu_of, stretch
from apufleet_agent.simulation import GIB, SimulatedHost
from apufleet_agent.telemetry.cpu import CpuTimes
from apufleet_agent.telemetry.sampler import Sampler
from apufleet_agent.telemetry.traces import KEPT, NO_GPU, Trace


@pytest.fixture
def host(tmp_path):
    return SimulatedHost(tmp_path)


def at(time, host):
    return replace(Sampler(host.root).sample(), time=time)


def test_a_stretch_has_its_own_readings_of_its_own_gpu(host):
    other, trace = host.add_gpu(card=2, bus=3), Trace()
    for second, (watts, ticks) in enumerate([(10, 7), (100, 7), (120, 90), (20, 0)]):
        host.gpu.set_load(watts // 2, 40 + second, watts, 2000 + watts, thermal_ticks=ticks)
        host.gpu.set_memory(vram=0, gtt=second * GIB)
        trace.add(at(second, host), CpuTimes(25 * second, 100 * second, 1))
    timed = trace.between(0.5, 2.5, host.gpu.pci)
    assert timed.samples == 2
    assert timed.socket_power_watts == Range(minimum=100, mean=110, maximum=120)
    assert timed.temperature_celsius == Range(minimum=41, mean=41.5, maximum=42)
    assert timed.clock_hertz.mean == 2.11e9
    assert timed.busy_ratio.maximum == 0.6
    assert timed.gtt_bytes.mean == 1.5 * GIB
    assert timed.cpu_busy_ratio.mean == 0.25
    assert [(each.reason, each.ratio) for each in timed.throttling] == [("thm_gfx", 0.5)]
    whole = trace.whole(host.gpu.pci)
    assert (whole.samples, whole.socket_power_watts.mean) == (4, 62.5)
    assert whole.throttling[0].ratio == pytest.approx(1 / 3)
    assert trace.between(0.5, 2.5, other.pci).socket_power_watts.maximum == 9
    assert not trace.whole(NO_GPU).HasField("socket_power_watts")
    assert trace.between(1.1, 1.9, host.gpu.pci) is None


def test_what_cannot_be_read_is_not_zero(host):
    trace = Trace()
    trace.add(at(0, host), None)
    for name in ("gpu_metrics", "hwmon/hwmon4/power1_average", "hwmon/hwmon4/power1_input"):
        host.gpu.write(name, b"")
    trace.add(at(1, host), None)
    blind = trace.between(1, 1, host.gpu.pci)
    fields = {field.name for field, _ in blind.ListFields()}
    assert fields == {"samples", "temperature_celsius", "clock_hertz", "busy_ratio", "gtt_bytes"}
    assert trace.whole(host.gpu.pci).socket_power_watts == Range(minimum=9, mean=9, maximum=9)
    assert Trace().whole(host.gpu.pci) is None


def test_faster_looks_are_kept_at_five_hertz_in_bounded_memory(host):
    trace, sample = Trace(), at(0, host)
    for look in range(7000):
        trace.add(replace(sample, time=look * 0.11), None)
    assert trace.whole(host.gpu.pci).samples == pytest.approx(7000 * 0.11 * 5, abs=1)
    assert trace.between(0, 1e9, host.gpu.pci).samples == KEPT


def test_a_case_gets_no_other_gpus_sensors(host):
    alone = at(0, host).gpus
    assert gpu_of("gpu:0", None, alone, on_rocm=True) == host.gpu.pci
    assert gpu_of("gpu:0", None, alone, on_rocm=False) == NO_GPU
    assert gpu_of("gpu:0", "0000:01:00.0", alone, on_rocm=True) == NO_GPU
    (card := host.add_gpu(card=2, bus=3)).write("mem_busy_percent", 0)
    both = at(0, host).gpus
    assert gpu_of("gpu:0", None, both, on_rocm=True) == NO_GPU
    assert gpu_of("gpu:1", "0000:03:00.", both, on_rocm=True) == card.pci
    assert gpu_of("cpu", None, both, on_rocm=True) == host.gpu.pci


@pytest.mark.parametrize(
    "bounds", [None, [1, 2], [12, 21], [15, 12], [12], ["a", "b"], [12, float("nan")], "ab"]
)
def test_implausible_bounds_give_way_to_the_cases_span(bounds):
    assert stretch(bounds, (10, 20)) == (10, 20)
    assert stretch([12, 15.5], (10, 20)) == (12, 15.5)


@pytest.mark.parametrize("work", ["FLOP", "B", "samples", "tokens"])
def test_efficiency_is_the_median_rate_over_the_mean_power(work):
    numbers = [("throughput", 1000, f"{work}/s"), ("best_time", 1, "s"), ("median_time", 2, "s")]
    case = CaseResult(measurements=[{"name": n, "value": v, "unit": u} for n, v, u in numbers])
    assert efficiency(case) is None
    case.telemetry.socket_power_watts.mean = 100
    found = efficiency(case)
    assert (found.value, found.unit, found.better) == (5, f"{work}/J", BETTER_HIGHER)
    case.measurements[0].name = "latency"
    assert efficiency(case) is None
