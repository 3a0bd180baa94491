"""The one rule for a host's health, which the agent and the collector both apply."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from apufleet import case_ids
from apufleet.policy import health_reasons as reasons
from apufleet.policy import standings
from apufleet.policy.check_runs import BRIEF, WHOLE, Place, covers, kind_of
from apufleet.quantities import format_duration
from apufleet.v1 import standing_pb2 as states
from apufleet.v1.health_pb2 import (
    HEALTH_FAILING,
    HEALTH_HEALTHY,
    HEALTH_STALE,
    HEALTH_UNTESTED,
    Health,
    HealthReason,
)
from apufleet.v1.standing_pb2 import Cases, Completion, Requirement, Run, Standing

# All in seconds. A host has a day after a tick in which to fall idle.
_GRACE = 86400
MAX_AGE = 7 * 86400 + _GRACE
# A time further ahead than this came from a wrong clock, and shows nothing to be recent.
AHEAD = 3600
_BLOCKING = (states.CASE_STATE_ERROR, states.CASE_STATE_QUARANTINED, states.CASE_STATE_KNOWN_ISSUE)
# By the state of its cases: a warning's kind, and what follows the check's name.
_WARNINGS = (
    ((states.CASE_STATE_KNOWN_ISSUE,), "known_issue", "has a known issue"),
    ((states.CASE_STATE_QUARANTINED,), "quarantined", "has a quarantined case"),
    ((states.CASE_STATE_ERROR,), "not_run", "could not run in full"),
    ((states.CASE_STATE_LEFT_OUT, states.CASE_STATE_UNSUPPORTED), "skipped", "now skips cases"),
    ((states.CASE_STATE_WARNED,), "warned", "warns"),
)


class RuntimeFacts(NamedTuple):
    name: str
    # The device of jobs that name none.
    device: str
    # Empty until its fingerprint has been read.
    build: str
    problem: str
    # If not, the device is the CPU wherever the host shows no GPU.
    device_named: bool = False
    # The host's checks that it cannot run.
    lacks: Collection[str] = ()
    # If not, another has taken its place, and only its failures count.
    in_use: bool = True
    # If so, its failures are only warnings.
    trial: bool = False


class Facts(NamedTuple):
    """All that a host is judged from."""

    host: str
    runtimes: Sequence[RuntimeFacts]
    # The checks that the host has, and those of them that have basic cases.
    checks: Collection[str]
    basic_checks: Sequence[str]
    standings: Sequence[Standing] = ()
    requirements: Sequence[Requirement] = ()
    # Reasons that only one side can work out: findings of speed, and the agent's faults.
    reported: Sequence[HealthReason] = ()
    # Why the host takes no jobs until someone sees to it.
    attention: str = ""
    # As in HealthRecord.
    had_gpu: bool = False


class Assessment(NamedTuple):
    health: Health.ValueType
    # The worst first, and then warnings.
    reasons: Sequence[HealthReason]


class _Gap(NamedTuple):
    """Why one check leaves a host untested or stale. Checks with one cause share a reason."""

    health: Health.ValueType
    cause: str
    detail: str = ""
    run: Run = Run()
    cases: Sequence[Cases] = ()
    # Whether it was tried and could not run, so that waiting will not mend it.
    blocked: bool = False


def name_of(health: Health.ValueType) -> str:
    """Return a word such as "failing"."""
    known = health and health in Health.values()
    return Health.Name(health).removeprefix("HEALTH_").lower() if known else "unknown"


def place_asked(asked: Requirement) -> Place:
    return Place(asked.runtime, asked.check, kind_of(asked.device), asked.variant)


def by_runtimes(facts: Facts, names: Collection[str]) -> Facts:
    """Keep only these runtimes, if any are named. Whoever names one on trial asks about it."""
    named = [each._replace(trial=False) for each in facts.runtimes if each.name in names]
    return facts._replace(runtimes=named) if names else facts


def assess(facts: Facts, now: float, max_age: float | None = None) -> Assessment:
    """Judge a host by its runtimes. `max_age` replaces every limit on age, and 0 lifts them."""
    runtimes = {each.name: each for each in facts.runtimes}
    counting = {
        standings.place_of(each): each
        for each in facts.standings
        if each.runtime in runtimes and each.check in facts.checks
        if each.check not in runtimes[each.runtime].lacks
    }
    found = [each for each in facts.reported if not each.runtime or each.runtime in runtimes]
    if facts.attention:
        cause = "a worker is stuck, so the host needs a reboot"
        found.append(
            HealthReason(
                health=HEALTH_FAILING, kind="stuck_worker", cause=cause, detail=facts.attention
            )
        )
    for standing in counting.values():
        if standing.troubles:
            found += failures(facts.host, standing, runtimes[standing.runtime].device)
    if all(each.trial for each in facts.runtimes) or not facts.basic_checks:
        found.append(
            HealthReason(health=HEALTH_UNTESTED, kind="untested", cause="no test is known")
        )
    clock = _Clock(now, max_age)
    for runtime in facts.runtimes:
        if runtime.in_use and not runtime.trial:
            found += _of_runtime(facts, runtime, counting, clock)
    told = {
        (each.runtime, each.cases[0])
        for each in found
        if each.health == HEALTH_UNTESTED and each.cases
    }
    for standing in counting.values():
        if standing.troubles and runtimes[standing.runtime].in_use:
            warnings = _warnings(facts.host, standing, runtimes[standing.runtime].device)
            found += (each for each in warnings if (each.runtime, each.cases[0]) not in told)
    trials = {each.name for each in facts.runtimes if each.trial}
    found = [_on_trial(each) if each.runtime in trials else each for each in found]
    found.sort(key=lambda each: each.health)
    return Assessment(found[0].health if found else HEALTH_HEALTHY, found)


def _on_trial(reason: HealthReason) -> HealthReason:
    warning = HealthReason()
    warning.CopyFrom(reason)
    warning.health, warning.kind = HEALTH_HEALTHY, "trial"
    warning.cause = f"on trial: {reason.cause}"
    return warning


def failures(host: str, standing: Standing, usual_device: str = "") -> Iterator[HealthReason]:
    """Yield the reasons for a check's failing cases: one for each command that reruns them."""
    by_params = defaultdict(list)
    for group in standings.groups(standing, states.CASE_STATE_FAILED):
        by_params[tuple(sorted(group.params.items()))].append(group)
    kind = "shared_failure" if standing.shared else "own_failure"
    for failed in by_params.values():
        command = _rerun(host, standing, failed, usual_device)
        reason = reasons.of_cases(HEALTH_FAILING, kind, "fails", standing, failed, command)
        if standing.shared:
            reason.cause += f", as on most hosts of build {failed[-1].run.build}"
        yield reason


class _Clock(NamedTuple):
    now: float
    max_age: float | None

    def complaint(self, time: float, limit: float) -> str:
        """Say how a time fails to be recent, or nothing if it is recent."""
        limit = limit if self.max_age is None else self.max_age or math.inf
        if limit == math.inf:
            return ""
        if not 0 < time <= self.now + AHEAD:
            return "last ran while the clock was wrong"
        return f"last ran over {format_duration(limit)} ago" if self.now - time > limit else ""


def _of_runtime(
    facts: Facts, runtime: RuntimeFacts, counting: Mapping[Place, Standing], clock: _Clock
) -> Iterator[HealthReason]:
    """Yield the reasons for which a runtime is untested or stale."""
    name, kind = runtime.name, kind_of(runtime.device)
    quick = ["quick", "--runtime", name]
    if runtime.problem or not runtime.build:
        yield HealthReason(
            health=HEALTH_UNTESTED,
            kind="not_run" if runtime.problem else "untested",
            cause=f"runtime {name} " + ("cannot start" if runtime.problem else "has not been read"),
            detail=runtime.problem,
            command=reasons.submit(facts.host, quick),
            runtime=name,
        )
        return
    if kind == "cpu" and not runtime.device_named and facts.had_gpu:
        yield reasons.gpu_gone(facts.host, name)
        return
    limits: defaultdict[str, list[float]] = defaultdict(list)
    asked: defaultdict[tuple[str, ...], dict[str, _Gap]] = defaultdict(dict)
    for each in facts.requirements:
        if each.runtime != name:
            continue
        runs_basics = each.check in facts.basic_checks and each.selection in (WHOLE, BRIEF)
        runs_basics &= not each.variant and each.device in (runtime.device, kind)
        if runs_basics and each.max_age:
            limits[each.check].append(each.max_age)
        if runs_basics and each.selection == BRIEF:
            continue
        if gap := _of_requirement(each, counting.get(place_asked(each)), runtime, clock):
            asked[tuple(each.options)].setdefault(each.check, gap)
    basic = {}
    for check in (each for each in facts.basic_checks if each not in runtime.lacks):
        standing = counting.get(Place(name, check, kind, ""))
        if gap := _of_basics(standing, runtime, clock, min(limits[check], default=MAX_AGE)):
            basic[check] = gap
    for gap, checks in _by_cause(basic):
        yield _reason(gap, checks, name, reasons.submit(facts.host, quick))
    for options, gaps in asked.items():
        for gap, checks in _by_cause(gaps):
            yield _reason(gap, checks, name, reasons.submit(facts.host, options))


def _of_basics(
    standing: Standing | None, runtime: RuntimeFacts, clock: _Clock, limit: float
) -> _Gap | None:
    def gap(how: str, detail: str = "") -> _Gap:
        return _Gap(HEALTH_UNTESTED, how.format(reasons.where(runtime.name)), detail)

    def could_not(detail: str, run: Run, cases: Sequence[Cases] = ()) -> _Gap:
        found = gap("the basic cases could not all run {}", detail)
        return found._replace(run=run, cases=cases, blocked=True)

    never = "the basic cases have not all run {}"
    if standing is None:
        return gap(never)
    brief = [group for group in standing.brief if covers(runtime.device, group.device)]
    if blocked := _blocked(standing, runtime.device, brief or None):
        return could_not(_message(blocked), blocked[-1].run, blocked)
    if standing.nothing_tested:
        return could_not(standing.nothing_tested, standing.latest)
    # Only a run that has gone to its end shows which cases there are.
    if not (ended := _completions(standing, runtime.device, (WHOLE, BRIEF))):
        return gap(never)
    # An agent of the first release does not say which cases of a whole run are brief.
    runs = [group.run for group in brief] or [_latest(each.full for each in ended)]
    if any(run.build != runtime.build for run in runs):
        behind = [group for group in brief if group.run.build != runtime.build]
        skipped = standings.groups(standing, states.CASE_STATE_LEFT_OUT)
        skipped = [each for each in skipped if each.run.build == runtime.build]
        if left_out := _among(skipped, standings.keys(behind)):
            return could_not(_message(left_out), left_out[-1].run, left_out)
        if not all(run.build for run in runs):
            return gap(never)
        return gap(f"{never} since its build changed", f"the build is now {runtime.build}")
    if brief:
        runs = [group.run for group in brief if group.state != states.CASE_STATE_UNSUPPORTED]
    if not runs:
        return could_not("all are skipped as unsupported", standing.latest)
    for run in sorted(runs, key=lambda run: run.time):
        if complaint := clock.complaint(run.time, limit):
            cause = f"the basic cases {reasons.where(runtime.name)} {complaint}"
            return _Gap(HEALTH_STALE, cause, run=run)
    return None


def _of_requirement(
    asked: Requirement, standing: Standing | None, runtime: RuntimeFacts, clock: _Clock
) -> _Gap | None:
    def gap(health: Health.ValueType, how: str, detail: str = "") -> _Gap:
        where = reasons.where(asked.runtime, asked.variant)
        return _Gap(health, f"schedule {asked.schedule}'s checks {where} {how}", detail)

    standing = Standing() if standing is None else standing
    selections = (BRIEF, WHOLE) if asked.selection == BRIEF else (asked.selection,)
    ended, detail = _completions(standing, asked.device, selections), standing.nothing_tested
    if not (ended or asked.since):
        return None
    if asked.required:
        blocked, tried = _blocked(standing, asked.device, ()), [each.run.build for each in ended]
        if blocked or detail or runtime.build not in (each.full.build for each in ended):
            if not (blocked or detail or runtime.build in tried):
                return gap(HEALTH_UNTESTED, "have not all run on the present build")
            blocked = blocked or standings.groups(standing, states.CASE_STATE_QUARANTINED)
            detail = _message(blocked) if blocked else detail or "cases erred or were left out"
            found = gap(HEALTH_UNTESTED, "could not all run", detail)
            return found._replace(cases=blocked, blocked=True)
    if not (asked.max_age or asked.period):
        return None
    limit = asked.max_age or max(MAX_AGE, asked.period + _GRACE)
    if not ended:
        late = clock.complaint(min(asked.since, clock.now), limit)
        return gap(HEALTH_STALE, "are overdue, and have tested nothing", detail) if late else None
    run = _latest(each.run for each in ended)
    complaint = clock.complaint(run.time, limit)
    return gap(HEALTH_STALE, complaint, detail)._replace(run=run) if complaint else None


def _blocked(standing: Standing, device: str, wanted: Sequence[Cases] | None) -> list[Cases]:
    """List what has stopped the whole check, or these of its cases. None stands for all."""
    found = []
    for group in standing.troubles:
        if group.state not in _BLOCKING:
            continue
        if not (covers(device, group.device) or covers(group.device, device)):
            continue
        if any(case_ids.is_stage(each) and not each.endswith("/exit") for each in group.ids):
            found.append(group)
        elif group.state != states.CASE_STATE_KNOWN_ISSUE:
            found += [group] if wanted is None else _among([group], standings.keys(wanted))
    return found


def _among(cases: Sequence[Cases], wanted: Collection[standings.Key]) -> list[Cases]:
    return [group for group in cases if any((group.device, each) in wanted for each in group.ids)]


def _message(cases: Sequence[Cases]) -> str:
    return ": ".join(filter(None, [cases[-1].ids[0], cases[-1].message]))


def _completions(standing: Standing, device: str, selections: Collection[str]) -> list[Completion]:
    return [
        each
        for each in standing.completions
        if each.selection in selections and covers(each.device, device)
    ]


def _latest(runs: Iterable[Run]) -> Run:
    return max(runs, key=lambda run: run.time)


def _by_cause(gaps: Mapping[str, _Gap]) -> list[tuple[_Gap, list[str]]]:
    """Join the gaps of checks that have one cause, under the oldest of them."""
    checks = defaultdict(list)
    for check, gap in gaps.items():
        checks[gap.cause].append(check)
    joined = []
    for names in checks.values():
        oldest = min((gaps[name] for name in names), key=lambda gap: gap.run.time)
        others = [group for name in names if gaps[name] is not oldest for group in gaps[name].cases]
        joined.append((oldest._replace(cases=[*others, *oldest.cases]), names))
    return joined


def _reason(gap: _Gap, checks: Sequence[str], runtime: str, command: str) -> HealthReason:
    quarantined = [each for each in gap.cases if each.state == states.CASE_STATE_QUARANTINED]
    reason = HealthReason(
        health=gap.health,
        kind="not_run" if gap.blocked else name_of(gap.health),
        cause=gap.cause,
        detail="; ".join(filter(None, [", ".join(checks), gap.detail])),
        command=reasons.lifting(quarantined, command),
        runtime=runtime,
        checks=checks,
        cases=gap.cases[-1].ids[:1] if gap.cases else (),
        case_count=sum(len(group.ids) for group in gap.cases),
    )
    return reasons.dated(reason, gap.run)


def _warnings(host: str, standing: Standing, usual_device: str) -> Iterator[HealthReason]:
    present = {group.state for group in standing.troubles}
    for wanted, kind, what in _WARNINGS:
        if present.intersection(wanted):
            cases = standings.groups(standing, *wanted)
            command = _rerun(host, standing, cases, usual_device)
            yield reasons.of_cases(HEALTH_HEALTHY, kind, what, standing, cases, command)


def _rerun(host: str, standing: Standing, cases: Sequence[Cases], usual_device: str) -> str:
    """Return the command that runs the whole check again, as it ran for the last of these cases."""
    device = "" if standing.device == usual_device else standing.device
    options = reasons.options(standing.runtime, device, standing.variant, cases[-1].params)
    options += cases[-1].options
    if cases[-1].state in standings.WRONG:
        options += ["--seed", str(cases[-1].seed)]
    quarantined = standings.groups(standing, states.CASE_STATE_QUARANTINED)
    own = _among(quarantined, standings.keys(cases)) if quarantined else []
    return reasons.lifting(own, reasons.submit(host, [standing.check, *options]))
