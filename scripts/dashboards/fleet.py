"""Which hosts need attention, and why. No chart has a line for each host."""

from functools import partial

from grafana_foundation_sdk.builders.dashboard import ThresholdsConfig
from grafana_foundation_sdk.models.dashboard import Dashboard

from scripts.dashboards import frame, panels
from scripts.dashboards.panels import HEALTHS, STATES, VERDICTS, setting, steps
from scripts.dashboards.queries import anywhere, chosen, labelled, numbered, or_zero

_ONLINE = f"max by (host) ({chosen('apufleet_host_online')})"
_WITH_HEALTH = {word: chosen("apufleet_host_health", f'health="{word}"') for word in HEALTHS}
# One series a host: the worse, while two collectors' scrapes disagree.
_HEALTH = numbered(_WITH_HEALTH, "host")
_MEANINGS = {
    "failing": "a case that stands failed, acknowledged or not, or a GPU that has not recovered",
    "untested": "basic cases that have not all run on the present build",
    "stale": "results that are too old",
    "degraded": "a finding that they are slow",
    "healthy": "a recent pass on the present build, and nothing against them",
}
_OPEN = 'state="open"'
_FINDINGS = chosen("apufleet_findings", _OPEN, 'kind!="improvement"')
# A day of every kind would be some 70 million samples for 1,000 hosts.
_GRAVE = "reset|reset_failed|ring_reset|ring_reset_failed|vram_lost|wedged|resume_failed"
_RESETS = chosen("apu_kernel_events_total", f'kind=~"{_GRAVE}"')
_FAULTS = chosen(
    "apu_kernel_events_total", f'kind!~"{_GRAVE}|coredump|killed_entity|memory_limit|other"'
)
_URGENCY = {"note": "yellow", "warning": "orange", "critical": "red"}


def _problems() -> str:
    """A series for each host, problem and detail, whose value is its place in _URGENCY."""
    failures = {
        scope: chosen("apufleet_failure", _OPEN, f'scope="{scope}"') for scope in ("host", "build")
    }
    stuck = chosen("apufleet_host_needs_attention")
    reason = partial(chosen, "apufleet_host_health_reason")
    failing = reason('health="failing"', 'kind!="stuck_worker"')
    unlisted = f"{failing} unless on (host, runtime) {chosen('apufleet_failure')}"
    absent = chosen("apufleet_host_online", 'sleeps="false"')
    # A new failure has its row as a failure.
    worse = chosen("apufleet_findings", _OPEN, 'kind!~"improvement|new_failure"')
    found = [
        ("critical", "Fails", failures["host"], "check"),
        ("critical", "Fails, as its whole build does", failures["build"], "check"),
        ("critical", "Takes no jobs", stuck, ""),
        ("critical", "Failing", unlisted, "kind"),
        ("critical", "GPU reset or lost in the last day", f"increase({_RESETS}[1d]) > 0", "kind"),
        ("warning", "GPU fault in the last hour", f"increase({_FAULTS}[1h]) > 0", "kind"),
        ("warning", "Open finding", worse, "kind"),
        ("warning", "Untested", reason('health="untested"'), "kind"),
        ("warning", "Offline", f"max by (host) ({absent}) == 0", ""),
        ("note", "Stale", reason('health="stale"'), "runtime"),
    ]
    parts = []
    for urgency, problem, series, detail in found:
        told = f'label_replace({series}, "detail", "$1", "{detail}", "(.*)")' if detail else series
        ones = f"group by (host, problem, detail) ({labelled(told, 'problem', problem)})"
        parts.append(f"{list(_URGENCY).index(urgency) + 1} * {ones}")
    return "\nor ".join(parts)


def _worry(colour: str) -> ThresholdsConfig:
    return steps("text", (1, colour))


def _counts() -> list[object]:
    tiles = [
        panels.number(
            word.capitalize(),
            f"Hosts with {_MEANINGS[word]}.",
            or_zero(f"count({_HEALTH} == {place})"),
            colours=_worry(colour),
        )
        for place, (word, colour) in enumerate(HEALTHS.items(), 1)
    ]
    about = "Each counts once in the tiles beside this, by the worst that holds, online or not."
    return [panels.number("Hosts", about, or_zero(f"count({_ONLINE})")), *reversed(tiles)]


def _summary() -> list[object]:
    queued = anywhere("apufleet_jobs", 'state="queued"')
    tiles = [
        panels.number(
            "Need attention",
            "Hosts with at least one row in the table below.",
            or_zero(f"count(group by (host) ({_problems()}))"),
            colours=_worry("orange"),
        ),
        panels.number(
            "Open findings",
            "Failures and confirmed changes for the worse that nobody has acknowledged.",
            or_zero(f"sum(max by (host, kind, state, suspect, build) ({_FINDINGS}))"),
            colours=_worry("orange"),
        ),
        panels.number(
            "Offline",
            "Hosts whose agent is not connected, with those that sleep, whatever their health.",
            or_zero(f"count({_ONLINE} == 0)"),
        ),
        panels.number("Queued jobs", "In the whole fleet.", or_zero(f"max({queued})")),
    ]
    return [tile.span(6) for tile in tiles]


def _attention() -> list[object]:
    problems = panels.table(
        "Who needs attention, and why",
        "Worst first. What is acknowledged is left out. docs/runbook.md says what to do.",
        f"sort_desc({_problems()})",
        {"Value": "Urgency", "host": "Host", "problem": "Problem", "detail": "Detail"},
        width=14,
    )
    words = setting("mappings", panels.words(_URGENCY))
    states = panels.chart(
        "Host states",
        "Scheduled checks run on idle hosts and, if they fit, beside a resident model.",
        "none",
        {"{{state}}": f"count by (state) ({_status()})"},
        width=10,
    )
    for state, colour in STATES.items():
        states.override_by_name(state, [panels.coloured(colour)])
    return [
        panels.painted(problems, "Urgency", words, setting("custom.width", 110)),
        panels.stacked(states).decimals(0).height(10),
    ]


def _status() -> str:
    """One series a host, even while two collectors' scrapes disagree."""
    return f"topk by (host) (1, max by (host, state) ({chosen('apufleet_host_status')}))"


def _results() -> list[object]:
    verdicts = {word: chosen("apufleet_verdict", f'verdict="{word}"') for word in VERDICTS}
    health = panels.table(
        "Health by host",
        "Worst first. `apufleet status` gives the reasons.",
        f"sort_desc({_HEALTH})",
        {"host": "Host", "Value": "Health"},
        width=8,
    )
    versions = ", ".join(["build", *frame.VERSIONS])
    return [
        panels.painted(health, "Health", setting("mappings", panels.words(HEALTHS))).height(12),
        panels.matrix(
            "Verdicts by host and check",
            "The worst among a host's runtimes and devices. A pass may be old, or of an old build.",
            f"sort_desc({numbered(verdicts, 'host, check')})",
            "check",
        )
        .height(12)
        .span(16),
        panels.table(
            "Stack versions",
            "A build also covers firmware and driver parameters: `apufleet stacks` shows those.",
            f"sort_desc(count by ({versions}) (max by (host, {versions}) "
            f"({chosen('apufleet_stack_info')})))",
            {"Value": "Hosts", "build": "Build"} | frame.VERSIONS,
            width=24,
        ),
    ]


def _hardware() -> list[object]:
    def spread(series: str) -> dict[str, str]:
        return {"highest": f"max({series})", "median": f"quantile(0.5, {series})"}

    busy = chosen("apu_gpu_busy_ratio")
    return [
        panels.chart(
            "GPU load",
            "The mean over hosts. Idle ROCm processes can pin a GPU at 100 %.",
            "percentunit",
            {"mean": f"avg({busy})"},
        )
        .min(0)
        .max(1),
        panels.chart(
            "GPU temperature",
            "Among the hosts that Prometheus scrapes.",
            "celsius",
            spread(chosen("apu_temperature_celsius", 'sensor="gfx"')),
        ),
        panels.chart(
            "Package power",
            "Of one host's whole package, CPU included.",
            "watt",
            spread(chosen("apu_socket_power_watts")),
        ).min(0),
    ]


def build() -> Dashboard:
    return frame.assemble(
        "Fleet",
        "Which hosts need attention and why, their health and what they run.",
        span="24h",
        refresh="1m",
        sections={
            "": [*_counts(), *_summary(), *_attention()],
            "Results": _results(),
            "Hardware": _hardware(),
        },
    )
