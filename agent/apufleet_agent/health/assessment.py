"""From a host's health and its agent's own state to one of Nagios's four states. Pure functions."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

import msgspec

from apufleet.quantities import format_duration
from apufleet.v1 import health_pb2
from apufleet.v1.health_pb2 import Health, HealthReason
from apufleet_agent.health.faults import Faults
from apufleet_agent.health.state import BEAT_SECONDS, CheckStatus, SavedState
from apufleet_agent.health.without_collector import LocalRuns

# Seconds for which a new failure waits for the collector to say whether the build shares it.
_ANSWER = 120
_SILENCE = 4 * BEAT_SECONDS


class State(IntEnum):
    OK = 0
    WARNING = 1
    CRITICAL = 2
    UNKNOWN = 3


_STATES = {
    health_pb2.HEALTH_FAILING: State.CRITICAL,
    health_pb2.HEALTH_UNTESTED: State.UNKNOWN,
    health_pb2.HEALTH_STALE: State.WARNING,
    health_pb2.HEALTH_DEGRADED: State.WARNING,
    health_pb2.HEALTH_HEALTHY: State.OK,
}
# These warn whatever the health: no host should be drained for them, and none is quite well.
_WARNING_KINDS = ("shared_failure", "new_failure", "recovering", "quarantined")


class Problem(NamedTuple):
    state: State
    # For programs; docs/reference/health.md lists them.
    kind: str
    text: str
    command: str = ""


@dataclass(frozen=True)
class Evidence:
    saved: SavedState
    faults: Faults
    # Whether an agent has the state directory, and whether the saved state is from this boot.
    running: bool
    this_boot: bool
    # The present: by the collector's clock, on the monotonic clock, and on the kernel log's.
    now: float
    monotonic: float
    log_now: float
    # The file of a collector's agent that is not running, if that keeps `run` from counting.
    in_the_way: str = ""
    # Set on a host with no collector, where `saved` comes from `run`.
    local: LocalRuns | None = None

    @property
    def has_agent(self) -> bool:
        # A killed agent leaves its pid in the file.
        return self.running and bool(self.saved.pid)


class Status(NamedTuple):
    state: State
    # The worst first.
    problems: Sequence[Problem]
    checks: Sequence[CheckStatus] = ()
    health: Health.ValueType = health_pb2.HEALTH_UNSPECIFIED
    # On a host with no collector: what was tested, or another way to end the first problem.
    remark: str = ""


def is_answering(saved: SavedState, monotonic: float) -> bool:
    return bool(saved.pid) and monotonic - saved.beat <= _SILENCE


def assess(evidence: Evidence, runtimes: Sequence[str], max_age: float | None) -> Status:
    """Judge the host by these runtimes, or by all."""
    attention = evidence.saved.attention if evidence.this_boot else ""
    saved = msgspec.structs.replace(evidence.saved, faults=evidence.faults, attention=attention)
    checks = [each for each in saved.checks if each.runtime in (runtimes or [each.runtime])]
    health, reasons = saved.assess(evidence.now, evidence.log_now, runtimes, max_age)
    found = [(each.health, _problem(each, evidence, checks)) for each in reasons]
    # What the agent cannot vouch for matters more than a warning, and less than a known cause.
    found += [(health_pb2.HEALTH_DEGRADED, each) for each in _of_agent(evidence)]
    # A fault is news, even on a host that is untested.
    ranked = [(health_pb2.HEALTH_FAILING if p.kind == "recovering" else h, p) for h, p in found]
    ranked.sort(key=lambda each: (each[1].state != State.CRITICAL, each[0], not each[1].state))
    problems = [problem for _, problem in ranked]
    state = problems[0].state if problems else State.OK
    remark = _remark(evidence.local, state, reasons, runtimes) if evidence.local else ""
    if evidence.in_the_way:
        remark = (
            f"`run` does not count here; to do without a collector, remove {evidence.in_the_way}"
        )
    return Status(state, problems, checks, health, remark)


def _remark(
    local: LocalRuns, state: State, reasons: Sequence[HealthReason], runtimes: Sequence[str]
) -> str:
    if state == State.OK:
        names = [name for name in local.in_use if name in (runtimes or [name])]
        return "tested " + " and ".join(local.origins[name].source for name in names)
    if not (reasons and (name := reasons[0].runtime)):
        return ""
    # A host's only runtime that merely waits for a run needs no other way out.
    if len(local.origins) == 1 and reasons[0].kind in ("untested", "stale"):
        return ""
    return f"or, if that was only a trial: {local.forget_command(name)}"


def _problem(reason: HealthReason, evidence: Evidence, checks: Sequence[CheckStatus]) -> Problem:
    kind, text = reason.kind, ": ".join(filter(None, [reason.cause, reason.detail]))
    if reason.health == health_pb2.HEALTH_UNTESTED:
        kind = "untested"
    age = evidence.now - reason.time.seconds
    if reason.health == health_pb2.HEALTH_FAILING and reason.HasField("time"):
        job = f", job {reason.job_id[:8]}" if reason.job_id else ""
        text += f" ({format_duration(max(round(age), 1))} ago{job})"
    asking = evidence.running and evidence.saved.connected and abs(age) < _ANSWER
    if kind == "own_failure" and asking:
        own = [c for c in checks if (c.runtime, c.check) == (reason.runtime, reason.checks[0])]
        if any(each.failing and not each.answered for each in own if each.job_id == reason.job_id):
            kind, text = "new_failure", f"{text}; asking if others do"
    state = State.WARNING if kind in _WARNING_KINDS else _STATES.get(reason.health, State.UNKNOWN)
    local = evidence.local
    command = local.run_command(reason.command, reason.runtime) if local else reason.command
    return Problem(state, kind, text, command)


def _of_agent(evidence: Evidence) -> Iterator[Problem]:
    if evidence.local and evidence.local.problem:
        yield Problem(State.UNKNOWN, "error", evidence.local.problem)
    elif not evidence.running:
        if not (evidence.local and evidence.local.in_use):
            yield Problem(State.UNKNOWN, "agent", "no agent is taking jobs")
    elif not is_answering(evidence.saved, evidence.monotonic):
        yield Problem(State.UNKNOWN, "agent", "the agent has stopped saying how it stands")
    if evidence.faults.blind:
        yield Problem(State.UNKNOWN, "blind", f"faults cannot be seen: {evidence.faults.blind}")
