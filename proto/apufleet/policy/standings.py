"""Where a check stands on a host, and how each run changes that. Pure functions.

A case has an outcome, which only a later test of it replaces, and may have an obstacle, which
says why it was last not tested. So no skip, error or quarantine can end a failure.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace

from apufleet import case_fields, case_ids, known_issues
from apufleet.policy.check_runs import BRIEF, WHOLE, CheckRun, Place, kind_of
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

OUTCOMES = (CASE_STATE_PASSED, CASE_STATE_WARNED, CASE_STATE_FAILED, CASE_STATE_KNOWN_ISSUE)
WRONG = (CASE_STATE_FAILED, CASE_STATE_KNOWN_ISSUE)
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


def after(
    before: Standing | None, run: CheckRun, used_to_pass: Callable[[Key], bool] = lambda _: False
) -> Standing:
    """Return a standing with one more run. Only a collector knows all that used to pass."""
    standing = Standing(**run.place._asdict())
    if before is not None:
        standing.CopyFrom(before)
    cases = _CaseTable(standing)
    results = [(case, state_of(case)) for case in run.cases]
    cases.end_stages(run, results)
    cases.take(run, results, used_to_pass)
    if any(_is_test(case.id, state) for case, state in results):
        standing.tested.CopyFrom(run.run)
    if run.complete:
        cases.drop_removed(run)
        _complete(standing, run, results)
    cases.write(standing)
    standing.latest.CopyFrom(run.run)
    standing.runs += 1
    if not _is_as_shared(before, standing):
        standing.ClearField("shared")
    return standing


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

    def end_stages(
        self, run: CheckRun, results: Collection[tuple[CaseResult, CaseState.ValueType]]
    ) -> None:
        """Forget the stages that went wrong, which never pass by name, if a case got past them."""
        if not (self.outcomes or self.obstacles):
            return
        opened = {
            case.device
            for case, state in results
            # A plain "gpu" is a case that needs no device.
            if _is_test(case.id, state) and (case.device != "gpu" or run.complete)
        }
        if opened and run.task:
            opened.add(run.task.step.device)
        self._drop(lambda key, _: key[0] in opened and case_ids.is_stage(key[1]))

    def take(
        self,
        run: CheckRun,
        results: Iterable[tuple[CaseResult, CaseState.ValueType]],
        used_to_pass: Callable[[Key], bool],
    ) -> None:
        stamp = run.run.SerializeToString()
        params = tuple(sorted(run.task.params.items())) if run.task else ()
        marks = {state: _Entry(state, stamp) for state in CaseState.values()}
        all_brief = bool(run.task and run.task.step.brief)
        for case, state in results:
            key = (case.device, case.id)
            if state == CASE_STATE_PASSED and key not in self.outcomes:
                self.obstacles.pop(key, None)
            else:
                message = case.message.partition("\n")[0][:_MESSAGE_LENGTH]
                entry = _Entry(state, stamp, params, run.spec.seed, _budget(case), message)
                self._note(key, entry, case, used_to_pass)
            if key == run.harmed and run.run.fingerprint_digest:
                note = "`apufleet quarantine` lists it"
                self.obstacles[key] = _Entry(CASE_STATE_QUARANTINED, stamp, params, message=note)
            # Other parameters make other cases, which `quick` would never come back to.
            joins = (all_brief or case.brief) and not params and not case_ids.is_stage(key[1])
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
        devices, params = {device for device, _ in present}, tuple(sorted(task.params.items()))

        def is_gone(key: Key) -> bool:
            return key not in present and task.step.device in (key[0], kind_of(key[0]))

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
        if not params:
            self.brief = {key: entry for key, entry in self.brief.items() if not is_gone(key)}

    def _note(
        self, key: Key, entry: _Entry, case: CaseResult, used_to_pass: Callable[[Key], bool]
    ) -> None:
        outcome, obstacle = self.outcomes.get(key), self.obstacles.pop(key, None)
        if entry.state in (CASE_STATE_PASSED, CASE_STATE_WARNED) and _falls_short(outcome, case):
            self.obstacles[key] = replace(entry, state=CASE_STATE_LEFT_OUT)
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


def _is_test(case_id: str, state: CaseState.ValueType) -> bool:
    """Whether a result comes of really running a case."""
    if state not in OUTCOMES or case_id.startswith(case_ids.DOCTOR):
        return False
    return not case_ids.is_stage(case_id)


def _complete(
    standing: Standing, run: CheckRun, results: Collection[tuple[CaseResult, CaseState.ValueType]]
) -> None:
    assert run.task
    results = [*((case, state_of(case)) for case in run.earlier), *results]
    # A choice of cases may be of the doctor's rules alone.
    tested = any(
        _is_test(case.id, state) or (run.spec.cases and state in OUTCOMES)
        for case, state in results
    )
    if results and not tested:
        if run.task.selection in (WHOLE, BRIEF):
            why = next((case.message for case in run.cases if case.message), "no case ran")
            standing.nothing_tested = why.partition("\n")[0][:_MESSAGE_LENGTH]
        return
    if not run.spec.cases:
        standing.nothing_tested = ""
    new = Completion(device=run.task.step.device, selection=run.task.selection, run=run.run)
    others = [
        each
        for each in standing.completions
        if (each.device, each.selection) != (new.device, new.selection)
    ]
    # The sort keeps the order of age, and puts those that are never dropped last.
    kept = sorted([*others, new], key=lambda each: each.selection in (WHOLE, BRIEF))
    copies = [Completion.FromString(each.SerializeToString()) for each in kept]
    del standing.completions[:]
    standing.completions.extend(copies[-_MOST_COMPLETIONS:])


def _budget(case: CaseResult) -> int:
    text = case.details.get(case_fields.MEMORY_BUDGET, "")
    return int(text) if text.isascii() and text.isdigit() and len(text) < 19 else 0


def _falls_short(outcome: _Entry | None, case: CaseResult) -> bool:
    """Whether a case may have passed only since it had less memory than when it failed."""
    if outcome is None or outcome.state not in WRONG or not case_fields.is_cut_down(case):
        return False
    return not outcome.memory_budget or _budget(case) < _SAME_BUDGET * outcome.memory_budget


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
        entry = _Entry(group.state, stamp, params, group.seed, group.memory_budget)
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
        )
