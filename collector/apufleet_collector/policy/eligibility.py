"""Whether a waiting job may start, and if not, why. Pure functions."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, NamedTuple

_NOT_FREE = ("busy", "held", "unknown")


@dataclass(frozen=True)
class AgentState:
    """What an agent last said about its host. The fields are columns of `hosts`."""

    # None while it would accept a job that does not wait for idleness.
    not_ready_reason: str | None = None
    state: str | None = None
    state_reason: str = ""
    wait_reason: str = ""
    withheld_runtimes: Mapping[str, str] = field(default_factory=dict)
    attention: str = ""
    # HealthReasons, as they are stored. None for an agent that does not judge its health.
    reasons: Sequence[Mapping[str, Any]] | None = None

    @property
    def willingness(self) -> tuple[bool, bool, frozenset[str]]:
        """The part of the state that decides which jobs the agent takes, without its texts."""
        withheld = frozenset(self.withheld_runtimes)
        return self.not_ready_reason is None, not self.wait_reason, withheld


class ScheduleLimits(NamedTuple):
    """What a schedule allows at one moment."""

    name: str
    priority: int
    paused: bool
    # Why its window is not open. Empty if it is, or if there is none.
    shut: str
    closes_at: datetime | None
    max_hosts: int
    running: int

    @property
    def full(self) -> bool:
        return 0 < self.max_hosts <= self.running


class Candidate(NamedTuple):
    """A queued job, with its host and its schedule as they are now."""

    id: int
    public_id: str
    host_id: int
    host: str
    status: AgentState
    cordon_reason: str | None
    run_now: bool
    # None if it uses no GPU.
    gpu_runtime: str | None
    schedule_id: int | None
    limits: ScheduleLimits | None
    # Whether an operator fired its schedule, so that neither a pause nor a window holds it.
    forced: bool
    rerun: bool = False


def precedence(job: Candidate) -> tuple[bool, int, bool, int]:
    """Return a sort key that puts first the job that a host should run first."""
    return not job.run_now, -job.limits.priority if job.limits else 0, bool(job.limits), job.id


def obstacles(job: Candidate) -> list[str]:
    """List all that keeps the job from starting on an online host with nothing else to run."""
    found = [_of_host(job)]
    if job.cordon_reason is not None and (job.limits or job.rerun):
        found.append(f"{job.host} is {cordon_text(job.cordon_reason)}")
    if limits := job.limits:
        if not job.forced:
            found += [f"schedule {limits.name} is paused" if limits.paused else "", limits.shut]
        if limits.full:
            found.append(f"schedule {limits.name} has reached its max_hosts of {limits.max_hosts}")
    return [text for text in found if text]


def cordon_text(reason: str) -> str:
    return f"cordoned: {reason}" if reason else "cordoned"


def _of_host(job: Candidate) -> str:
    status = job.status
    if status.not_ready_reason is not None:
        return f"{job.host} is not ready: {status.not_ready_reason}"
    if job.run_now:
        return ""
    if status.wait_reason:
        if status.state in _NOT_FREE:
            return f"{job.host} is {status.state}: {status.state_reason or status.wait_reason}"
        return f"{job.host} is not free: {status.wait_reason}"
    if job.gpu_runtime is not None and job.gpu_runtime in status.withheld_runtimes:
        why = status.withheld_runtimes[job.gpu_runtime]
        return f"{job.host} withholds GPU work in runtime {job.gpu_runtime}: {why}"
    return ""
