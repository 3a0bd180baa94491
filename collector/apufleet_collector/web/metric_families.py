"""Every metric that the collector exports. docs/reference/metrics.md is generated from this."""

from typing import NamedTuple

from apufleet import case_ids

# A host has some hundreds of timed cases, which would be too many series for a large fleet.
HEADLINES_A_HOST = 12
DEFAULT_HEADLINES = case_ids.HEADLINES
# The components of a stack that are labels.
VERSIONS = ("kernel", "rocm", "hip", "torch", "llama.cpp", "mesa", "ollama", "server")


class Family(NamedTuple):
    labels: tuple[str, ...]
    help: str


def _family(labels: str, help: str) -> Family:
    return Family(tuple(labels.split()), help)


_CASE = "host runtime device case variant"
# All are gauges.
FAMILIES = {
    "apufleet_collector_info": _family("version", "The collector's version."),
    "apufleet_database_up": _family("", "Whether the database can be read and written."),
    "apufleet_hosts": _family("state", "Hosts whose agent has ever connected."),
    "apufleet_jobs": _family("state", "Jobs that have not ended."),
    "apufleet_host_online": _family(
        "host sleeps", "Whether its agent is connected. Hosts labelled sleeps=true may be away."
    ),
    "apufleet_host_status": _family(
        "host state", "1 on offline, or else on the host's state, where a cordon counts as held."
    ),
    "apufleet_host_health": _family(
        "host health", "1 on the host's health: failing, untested, stale, degraded or healthy."
    ),
    "apufleet_host_health_reason": _family(
        "host health kind runtime",
        "1 for each kind of reason that a host has, with the health that it would give alone.",
    ),
    "apufleet_host_needs_attention": _family(
        "host", "1 while it takes no jobs until someone looks at it. Otherwise absent."
    ),
    "apufleet_host_joined_timestamp_seconds": _family("host", "When its agent first connected."),
    "apufleet_stack_info": _family(
        f"host runtime build {' '.join(VERSIONS).replace('.', '_')}",
        "What a runtime has now. The build is the same on every host with that software.",
    ),
    "apufleet_stack_change_timestamp_seconds": _family(
        "host runtime", "When a runtime's stack last changed. Absent if it never has."
    ),
    "apufleet_verdict": _family(
        "host runtime check device verdict",
        "1 on the worst of the latest verdicts of a check's cases.",
    ),
    "apufleet_verdict_timestamp_seconds": _family(
        "host runtime check device", "When the check last tested something, or else last ran."
    ),
    "apufleet_failure": _family(
        "host runtime check device build scope state",
        "1 for a failing check. The scope is build if most hosts of the build fail alike, or else "
        "host. The state is acknowledged if findings for all its failing cases are, or else open.",
    ),
    "apufleet_benchmark_value": _family(
        f"{_CASE} unit", "A headline case's main measurement: the median of its last three runs."
    ),
    "apufleet_benchmark_baseline_ratio": _family(
        _CASE, "Its speed over the host's own baseline. Below 1 is slower."
    ),
    "apufleet_benchmark_peer_ratio": _family(
        _CASE, "Its speed over the median of its peers. Below 1 is slower."
    ),
    "apufleet_findings": _family(
        "host kind state suspect build",
        "Open and acknowledged findings. The suspect is build, machine or unclear.",
    ),
    "apufleet_notifications_waiting": _family(
        "receiver", "Messages that have not reached a receiver yet."
    ),
    "apufleet_notification_failures": _family(
        "receiver", "Tries that have failed since a message last reached a receiver."
    ),
    "apufleet_notifications_dropped": _family(
        "receiver", "Messages that have been given up since one last reached a receiver."
    ),
}
