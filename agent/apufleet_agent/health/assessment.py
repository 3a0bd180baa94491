"""From stored verdicts and live faults to one of Nagios's four states. Pure functions."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

from apufleet.quantities import format_duration
from apufleet_agent.health.faults import FINAL, Faults
from apufleet_agent.health.state import BEAT_SECONDS, CheckStatus, SavedState
from apufleet_agent.telemetry.incidents import Incident

# All in seconds. A reset that works takes a few.
_RECOVERY = 30
# One lost message to the SMU logs no recovery; a hung SMU goes on complaining.
_SMU_QUIET = 120
# How long a new failure waits for the collector to say whether the build shares it.
_ANSWER = 120
_SILENCE = 4 * BEAT_SECONDS


class State(IntEnum):
    OK = 0
    WARNING = 1
    CRITICAL = 2
    UNKNOWN = 3


_WORST_FIRST = (State.CRITICAL, State.WARNING, State.UNKNOWN)


class Problem(NamedTuple):
    state: State
    # For programs; docs/reference/health.md lists them.
    kind: str
    text: str


@dataclass(frozen=True)
class Evidence:
    saved: SavedState
    faults: Faults
    # Whether an agent has the state directory, and whether the saved state is from this boot.
    running: bool
    this_boot: bool
    # The present: since 1970, on the monotonic clock, and on the kernel log's.
    now: float
    monotonic: float
    log_now: float


class Health(NamedTuple):
    state: State
    # The worst first.
    problems: Sequence[Problem]
    checks: Sequence[CheckStatus] = ()


def is_answering(saved: SavedState, monotonic: float) -> bool:
    return bool(saved.pid) and monotonic - saved.beat <= _SILENCE


def assess(evidence: Evidence, runtimes: Sequence[str], max_age: float) -> Health:
    """Judge the host by these runtimes, or by all. One that has been removed never counts."""
    saved = evidence.saved
    names = runtimes or list(saved.runtimes) or [each.runtime for each in saved.checks]
    checks = [each for each in saved.checks if each.runtime in names]
    problems = [_of_fault(each, evidence.log_now) for each in evidence.faults.unrecovered]
    problems += _of_agent(evidence)
    for check in checks:
        problems += _of_check(check, evidence, max_age)
    problems += _untested(saved, list(dict.fromkeys(names)), checks)
    problems.sort(key=lambda each: _WORST_FIRST.index(each.state))
    return Health(problems[0].state if problems else State.OK, problems, checks)


def _of_fault(fault: Incident, now: float) -> Problem:
    age = now - fault.seconds_since_boot
    what = f"{fault.kind} on {fault.pci or 'a GPU'} {_ago(age)}"
    lasted = fault.last_seconds - fault.seconds_since_boot
    if fault.kind == "smu" and (lasted < _RECOVERY or now - fault.last_seconds > _SMU_QUIET):
        return Problem(State.WARNING, "recovering", f"{what}: {fault.message}")
    if fault.kind in FINAL or age > _RECOVERY:
        return Problem(State.CRITICAL, "fault", f"{what}, not recovered: {fault.message}")
    return Problem(State.WARNING, "recovering", f"{what}, which may yet recover")


def _of_agent(evidence: Evidence) -> Iterator[Problem]:
    saved = evidence.saved
    if saved.attention and evidence.this_boot:
        yield Problem(State.CRITICAL, "stuck_worker", saved.attention)
    if not evidence.running:
        yield Problem(State.UNKNOWN, "agent", "no agent is taking jobs")
    elif not is_answering(saved, evidence.monotonic):
        yield Problem(State.UNKNOWN, "agent", "the agent has stopped writing down how it stands")
    if evidence.faults.blind:
        yield Problem(State.UNKNOWN, "blind", f"faults cannot be seen: {evidence.faults.blind}")


def _of_check(check: CheckStatus, evidence: Evidence, max_age: float) -> Iterator[Problem]:
    name, age = f"{check.check} ({check.runtime} on {check.device})", evidence.now - check.time
    job = f"job {check.job_id[:8]}"
    if check.quarantined:
        left_out = _listed([key.partition(" ")[2] for key in check.quarantined])
        yield Problem(State.WARNING, "quarantined", f"{name} is not tested in {left_out}")
    if check.verdict == "fail":
        what = f"{name} failed {_listed(sorted(check.failing)) or 'its cases'} {_ago(age)}, {job}"
        asking = evidence.running and evidence.saved.connected and not check.answered
        if check.is_shared:
            yield Problem(State.WARNING, "shared_failure", f"{what}, like most hosts on its build")
        elif asking and 0 <= age < _ANSWER:
            yield Problem(State.WARNING, "new_failure", f"{what}; asking if others do")
        else:
            yield Problem(State.CRITICAL, "own_failure", what)
        return
    warned = check.troubles.keys() - set(check.quarantined)
    if check.verdict == "warn" and (warned or not check.quarantined):
        yield Problem(State.WARNING, "warned", f"{name} warned, {job}")
    elif check.verdict not in ("pass", "warn", "skip"):
        yield Problem(State.UNKNOWN, "untested", f"{name} could not be tested, {job}")
    runtime = evidence.saved.runtimes.get(check.runtime)
    if runtime and runtime.build and check.build not in ("", runtime.build):
        yield Problem(State.WARNING, "stale", f"{name} has not run since the stack changed")
    elif max_age and age > max_age:
        yield Problem(State.WARNING, "stale", f"{name} last ran {_ago(age)}")


def _untested(
    saved: SavedState, names: Sequence[str], checks: Sequence[CheckStatus]
) -> Iterator[Problem]:
    if not names:
        yield Problem(State.UNKNOWN, "untested", "nothing has been tested")
    for name in names:
        runtime = saved.runtimes.get(name)
        # A pass on the CPU says nothing of the GPU.
        device = runtime.device.partition(":")[0] if runtime else ""
        ran = (each for each in checks if each.runtime == name and device in ("", each.device))
        if runtime and runtime.problem:
            yield Problem(State.UNKNOWN, "untested", f"runtime {name}: {runtime.problem}")
        elif all(each.verdict == "skip" for each in ran):
            where = f"{name} on {device}" if device else name
            yield Problem(State.UNKNOWN, "untested", f"nothing has been tested with {where}")


def _listed(names: Sequence[str]) -> str:
    return f"{names[0]} and {len(names) - 1} more" if len(names) > 1 else "".join(names)


def _ago(seconds: float) -> str:
    return f"{format_duration(max(round(seconds), 1))} ago"
