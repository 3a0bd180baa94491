"""One host's hardware over time, with its jobs and stack changes marked."""

from grafana_foundation_sdk.models.dashboard import Dashboard

from scripts.dashboards import frame, panels
from scripts.dashboards.panels import HEALTHS, STATES, VERDICTS, chart, number, setting, steps
from scripts.dashboards.queries import numbered, own

_DASHED = [
    setting("custom.lineStyle", {"fill": "dash", "dash": [10, 10]}),
    setting("custom.fillOpacity", 0),
]


def _top(metric: str, *matchers: str, by: str = "host") -> str:
    """A line goes on when the host's address changes. Of several GPUs, it shows the highest."""
    return f"max by ({by}) ({own(metric, *matchers)})"


def _rate(metric: str, by: str) -> str:
    return f"sum by ({by}) (rate({own(metric)}[$__rate_interval]))"


def _state() -> str:
    """The collector's word, which knows of cordons and absence, or else the agent's own."""
    said = {
        metric: numbered({state: own(metric, f'state="{state}"') for state in STATES}, "host")
        for metric in ("apufleet_host_status", "apufleet_host_state")
    }
    return " or ".join(said.values())


def _summary() -> list[object]:
    used = f"{_top('apu_memory_pool_used_bytes')} / {_top('apu_memory_pool_bytes')}"
    health = numbered(
        {word: own("apufleet_host_health", f'health="{word}"') for word in HEALTHS}, "host"
    )
    return [
        number(
            "Health", "As the collector judges it. `apufleet hosts NAME` says why.", health
        ).mappings(panels.words(HEALTHS)),
        panels.timeline(
            "Health over time", "A host keeps its health while offline.", health, "health", HEALTHS
        ).span(20),
        number("State", "Whether checks may run now.", _state()).mappings(panels.words(STATES)),
        number("GPU load", "Activity of the GPU.", _top("apu_gpu_busy_ratio"), "percentunit"),
        number("Power", "The whole package.", _top("apu_socket_power_watts"), "watt"),
        number(
            "Temperature", "Of the GPU.", _top("apu_temperature_celsius", 'sensor="gfx"'), "celsius"
        ),
        number(
            "Memory in use",
            "Of the one pool, by CPU and GPU together.",
            used,
            "percentunit",
            steps("text", (0.95, "red")),
        ),
        number(
            "Headroom",
            "What the GPU could still allocate.",
            _top("apu_gpu_memory_headroom_bytes"),
            "bytes",
        ),
        panels.timeline(
            "State over time",
            "Resident is a loaded model that does no work. Held is a hold or a cordon.",
            _state(),
            "state",
            STATES,
        ),
    ]


def _load() -> list[object]:
    load = {
        "GPU": _top("apu_gpu_busy_ratio"),
        "CPU": f"avg({own('apu_core_busy_ratio')})",
        "video": _top("apu_video_busy_ratio"),
    }
    power = {
        "package": _top("apu_socket_power_watts"),
        "{{part}}": _top("apu_power_watts", by="part"),
    }
    clocks = {
        "{{clock}}": _top("apu_clock_hertz", 'clock=~"gfx|memory|fabric"', by="clock"),
        "gfx limit": _top("apu_clock_limit_hertz", 'clock="gfx"'),
    }
    npu = {
        "mean": f"avg({own('apu_npu_busy_ratio')})",
        "busiest column": _top("apu_npu_busy_ratio"),
    }
    return [
        chart(
            "Load",
            "Idle ROCm processes can pin the GPU at 100 %, so read it beside gfx power.",
            "percentunit",
            load,
        )
        .min(0)
        .max(1),
        chart("Power by part", "The package includes the parts.", "watt", power).min(0),
        chart(
            "Temperatures",
            "By sensor.",
            "celsius",
            {"{{sensor}}": _top("apu_temperature_celsius", by="sensor")},
        ),
        chart("Clocks", "With the limit that the firmware now puts on the GPU.", "rothz", clocks)
        .min(0)
        .override_by_name("gfx limit", _DASHED),
        chart(
            "Throttle reasons",
            "Firmware ticks a second, of no known length: a limiter is active while above zero. "
            "spl, sppt and fppt are power limits, and thm is heat.",
            "short",
            {"{{reason}}": _rate("apu_throttle_ticks_total", "reason")},
        ).min(0),
        chart("NPU", "Activity of the NPU's columns.", "percentunit", npu).min(0).max(1),
    ]


def _memory() -> list[object]:
    gpu = f"sum by (host) ({_top('apu_gpu_memory_used_bytes', by='host, pci, domain')}"
    gpu += f" and on (host, pci) {own('apu_memory_pool_bytes')})"
    pool = {
        "GPU": gpu,
        "everything else": f"clamp_min({_top('apu_memory_pool_used_bytes')} - {gpu}, 0)",
        "pool": _top("apu_memory_pool_bytes"),
    }
    apart = setting("custom.stacking", {"mode": "none", "group": "A"})
    room = {
        "headroom": _top("apu_gpu_memory_headroom_bytes"),
        "ceiling": _top("apu_gpu_memory_ceiling_bytes"),
    }
    holders = {"{{process}}": _top("apu_client_memory_bytes", by="process")}
    return [
        panels.stacked(
            chart("The one pool", "The GPU's memory comes out of the same RAM.", "bytes", pool)
        ).override_by_name("pool", [*_DASHED, apart, panels.coloured("text")]),
        panels.stacked(
            chart("Who holds it", "GPU memory by process, vram and gtt together.", "bytes", holders)
        ),
        chart(
            "Room for the GPU",
            "What it could still allocate, and the most that it could ever hold.",
            "bytes",
            room,
        )
        .min(0)
        .override_by_name("ceiling", _DASHED),
    ]


def _health() -> list[object]:
    verdicts = {word: own("apufleet_verdict", f'verdict="{word}"') for word in VERDICTS}
    table = panels.table(
        "Verdicts",
        "As each check stands. `apufleet jobs --host NAME` lists the runs behind them.",
        f"sort_desc({numbered(verdicts, 'check, runtime, device')})",
        {"check": "Check", "runtime": "Runtime", "device": "Device", "Value": "Verdict"},
    )
    incidents = f"sum by (kind) (increase({own('apu_kernel_events_total')}[$__rate_interval])) > 0"
    reasons = {word: own("apufleet_host_health_reason", f'health="{word}"') for word in HEALTHS}
    why = panels.table(
        "Reasons",
        "Worst first, with the health that each would give alone. A healthy one is a warning.",
        f"sort_desc({numbered(reasons, 'kind, runtime')})",
        {"Value": "Health", "kind": "Kind", "runtime": "Runtime"},
        width=24,
    )
    return [
        panels.painted(why, "Health", setting("mappings", panels.words(HEALTHS))).height(6),
        panels.painted(table, "Verdict", setting("mappings", panels.words(VERDICTS))).height(8),
        chart(
            "Kernel events",
            "GPU incidents in the kernel log. `apufleet events --host NAME` has their text.",
            "none",
            {"{{kind}}": f"round({incidents})"},
            width=12,
        )
        .min(0)
        .decimals(0)
        .draw_style("points")
        .show_points("always")
        .point_size(8)
        .no_value("None seen"),
        panels.table(
            "Stacks",
            "What each runtime has now.",
            _top("apufleet_stack_info", by=", ".join(["runtime", "build", *frame.VERSIONS])),
            {"runtime": "Runtime", "build": "Build"} | frame.VERSIONS,
        ).height(7),
        panels.timeline(
            "Sources",
            "While the agent cannot read a source, the charts that rest on it are empty.",
            f"1 + {_top('apufleet_source_up', by='source')}",
            "{{source}}",
            {"unreadable": "red", "read": "green"},
        )
        .span(12)
        .height(7),
    ]


def build() -> Dashboard:
    running = own("apufleet_job_running")
    jobs = frame.annotation(
        "Jobs",
        "blue",
        # The second term finds a job that fell between two steps.
        f"max by (host) ({running} > 0 or max_over_time({running}[$__interval]) > 0)",
        "apufleet job",
        "on {{host}}",
    )
    changes = frame.stack_changes(
        own("apufleet_stack_change_timestamp_seconds"), own("apufleet_stack_info")
    )
    return frame.assemble(
        "Host",
        "One host's load, memory, power and health.",
        span="6h",
        refresh="30s",
        sections={
            "": _summary(),
            "Load, power and heat": _load(),
            "Memory": _memory(),
            "Health": _health(),
        },
        annotations=[jobs.step("15s"), changes],
    )
