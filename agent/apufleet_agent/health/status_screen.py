"""One screen about a host, made from two samples a moment apart."""

from collections.abc import Iterable, Iterator, Mapping

from apufleet.policy.health import name_of
from apufleet.quantities import format_duration, format_quantity, format_size
from apufleet_agent.health import incident_words
from apufleet_agent.health.assessment import Evidence
from apufleet_agent.telemetry import memory
from apufleet_agent.telemetry.gpus import Gpu
from apufleet_agent.telemetry.sampler import Sample
from apufleet_agent.telemetry.sensors import Quantity, Sensors

# A title and its text. One with no title is a heading.
Row = tuple[str, str]

_CLIENTS_SHOWN = 4
_LIMITERS = {
    "prochot": "the board's PROCHOT signal",
    "spl": "the sustained power limit",
    "fppt": "the fast power limit",
    "sppt": "the slow power limit",
    "thm_core": "CPU temperature",
    "thm_gfx": "GPU temperature",
    "thm_soc": "SoC temperature",
}


def rows(
    before: Sample,
    sample: Sample,
    blind_spots: Mapping[str, str],
    evidence: Evidence,
    state: str,
) -> list[Row]:
    found: list[Row] = []
    if lasting := incident_words.lasting(evidence.faults, evidence.log_now):
        found += [
            ("", "The GPU has not recovered from a fault"),
            *(("fault", each) for each in lasting),
        ]
        found.append(("to do", incident_words.REMEDY))
    for gpu in sample.gpus:
        identity = [gpu.gfx_target, gpu.compute_units and f"{gpu.compute_units} CUs"]
        mes = gpu.firmware.get("mes")
        heading = f"{gpu.name} at {gpu.pci}: {_list([*identity, mes and f'MES {mes}'])}"
        found += [("", heading), *_load(before, sample, gpu), *_memory(sample, gpu)]
        found += _clients(before, sample, gpu)
    found += [("", "This host"), ("state", state), *_kernel(sample, evidence), *_agent(evidence)]
    found += [("not seen", text) for text in blind_spots.values()]
    return [(title, text) for title, text in found if text]


def _list(items: Iterable[object]) -> str:
    return ", ".join(str(item) for item in items if item)


def _named(sensors: Sensors, quantity: Quantity, unit: str, **names: str) -> list[str]:
    parts = sensors.parts(quantity)
    return [
        f"{name} {format_quantity(parts[part], unit)}"
        for part, name in names.items()
        if part in parts
    ]


def _load(before: Sample, sample: Sample, gpu: Gpu) -> Iterator[Row]:
    sensors = sample.sensors[gpu.pci]
    load = _named(sensors, Quantity.ACTIVITY, "1", gfx="GPU", video="video", memory="memory")
    for name, quantity in (("NPU", Quantity.NPU_ACTIVITY), ("CPU", Quantity.CORE_ACTIVITY)):
        if each := sensors.parts(quantity).values():
            load.append(f"{name} {sum(each) / len(each) * 100:.0f} %")
    if traffic := sensors.parts(Quantity.DRAM_TRAFFIC).values():
        load.append(f"DRAM {format_quantity(sum(traffic), 'B/s')}")
    yield "load", _list(load)
    power = _named(
        sensors, Quantity.POWER, "W", socket="package", gfx="GPU", cores="CPU", npu="NPU"
    )
    profile = gpu.integrated and sample.platform and sample.platform.profile
    yield "power", _list([*power, profile and f"profile {profile}"])
    heat = {"gfx": "GPU", "hotspot": "hot spot", "soc": "SoC", "cpu": "CPU"}
    yield "temperature", _list(_named(sensors, Quantity.TEMPERATURE, "Cel", **heat))
    clocks = _named(sensors, Quantity.CLOCK, "Hz", gfx="GPU", memory="memory", fabric="fabric")
    limit = _named(sensors, Quantity.CLOCK_LIMIT, "Hz", gfx="GPU limit")
    level = sample.performance_levels.get(gpu.pci)
    yield "clocks", _list([*clocks, *limit, level and f"level {level}"])
    earlier = before.sensors.get(gpu.pci, Sensors({})).parts(Quantity.THROTTLE)
    if earlier and (ticks := sensors.parts(Quantity.THROTTLE)):
        active = [_LIMITERS[name] for name in ticks if ticks[name] > earlier.get(name, ticks[name])]
        yield "throttling", f"by {_list(active)}" if active else "none"
    main = {
        "load": sensors.busy,
        "power": sensors.socket_power,
        "temperature": sensors.temperature,
        "clock": sensors.clock,
        "performance level": level or None,
    }
    if gpu.pci in sample.asleep:
        yield "asleep", "it has powered down, so its sensors are left alone"
    elif absent := _list(name for name, value in main.items() if value is None):
        yield "not seen", f"cannot read the GPU's {absent}"


def _memory(sample: Sample, gpu: Gpu) -> Iterator[Row]:
    host, held = sample.host_memory, sample.memory.get(gpu.pci)
    vram = "carve-out" if gpu.integrated else "VRAM"

    def each(sizes: Mapping[str, int], **forms: str) -> str:
        return _list(
            forms[name].format(format_size(sizes[name])) for name in forms if name in sizes
        )

    sizes = sample.mem_info.get(gpu.pci, {})
    if gpu.integrated and host and held:
        used, total = memory.pool_used(host, held), memory.pool_total(host, held)
        yield "memory pool", f"{format_size(used)} of {format_size(total)} used, by CPU and GPU"
    elif gpu.integrated:
        yield "RAM", each(sample.meminfo, MemTotal="{}", MemAvailable="{} available")
    if held:
        more = host and f"could take {format_size(memory.headroom(host, held))} more"
        yield "GPU memory", _list([f"holds {format_size(held.vram_used + held.gtt_used)}", more])
    else:
        yield "GPU memory", each(sizes, vram_used=f"{{}} in {vram}", gtt_used="{} in GTT")
    ttm = sample.ttm and f"TTM {format_size(sample.ttm.limit)}"
    yield "limits", _list([each(sizes, vram_total=f"{vram} {{}}", gtt_total="GTT {}"), ttm])


def _clients(before: Sample, sample: Sample, gpu: Gpu) -> Iterator[Row]:
    if not (clients := sample.clients):
        return
    shares: dict[str, float] = {}
    if before.clients and sample.time > before.time:
        for (pci, name, engine), seconds in clients.engine_seconds.items():
            earlier = before.clients.engine_seconds.get((pci, name, engine), seconds)
            if pci == gpu.pci:
                share = min((seconds - earlier) / (sample.time - before.time), 1)
                shares[name] = max(shares.get(name, 0), share)
    rocm = {process.name for process in clients.processes if process.uses_kfd}
    held = list(clients.memory_by_name(gpu.pci).items())
    lines = [
        _list(
            [
                f"{name} {format_size(size)}",
                name in rocm and "ROCm",
                shares.get(name) and f"{shares[name] * 100:.0f} % of an engine",
            ]
        )
        for name, size in held[:_CLIENTS_SHOWN]
    ]
    if rest := held[_CLIENTS_SHOWN:]:
        lines.append(f"others {format_size(sum(size for _, size in rest))}")
    for index, line in enumerate(lines or ["none"]):
        yield " " if index else "clients", line


def _kernel(sample: Sample, evidence: Evidence) -> Iterator[Row]:
    if events := sample.kernel_events:
        yield "kernel log", f"{incident_words.counts(events) or 'no GPU incident'} since boot"
        for line in incident_words.latest(events, evidence.faults, evidence.log_now):
            yield " ", line


def _agent(evidence: Evidence) -> Iterator[Row]:
    saved, now = evidence.saved, evidence.now
    if not evidence.has_agent:
        yield "agent", "none with a collector is running on this state directory"
    else:
        link = "connected to" if saved.connected else "cannot reach"
        job = saved.running_job and f"running job {saved.running_job[:8]}"
        spool = saved.spooled_reports and f"{saved.spooled_reports} reports to send"
        yield "agent", _list([f"{link} {saved.collector}", job, spool])
        yield "needs attention", saved.attention
        judged = saved.assess(now, evidence.log_now)
        causes = "; ".join(each.cause for each in judged.reasons if each.health == judged.health)
        yield "health", ": ".join(filter(None, [name_of(judged.health), causes]))
    groups: dict[str, list[str]] = {}
    for check in saved.checks:
        age = format_duration(max(round(now - check.time), 1))
        groups.setdefault(f"{check.runtime} on {check.device}", []).append(
            f"{check.check} {check.verdict} ({age} ago)"
        )
    for index, (place, checks) in enumerate(groups.items()):
        yield " " if index else "checks", f"{place}: {_list(checks)}"
