"""Every metric that the agent exports. docs/reference/metrics.md is generated from this."""

import functools
from collections.abc import Iterable
from typing import NamedTuple

from prometheus_client import generate_latest
from prometheus_client.metrics_core import Metric


class Family(NamedTuple):
    labels: tuple[str, ...]
    help: str


def _of_gpu(labels: str, help: str) -> Family:
    return Family(("pci", *labels.split()), help)


def _of_agent(labels: str, help: str) -> Family:
    return Family(tuple(labels.split()), help)


# By section of the manual. A name that ends in _total is a counter, and the others are gauges.
SECTIONS = {
    "Identity": {
        "apu_info": _of_gpu("gfx_target name device_id revision vbios", "The GPU's identity."),
        "apu_firmware_info": _of_gpu("component version", "Firmware as loaded, such as mes."),
        "apu_kfd_info": _of_gpu(
            "compute_units wave_size max_clock_mhz memory_width_bits cwsr_size",
            "The GPU as the KFD topology describes it to ROCm.",
        ),
        "apu_gpu_metrics_info": _of_gpu(
            "version known", "The version of the firmware's table. If unknown, hwmon stands in."
        ),
        "apu_performance_level_info": _of_gpu("level", "The driver's power management mode."),
        "apu_platform_profile_info": _of_gpu("profile", "The board's ACPI power profile."),
    },
    "Load": {
        "apu_gpu_busy_ratio": _of_gpu("", "GPU activity. Idle ROCm processes can pin it at 1."),
        "apu_video_busy_ratio": _of_gpu("", "Activity of the video engine."),
        "apu_memory_busy_ratio": _of_gpu("", "Activity of a discrete card's memory controller."),
        "apu_npu_busy_ratio": _of_gpu("column", "Activity of each column of the NPU."),
        "apu_core_busy_ratio": _of_gpu("core", "Activity of each CPU core."),
        "apu_dram_traffic_bytes_per_second": _of_gpu(
            "direction", "DRAM traffic. A hint only: it reads low, and ends at 65 GB/s."
        ),
        "apu_npu_traffic_bytes_per_second": _of_gpu("direction", "The NPU's memory traffic."),
    },
    "Temperature, power and clocks": {
        "apu_temperature_celsius": _of_gpu("sensor", "Temperature: gfx, soc, cpu and others."),
        "apu_core_temperature_celsius": _of_gpu("core", "Each CPU core's; Strix Halo has none."),
        "apu_socket_power_watts": _of_gpu("", "Power of the whole package, CPU included."),
        "apu_power_watts": _of_gpu("part", "Parts of the package's power: gfx, npu and cores."),
        "apu_core_power_watts": _of_gpu("core", "Modelled power of each CPU core."),
        "apu_clock_hertz": _of_gpu("clock", "Clocks: gfx, memory, fabric, soc, npu and others."),
        "apu_clock_limit_hertz": _of_gpu("clock", "The limit now in force on gfx and on cores."),
        "apu_clock_max_hertz": _of_gpu("clock", "The highest that the chip is built for: gfx."),
        "apu_core_clock_hertz": _of_gpu("core", "The clock of each CPU core."),
        "apu_throttle_ticks_total": _of_gpu(
            "reason", "Firmware ticks during which a limiter was active. Only its rate has meaning."
        ),
    },
    "Memory": {
        "apu_memory_pool_bytes": _of_gpu("", "The one memory pool: MemTotal and the carve-out."),
        "apu_memory_pool_used_bytes": _of_gpu("", "The pool's use, by CPU and GPU together."),
        "apu_gpu_memory_used_bytes": _of_gpu("domain", "The GPU's part of that, in vram and gtt."),
        "apu_gpu_memory_headroom_bytes": _of_gpu("", "What the GPU could still allocate."),
        "apu_gpu_memory_ceiling_bytes": _of_gpu("", "The most that the GPU could ever hold."),
        "apu_memory_carve_out_bytes": _of_gpu("", "RAM that the BIOS sets aside as vram."),
        "apu_gtt_limit_bytes": _of_gpu("", "The driver's cap on the RAM that this GPU may hold."),
        "apu_ttm_limit_bytes": _of_gpu("module", "The kernel's cap on the RAM that GPUs may hold."),
        "apu_ttm_reclaimable_bytes": _of_gpu("", "Freed GPU pages kept for reuse. Linux 7.1 on."),
        "apu_rocm_memory_bytes": _of_gpu("", "The total that KFD offers to ROCm."),
    },
    "Clients": {
        "apu_client_memory_bytes": _of_gpu("process", "GPU memory held, vram and gtt together."),
        "apu_client_engine_seconds_total": _of_gpu(
            "process engine", "GPU time used. Vulkan's work shows here, and ROCm's does not."
        ),
        "apufleet_rocm_processes": _of_agent("", "Processes that have opened KFD."),
        "apufleet_hidden_processes": _of_agent(
            "", "Processes that could not be examined, mostly for want of permission."
        ),
    },
    "Kernel log": {
        "apu_kernel_events_total": _of_gpu("kind", "Incidents in the kernel log since boot."),
    },
    "The agent": {
        "apufleet_agent_info": _of_agent("version", "The agent's version."),
        "apufleet_source_up": _of_agent("source", "Whether a source of telemetry could be read."),
        "apufleet_host_state": _of_agent("state", "1 on the host's state, and 0 on the others."),
        "apufleet_collector_connected": _of_agent("", "Whether the link to the collector is up."),
        "apufleet_spool_reports": _of_agent("", "Reports that the collector has yet to commit."),
        "apufleet_spool_bytes": _of_agent("", "The size of those reports."),
        "apufleet_job_running": _of_agent("", "Whether a job is running."),
        "apufleet_needs_attention": _of_agent("", "Whether a worker has outlived SIGKILL."),
        "apufleet_attempts_total": _of_agent("outcome", "Attempts ended since the agent started."),
        "apufleet_check_verdict": _of_agent(
            "check runtime device verdict", "1 on a check's standing verdict, and 0 on the others."
        ),
        "apufleet_check_last_run_timestamp_seconds": _of_agent(
            "check runtime device", "When a check last gave a result."
        ),
    },
}
FAMILIES = {name: family for section in SECTIONS.values() for name, family in section.items()}

# A family's name, the values of its labels, and a value or None.
Series = tuple[str, tuple[str, ...], float | None]


class _Collected:
    def __init__(self, metrics: Iterable[Metric]) -> None:
        self._metrics = metrics

    def collect(self) -> Iterable[Metric]:
        return self._metrics


def kind_of(name: str) -> str:
    return "counter" if name.endswith("_total") else "gauge"


def render(series: Iterable[Series]) -> bytes:
    """Encode the series in Prometheus's text format."""
    families: dict[str, list[Series]] = {name: [] for name in FAMILIES}
    for each in series:
        if each[2] is not None:
            families[each[0]].append(each)
    return b"".join(_encode(tuple(family)) for family in families.values() if family)


# Encoding is most of a scrape's cost, and identity, limits and counts of events seldom change.
@functools.lru_cache(maxsize=2 * len(FAMILIES))
def _encode(family: tuple[Series, ...]) -> bytes:
    name = family[0][0]
    labels, help = FAMILIES[name]
    metric = Metric(name.removesuffix("_total"), help, kind_of(name))
    for _, values, value in family:
        metric.add_sample(name, dict(zip(labels, values, strict=True)), value or 0)
    return generate_latest(_Collected([metric]))
