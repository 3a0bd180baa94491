"""Where a check stands on a host, and how each run changes that. Pure functions.

A case has an outcome, which only a later test of it replaces, and may have an obstacle, which
says why it was last not tested. So no skip, error or quarantine can end a failure.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace

from apufleet import case_fields, case_ids, known_issues
from apufleet.policy.check_runs import BRIEF, WHOLE, CheckRun, Place, covers
from apufleet.policy.health_reasons import judging_options
from apufleet.v1 import result_pb2
from apufleet.v1.result_pb2 import CaseResult
from apufleet.v1.standing_pb2 import (
    CASE_STATE_ERROR,
    CASE_STATE_FAILED,
    CASE_STATE_KNOWN_ISSUE,
    CASE_STATE_LEFT_OUT,
    CASE_STATE_PASSED,
    CASE_STATE_QUARANTINED,
    CASE_STATE_UNSPECIFIED,
    CASE_STATE_UNSUPPORTED,
    CASE_STATE_WARNED,
    Cases,
    CaseState,
    Completion,
    Run,
    Standing,
)

# A case's device and id.
Key = tuple[str, str]
_Results = Collection[tuple[CaseResult, CaseState.ValueType]]

OUTCOMES = (CASE_STATE_PASSED, CASE_STATE_WARNED, CASE_STATE_FAILED, CASE_STATE_KNOWN_ISSUE)
WRONG = (CASE_STATE_FAILED, CASE_STATE_KNOWN_ISSUE)
_NOT_RUN = (CASE_STATE_ERROR, CASE_STATE_QUARANTINED, CASE_STATE_LEFT_OUT)
_MESSAGE_LENGTH = 500
# Each choice of cases or parameters has its own, and people try many.
_MOST_COMPLETIONS = 64
# Free memory is never quite the same twice.
_SAME_BUDGET = 0.9


@dataclass(frozen=True, slots=True)
class _Entry:
    """How one case fared. Cases whose entries are equal share a group in the message."""

    state: CaseState.ValueType
    # Serialized, so that it can be hashed.
    run: bytes
    params: tuple[tuple[str, str], ...] = ()
    seed: int = 0
    memory_budget: int = 0
    amounts: tuple[tuple[str, float], ...] = ()
    options: tuple[str, ...] = ()
    message: str = field(default="", compare=False)


def place_of(standing: Standing) -> Place:
    return Place(standing.runtime, standing.check, standing.device, standing.variant)


def state_of(case: CaseResult) -> CaseState.ValueType:
    match case.verdict:
        case result_pb2.VERDICT_PASS:
            return CASE_STATE_PASSED
        case result_pb2.VERDICT_FAIL:
            return CASE_STATE_FAILED
        case result_pb2.VERDICT_SKIP:
            return CASE_STATE_LEFT_OUT if case_fields.is_left_out(case) else CASE_STATE_UNSUPPORTED
        case result_pb2.VERDICT_WARN if case_fields.of(case).withheld:
            return CASE_STATE_QUARANTINED
        case result_pb2.VERDICT_WARN:
            return CASE_STATE_KNOWN_ISSUE if known_issues.is_known(case) else CASE_STATE_WARNED
    return CASE_STATE_ERROR


def groups(standing: Standing, *states: CaseState.ValueType) -> list[Cases]:
    return [group for group in standing.troubles if group.state in states]


def keys(cases: Iterable[Cases]) -> set[Key]:
    return {(group.device, case_id) for group in cases for case_id in group.ids}


def verdict(standing: Standing) -> str:
    """Sum a standing up in the word for a case's verdict."""
    states = {group.state for group in standing.troubles}
    if CASE_STATE_FAILED in states:
        return "fail"
    untested = bool(standing.nothing_tested) or not standing.HasField("tested")
    if CASE_STATE_ERROR in states or (untested and CASE_STATE_QUARANTINED in states):
        return "error"
    if states - {CASE_STATE_LEFT_OUT, CASE_STATE_UNSUPPORTED}:
        return "warn"
    return "skip" if untested else "pass"


def evidence(standing: Standing) -> Run:
    """Return the run that explains a standing's verdict."""
    for states in ([CASE_STATE_FAILED], [CASE_STATE_ERROR], [CASE_STATE_WARNED, *WRONG]):
        if found := groups(standing, *states):
            return found[-1].run
    tested = standing.HasField("tested") and not standing.nothing_tested
    return standing.tested if tested else standing.latest


def last_tested(standing: Standing) -> float:
    """Return when a check last tested something or, if it never has, when it last ran."""
    return (standing.tested if standing.HasField("tested") else standing.latest).time


def build_tested(standing: Standing) -> str:
    """Return the build that a check last tested. A part of it counts only if nothing more ran."""
    ended = (each for each in standing.completions if not each.narrowed)
    # A brief run of a check that has no brief case tests nothing.
    runs = (each.run for each in ended if each.selection != BRIEF or standing.brief)
    return max(runs, key=lambda run: run.time, default=standing.tested).build


def has_results(standing: Standing) -> bool:
    """Whether there is more to it than that the check has no brief case."""
    return standing.HasField("latest") or standing.HasField("tested")


def after(
    before: Standing | None, run: CheckRun, used_to_pass: Callable[[Key], bool] = lambda _: False
) -> Standing:
    """Return a standing with one more run. Only a collector knows all that used to pass."""
    standing = Standing(**run.place._asdict())
    if before is not None:
        standing.CopyFrom(before)
    cases = _CaseTable(standing)
    results = [(case, state_of(case)) for case in run.cases]
    whole = (
        [*((case, state_of(case)) for case in run.earlier), *results] if run.complete else results
    )
    cases.end_stages(run, whole)
    cases.take(run, results, used_to_pass)
    if run.complete:
        cases.drop_removed(run)
        _complete(standing, run, whole)
    if _tests(results) and not (run.complete and standing.nothing_tested and not run.spec.cases):
        standing.tested.CopyFrom(run.run)
    cases.write(standing)
    if whole:
        standing.latest.CopyFrom(run.run)
    standing.runs += 1
    if not _is_as_shared(before, standing):
        standing.ClearField("shared")
    return standing


def undated(standing: Standing, after: float) -> Standing:
    """Return a standing whose runs after this time have none, so that they are never recent."""
    changed = Standing()
    changed.CopyFrom(standing)
    runs = [changed.tested, changed.latest, *(group.run for group in changed.brief)]
    runs += (run for each in changed.completions for run in (each.run, each.full))
    for run in (each for each in runs if each.time > after):
        run.ClearField("time")
    return changed


def restate(standing: Standing, change: Callable[[Cases, str], Cases | None]) -> Standing:
    """Return a standing in which failures have become known issues, or the other way round.

    `change` takes a group and one of its ids, and gives that case's new state and message.
    """
    cases = _CaseTable(standing)
    for group in groups(standing, *WRONG):
        for case_id in group.ids:
            if (new := change(group, case_id)) is not None:
                key, message = (group.device, case_id), new.message[:_MESSAGE_LENGTH]
                cases.outcomes[key] = replace(cases.outcomes[key], state=new.state, message=message)
    changed = Standing()
    changed.CopyFrom(standing)
    cases.write(changed)
    return changed


class _CaseTable:
    """A standing's cases, one by one."""

    def __init__(self, standing: Standing) -> None:
        troubles = standing.troubles
        self.outcomes = _entries(each for each in troubles if each.state in OUTCOMES)
        self.obstacles = _entries(each for each in troubles if each.state not in OUTCOMES)
        self.brief = _entries(standing.brief)

    def write(self, standing: Standing) -> None:
        troubles = [*_groups(self.outcomes), *_groups(self.obstacles)]
        del standing.troubles[:], standing.brief[:]
        standing.troubles.extend(sorted(troubles, key=lambda group: group.run.time))
        standing.brief.extend(_groups(self.brief))

    def end_stages(self, run: CheckRun, results: _Results) -> None:
        """Forget the stages that went wrong, which never pass by name, if the run got past them."""
        if not (self.outcomes or self.obstacles):
            return
        tests = _tests(results)
        opened = {case.device for case in tests if case_fields.is_on_device(case)}
        reached = {case.device for case in tests}
        if run.task and (tests or (run.complete and not results)):
            reached.add(run.task.step.device)

        def is_past(key: Key, _: _Entry) -> bool:
            if not (case_ids.is_stage(key[1]) and key[0] in reached):
                return False
            # Which of several GPUs could not be opened is not known, so all must have been.
            is_open = key[0] in opened or bool(opened and run.complete)
            return is_open or not key[1].endswith("/open-device")

        self._drop(is_past)

    def take(self, run: CheckRun, results: _Results, used_to_pass: Callable[[Key], bool]) -> None:
        stamp, task = run.run.SerializeToString(), run.task
        params = tuple(sorted(task.params.items())) if task else ()
        values = task.step.params.items() if task else ()
        amounts = tuple(sorted((k, float(v)) for k, v in values if isinstance(v, int | float)))
        told = _Entry(CASE_STATE_FAILED, stamp, params, run.spec.seed, run.memory_budget, amounts)
        told = replace(told, options=tuple(judging_options(run.spec)))
        marks = {state: _Entry(state, stamp) for state in CaseState.values()}
        all_brief = bool(task and task.step.brief)
        for case, state in results:
            key = (case.device, case.id)
            if state == CASE_STATE_PASSED and key not in self.outcomes:
                self.obstacles.pop(key, None)
            else:
                message = case.message.partition("\n")[0][:_MESSAGE_LENGTH]
                self._note(key, replace(told, state=state, message=message), case, used_to_pass)
            if key == run.harmed and run.run.fingerprint_digest:
                note = f"it harmed the host (quarantine {run.quarantine or 'to come'})"
                self.obstacles[key] = _Entry(CASE_STATE_QUARANTINED, stamp, params, message=note)
            # Other parameters make other cases, which `quick` would never come back to.
            joins = (all_brief or case.brief) and not params and not case_ids.is_occasional(key[1])
            if joins or key in self.brief:
                if state in OUTCOMES or state == CASE_STATE_UNSUPPORTED:
                    self.brief[key] = marks[state]
                else:
                    self.brief.setdefault(key, _Entry(CASE_STATE_UNSPECIFIED, b""))

    def drop_removed(self, run: CheckRun) -> None:
        """Forget the cases that a complete run shows to be no longer in the check."""
        if not run.task or run.spec.cases:
            return
        task, results = run.task, (*run.earlier, *run.cases)
        present = {(case.device, case.id) for case in results}
        present |= {
            (case.device, case_id)
            for case in results
            if case_fields.NOT_EXAMINED in case.details
            for case_id in case.details[case_fields.NOT_EXAMINED].split(", ")
        }
        devices = {task.step.device, *(device for device, _ in present)}
        params = tuple(sorted(task.params.items()))

        def is_gone(key: Key) -> bool:
            return key not in present and covers(task.step.device, key[0])

        def is_removed(key: Key, entry: _Entry) -> bool:
            # A brief run shows only that a case is not brief, but applies all the doctor's rules.
            listed = not task.step.brief or key[1].startswith(case_ids.DOCTOR)
            if entry.state in WRONG:
                # A GPU that has gone from the bus has mended nothing.
                listed &= entry.params == params and key[0] in devices
                listed &= not case_ids.is_stage(key[1])
            elif params:
                listed &= entry.params == params
            else:
                listed |= key in self.brief
            return listed and is_gone(key)

        self._drop(is_removed)
        for key in [] if params else list(filter(is_gone, self.brief)):
            del self.brief[key]
            if key[0] not in devices:
                stamp, note = run.run.SerializeToString(), "that GPU was not found"
                self.obstacles[key] = _Entry(CASE_STATE_UNSUPPORTED, stamp, message=note)

    def _note(
        self, key: Key, entry: _Entry, case: CaseResult, used_to_pass: Callable[[Key], bool]
    ) -> None:
        outcome, obstacle = self.outcomes.get(key), self.obstacles.pop(key, None)
        worked = entry.state in (CASE_STATE_PASSED, CASE_STATE_WARNED)
        if worked and outcome and (note := _why_no_proof(outcome, entry, case)):
            self.obstacles[key] = replace(entry, state=CASE_STATE_LEFT_OUT, message=note)
        elif entry.state == CASE_STATE_PASSED:
            del self.outcomes[key]
        elif entry.state in OUTCOMES:
            self.outcomes[key] = entry
        elif entry.state in (CASE_STATE_ERROR, CASE_STATE_QUARANTINED):
            self.obstacles[key] = entry
        else:
            # Many cases are always skipped, and that is no news.
            brief = self.brief.get(key)
            ran = outcome or (brief and brief.state in OUTCOMES) or used_to_pass(key)
            lapsed = obstacle and obstacle.state in (CASE_STATE_LEFT_OUT, CASE_STATE_UNSUPPORTED)
            if ran or lapsed or (entry.state == CASE_STATE_LEFT_OUT and (brief or case.brief)):
                self.obstacles[key] = entry

    def _drop(self, wanted: Callable[[Key, _Entry], bool]) -> None:
        for table in (self.outcomes, self.obstacles):
            for key in [key for key, entry in table.items() if wanted(key, entry)]:
                del table[key]


def _tests(results: _Results) -> list[CaseResult]:
    """List the results that come of really running a case."""
    ran = (case for case, state in results if state in OUTCOMES)
    return [case for case in ran if not case_ids.is_occasional(case.id)]


def _has_tested(run: CheckRun, results: _Results) -> bool:
    """Whether a complete run tested its device or, if it has no case for that, anything."""
    if any(map(case_fields.is_on_device, _tests(results))):
        return True
    for_device = any(case_fields.is_on_device(case) for case, _ in results)
    return not for_device and any(state in OUTCOMES for _, state in results)


def _complete(standing: Standing, run: CheckRun, results: _Results) -> None:
    assert run.task
    if results and not _has_tested(run, results):
        if run.task.selection in (WHOLE, BRIEF):
            said = (case.message for case, state in results if state not in OUTCOMES)
            why = next(filter(None, said), "no case ran")
            standing.nothing_tested = why.partition("\n")[0][:_MESSAGE_LENGTH]
        # A check that has never applied to the host cannot fall behind there.
        if standing.HasField("tested") or any(state in _NOT_RUN for _, state in results):
            return
    elif not run.spec.cases:
        standing.nothing_tested = ""
    by_choice = {
        (each.device, each.selection): Completion.FromString(each.SerializeToString())
        for each in standing.completions
    }
    device, selection = choice = run.task.step.device, run.task.selection
    by_choice[choice] = new = by_choice.pop(choice, Completion(device=device, selection=selection))
    new.run.CopyFrom(run.run)
    new.narrowed = bool(run.spec.cases)
    # An agent leaves a hazardous case out of every unattended run on a host that is in use.
    lacking = (case for case, state in results if state in _NOT_RUN)
    if all(case_fields.of(case).withheld == result_pb2.WITHHELD_HAZARDOUS for case in lacking):
        new.full.CopyFrom(run.run)
    # The sort keeps the order of age, and puts those that are never dropped last.
    kept = sorted(by_choice.values(), key=lambda each: each.selection in (WHOLE, BRIEF))
    del standing.completions[:]
    standing.completions.extend(kept[-_MOST_COMPLETIONS:])


def _why_no_proof(outcome: _Entry, now: _Entry, case: CaseResult) -> str:
    """Say how a case was asked for less than when it failed, so that its pass shows nothing."""
    if outcome.state not in WRONG:
        return ""
    if now.state == CASE_STATE_WARNED and "--strict" in set(outcome.options) - set(now.options):
        return "it only warned, but without the --strict under which it failed"
    less = _less_than(outcome, now, case)
    return less and f"it passed, but with less {less} than when it failed"


def _less_than(outcome: _Entry, now: _Entry, case: CaseResult) -> str:
    enough = outcome.memory_budget and now.memory_budget >= _SAME_BUDGET * outcome.memory_budget
    if case_fields.is_cut_down(case) and not enough:
        return "memory"
    changed, amounts = dict(outcome.params + now.params), dict(now.amounts)
    less = (
        name for name, was in outcome.amounts if name in changed and amounts.get(name, was) < was
    )
    return next(less, "")


def _is_as_shared(before: Standing | None, now: Standing) -> bool:
    """Whether the collector's word on the failures before a run holds for those after it."""
    if before is None or not before.HasField("shared"):
        return False
    old, new = (
        {
            (group.run.build, *key)
            for group in groups(each, CASE_STATE_FAILED)
            for key in keys([group])
        }
        for each in (before, now)
    )
    return bool(new) and (new <= old if before.shared else old <= new)


def _entries(cases: Iterable[Cases]) -> dict[Key, _Entry]:
    found: dict[Key, _Entry] = {}
    for group in cases:
        params, stamp = tuple(sorted(group.params.items())), group.run.SerializeToString()
        asked = tuple(sorted(group.amounts.items())), tuple(group.options)
        entry = _Entry(group.state, stamp, params, group.seed, group.memory_budget, *asked)
        device = group.device
        found |= dict.fromkeys(((device, case_id) for case_id in group.ids), entry)
        found[device, group.ids[0]] = replace(entry, message=group.message)
    return found


def _groups(entries: Mapping[Key, _Entry]) -> Iterator[Cases]:
    found = defaultdict(list)
    for (device, case_id), entry in entries.items():
        # Each quarantine's message has its id.
        own = entry.message if entry.state == CASE_STATE_QUARANTINED else ""
        found[device, entry, own].append(case_id)
    for (device, entry, _), ids in found.items():
        yield Cases(
            state=entry.state,
            ids=ids,
            device=device,
            run=Run.FromString(entry.run),
            message=entry.message,
            params=dict(entry.params),
            seed=entry.seed,
            memory_budget=entry.memory_budget,
            amounts=dict(entry.amounts),
            options=entry.options,
        )
