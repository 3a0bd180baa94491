"""The agent's own state, as series."""

from collections.abc import Iterator

from apufleet import __version__
from apufleet.verdicts import WORST_FIRST, verdict_name
from apufleet_agent.health.state import SavedState
from apufleet_agent.idleness.states import STATES
from apufleet_agent.metrics.families import Series


def agent_series(state: str, saved: SavedState | None) -> Iterator[Series]:
    """Yield the agent's own series. `saved` is None for a plain exporter, which has no jobs."""
    yield "apufleet_agent_info", (__version__,), 1
    for each in STATES:
        yield "apufleet_host_state", (each,), each == state
    if saved is None:
        return
    yield "apufleet_collector_connected", (), saved.connected
    yield "apufleet_spool_reports", (), saved.spooled_reports
    yield "apufleet_spool_bytes", (), saved.spooled_bytes
    yield "apufleet_job_running", (), bool(saved.running_job)
    yield "apufleet_needs_attention", (), bool(saved.attention)
    for outcome, count in saved.attempts.items():
        yield "apufleet_attempts_total", (outcome,), count
    for check in saved.checks:
        labels = (check.check, check.runtime, check.device)
        yield "apufleet_check_last_run_timestamp_seconds", labels, check.time - saved.clock_offset
        for verdict in map(verdict_name, WORST_FIRST):
            yield "apufleet_check_verdict", (*labels, verdict), verdict == check.verdict
