"""The one rule for whether a candidate stack may be rolled out. Pure functions."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from apufleet import case_fields, case_ids, known_issues, stacks
from apufleet.policy import check_runs, slowdowns
from apufleet.policy.comparison import is_tested, is_timed
from apufleet.v1.comparison_pb2 import Subject
from apufleet.v1.job_pb2 import JOB_STATE_FINISHED, Attempt, Job, JobState
from apufleet.v1.qualification_pb2 import (
    DECISION_GO,
    DECISION_NO_GO,
    DECISION_UNDECIDED,
    HostComparison,
    Qualification,
    Remark,
    SpeedChange,
)
from apufleet.v1.result_pb2 import (
    BETTER_LOWER,
    CONDITIONS_DISTURBED,
    VERDICT_ERROR,
    VERDICT_FAIL,
    WITHHELD_QUARANTINED,
    CaseResult,
)
from apufleet.verdicts import KNOWN_FAULT

# By the kind of remark, the gravest first: what it calls for.
KINDS = {
    **dict.fromkeys(("incident", "broke", "backend_gone", "slower"), DECISION_NO_GO),
    **dict.fromkeys(("not_run", "little_in_common", "not_tested", "noisy"), DECISION_UNDECIDED),
    **dict.fromkeys(("fails_on_both", "known_issue", "now_skipped"), DECISION_GO),
    **dict.fromkeys(("mended", "backend_new", "faster"), DECISION_GO),
}
# The share of the reference's cases, and of its timings, that the candidate must have too.
_IN_COMMON = 0.9
# A gain must surely be this large to be worth a line.
_FASTER = 0.03
# Incidents that say nothing of the stack under test.
_OF_THE_HOST = ("out_of_memory", "memory_limit", "killed_entity", "display", "thermal")
# A worker's exit has the id of whichever check ran last, so here it goes by one name.
_EXIT = "exit"

# A case's id, device and variant.
_Key = tuple[str, str, str]
# A kind of remark, a case's id and the text.
_Said = tuple[str, str, str]


@dataclass
class Sides:
    """One host's jobs so far, oldest first, with their results."""

    before: Subject
    after: Subject
    before_jobs: list[Job] = field(default_factory=list)
    after_jobs: list[Job] = field(default_factory=list)
    # What the candidate is taken to be, if the choice of the reference rests on that.
    build: str = ""
    # Why the host cannot take part.
    problem: str = ""


def judge(hosts: Iterable[Sides], limit: float) -> Qualification:
    found = Qualification(max_slowdown=limit)
    remarks = []
    for sides in hosts:
        compared, said = _of_host(sides, limit)
        found.hosts.append(compared)
        remarks += [
            Remark(decision=KINDS[kind], kind=kind, host=sides.after.host, case_id=case, text=text)
            for kind, case, text in said
        ]
    found.remarks.extend(sorted(remarks, key=lambda each: list(KINDS).index(each.kind)))
    least = DECISION_GO if found.hosts else DECISION_UNDECIDED
    found.decision = min([least, *(each.decision for each in remarks)])
    return found


def unshared_seeds(sides: Sides) -> Iterator[tuple[bool, int, list[str]]]:
    """Yield the seeds that one side kept from earlier failures, and that the other must try too.

    Each comes after whether the candidate is to run it, and before the ids of its cases.
    """
    old, new = _results(sides.before_jobs), _results(sides.after_jobs)
    for is_candidate, own, other in ((False, old, new), (True, new, old)):
        by_seed = defaultdict(list)
        for key in sorted(own.keys() & other.keys()):
            seed = other[key][0].details.get("kept_seed", "")
            if seed.isdecimal() and not any(map(_is_wrong, own[key])):
                by_seed[int(seed) % 2**32].append(key[0])
        yield from ((is_candidate, seed, ids) for seed, ids in by_seed.items())


def unsettled(sides: Sides, limit: float) -> list[SpeedChange]:
    """List the speeds that another round on this host could settle."""
    compared, said = _of_host(sides, limit)
    if any(kind in ("incident", "not_run") for kind, _, _ in said):
        return []
    rounds = sum(job.spec.seed == sides.after_jobs[0].spec.seed for job in sides.after_jobs)
    # More rounds add nothing to a last build's timings, and a busy host disturbs them all.
    least = slowdowns.RUNS_TO_CLEAR * (rounds >= slowdowns.RUNS_TO_REFUSE)
    return [it for it in compared.speeds if it.decision == DECISION_UNDECIDED and it.runs >= least]


def _of_host(sides: Sides, limit: float) -> tuple[HostComparison, list[_Said]]:
    compared = HostComparison(
        before=sides.before,
        after=sides.after,
        before_job_ids=[job.id for job in sides.before_jobs],
        after_job_ids=[job.id for job in sides.after_jobs],
    )
    if sides.problem:
        return compared, [("not_run", "", sides.problem)]
    old, new = _results(sides.before_jobs), _results(sides.after_jobs)
    said = list(_shortfalls(sides.before_jobs, "reference"))
    has_reference = not said
    said += [*_shortfalls(sides.after_jobs, "candidate", sides.build), *_incidents(sides)]
    if not (sides.before_jobs and sides.after_jobs):
        return compared, said or [("not_run", "", "it has not run on both sides yet")]
    components = (
        stacks.of_job(jobs[0]).components for jobs in (sides.before_jobs, sides.after_jobs)
    )
    if all(both := list(components)):
        compared.stack_changes.extend(stacks.differences(*both))
    is_whole = not any(map(_was_cut_short, sides.before_jobs))
    for key in {**old, **new}:
        had_chance = has_reference and (is_whole or key in old)
        said += _of_case(key[0], old.get(key, ()), new.get(key, ()), had_chance)
    said += [*_checks_left_out(old, "reference"), *_checks_left_out(new, "candidate")]
    was, now = ({key for key, runs in side.items() if _counts(runs)} for side in (old, new))
    compared.cases_in_common = len(was & now)
    compared.speeds.extend(sorted(_speeds(old, new, limit), key=lambda each: each.change))
    said += filter(None, (_of_speed(each, limit) for each in compared.speeds))
    timed, now_timed = (sum(any(map(is_timed, it)) for it in side.values()) for side in (old, new))
    measured = sum(bool(each.runs) for each in compared.speeds)
    if len(was & now) < max(_IN_COMMON * len(was), len(now) / 2, 1):
        text = f"the reference tested {len(was):,} cases, the candidate {len(now):,}"
        said.append(("little_in_common", "", f"{text}, and both {len(was & now):,}"))
    elif measured < _IN_COMMON * max(timed, now_timed / 2):
        text = f"only {measured:,} of {max(timed, now_timed):,} speeds"
        said.append(("little_in_common", "", f"{text} were measured alike on an undisturbed host"))
    else:
        gone = sorted(was - new.keys())
        said += (("now_skipped", key[0], "the candidate has no such case") for key in gone)
    return compared, said


def _results(jobs: Sequence[Job]) -> dict[_Key, list[CaseResult]]:
    found = defaultdict(list)
    for case in (case for job in jobs for case in job.cases):
        case_id = _EXIT if is_exit(case) else case.id
        found[case_id, case.device, case.variant].append(case)
    return dict(found)


def _counts(runs: Sequence[CaseResult]) -> bool:
    """Whether it is a real case that was tested."""
    return not case_ids.is_occasional(runs[0].id) and any(map(is_tested, runs))


def _was_cut_short(job: Job) -> bool:
    is_harmed = any(attempt.harm.reason for attempt in job.attempts)
    return is_harmed or any("not_run" in case.details for case in job.cases)


def _checks_left_out(results: Mapping[_Key, Sequence[CaseResult]], side: str) -> Iterator[_Said]:
    """Yield a remark for each check of which nothing ran, although it could another time."""
    tested = {runs[0].check for runs in results.values() if any(map(is_tested, runs))}
    lacking = (runs[0] for runs in results.values() if runs[0].check not in tested)
    for check, case in {it.check: it for it in lacking if case_fields.is_left_out(it)}.items():
        yield "not_tested", check, f"the {side} ran none of its cases: {_headline(case)}"


def _shortfalls(jobs: Sequence[Job], side: str, build: str = "") -> Iterator[_Said]:
    for job in jobs:
        if job.state != JOB_STATE_FINISHED or (job.verdict == VERDICT_ERROR and not _errs(job)):
            state = JobState.Name(job.state).removeprefix("JOB_STATE_").lower()
            why = f": {job.reason}" * bool(job.reason)
            yield "not_run", "", f"the {side}'s job {job.id[:8]} is {state}{why}"
        elif (last := job.attempts[-1] if job.attempts else None) and _stopped_early(last):
            # A failure among its results has taken the place of the job's own reason.
            yield "not_run", "", f"the {side}'s job {job.id[:8]} was given up: {last.reason}"
    if len({build, *(stacks.build_of(stacks.of_job(job).components) for job in jobs)} - {""}) > 1:
        yield "not_run", "", f"the {side}'s build changed while it was being compared"


def _stopped_early(attempt: Attempt) -> bool:
    """Harm ends a job early too, but that is an incident."""
    return bool(attempt.outcome) and not (attempt.harm.reason or check_runs.ran_to_its_end(attempt))


def _errs(job: Job) -> bool:
    """Whether its own results explain its being an error."""
    return any(case.verdict == VERDICT_ERROR and case.device for case in job.cases)


def _incidents(sides: Sides) -> Iterator[_Said]:
    """What the reference causes too is not held against the candidate."""

    def seen(jobs: Sequence[Job]) -> dict[tuple[str, str], str]:
        found = {}
        for attempt in (attempt for job in jobs for attempt in job.attempts):
            events = (each for each in attempt.kernel_events if each.kind not in _OF_THE_HOST)
            if attempt.harm.reason:
                found[attempt.harm.case_id, ""] = attempt.harm.reason
            else:
                found |= {("", each.kind): f"the kernel logged: {each.message}" for each in events}
        return found

    usual = seen(sides.before_jobs)
    for key, text in seen(sides.after_jobs).items():
        yield "fails_on_both" if key in usual else "incident", key[0], text
        if key in usual and not key[1]:
            yield "not_tested", key[0], "it ended the job, so the later cases did not run"


def _of_case(
    case_id: str, old: Sequence[CaseResult], new: Sequence[CaseResult], had_chance: bool
) -> Iterator[_Said]:
    """`had_chance` is whether the reference got as far as this case."""
    yield from ((kind, case_id, text) for kind, text in _of_answers(old, new, had_chance))
    if lost := _lost_work(old, new):
        yield lost[0], case_id, lost[1]
    was, now = ({each.definition for each in runs if is_timed(each)} for runs in (old, new))
    if was and now and not was & now:
        yield "not_tested", case_id, "the two sides timed different work"
    if old and new and "fused" in old[0].details and "fused" in new[0].details:
        had, has = (set(runs[0].details["fused"].split(", ")) - {"none"} for runs in (old, new))
        yield from (("backend_gone", case_id, f"{name} has gone") for name in sorted(had - has))
        yield from (("backend_new", case_id, f"{name} now works") for name in sorted(has - had))


def _of_answers(
    old: Sequence[CaseResult], new: Sequence[CaseResult], had_chance: bool
) -> Iterator[tuple[str, str]]:
    was_wrong, wrong = (next(filter(_is_wrong, runs), None) for runs in (old, new))
    worked, works = ([each for each in runs if is_tested(each)] for runs in (old, new))
    if not wrong:
        if was_wrong and works and not any(map(case_fields.is_cut_down, new)):
            yield "mended", f"it failed with: {_headline(was_wrong)}"
        return
    # A known fault has a way round it, so it does not excuse a plain failure.
    is_old = was_wrong and (KNOWN_FAULT in wrong.details or KNOWN_FAULT not in was_wrong.details)
    if not worked and (any(map(_is_untried, old)) or not had_chance):
        yield "not_run", f"only the candidate ran it, and failed: {_headline(wrong)}"
    elif not is_old:
        yield "known_issue" if known_issues.is_known(wrong) else "broke", _headline(wrong)
    elif all(map(_is_wrong, works)) and not all(map(_is_wrong, worked[-1:])):
        yield "noisy", f"the reference failed it once, and has passed since: {_headline(wrong)}"
    else:
        yield "fails_on_both", _headline(wrong)
    if was_wrong and (rest := wrong.details.get("not_run")):
        yield "not_tested", f"it kept this from running: {rest}"


def _lost_work(old: Sequence[CaseResult], new: Sequence[CaseResult]) -> tuple[str, str] | None:
    """Return a remark if the candidate has not run a case, or as much of it as the reference."""
    worked, works = ([each for each in runs if is_tested(each)] for runs in (old, new))
    if new and not works and new[0].verdict == VERDICT_ERROR:
        return "not_tested", _headline(new[0])
    if any(map(_is_quarantined, new)) and not (works or worked):
        kind = "fails_on_both" if any(map(_is_quarantined, old)) else "not_tested"
        return kind, _headline(new[0])
    if not (new and worked) or any(map(_is_wrong, new)):
        return None
    count, skipped = case_fields.skipped_part(works[0]) if works else (math.inf, new[0])
    if count <= max(case_fields.skipped_part(each)[0] for each in worked):
        is_smaller = case_fields.is_cut_down(works[0]) and all(
            _size(works[0]) < _IN_COMMON * _size(each) for each in worked
        )
        return ("not_tested", _headline(works[0])) if is_smaller else None
    is_lost = case_fields.is_declined(skipped) and not any(map(_is_wrong, old))
    kind = "not_tested" if _is_untried(skipped) else "broke" if is_lost else "now_skipped"
    return kind, _headline((works or new)[0])


def _size(case: CaseResult) -> float:
    """Return the bytes that a case of memory has covered."""
    return next((each.value for each in case.measurements if each.name == "size"), 0)


def _is_quarantined(case: CaseResult) -> bool:
    return case_fields.of(case).withheld == WITHHELD_QUARANTINED


def _is_untried(case: CaseResult) -> bool:
    return case.verdict == VERDICT_ERROR or case_fields.is_left_out(case)


def _is_wrong(case: CaseResult) -> bool:
    """A known fault or issue only warns, but is as wrong as any failure."""
    is_known = KNOWN_FAULT in case.details or known_issues.is_known(case)
    return case.verdict == VERDICT_FAIL or is_known or is_exit(case)


def is_exit(case: CaseResult) -> bool:
    """Whether the worker crashed or hung at its exit, as a user's program then does."""
    return case.id == f"{case.check}/{_EXIT}"


def _headline(case: CaseResult) -> str:
    return case.message.partition("\n")[0]


def _speeds(
    old: Mapping[_Key, Sequence[CaseResult]], new: Mapping[_Key, Sequence[CaseResult]], limit: float
) -> Iterator[SpeedChange]:
    levels = {}
    for key in old.keys() & new.keys():
        like = next(filter(is_timed, new[key]), None)
        if like and any(is_timed(each) and each.definition == like.definition for each in old[key]):
            before, after = (_levels(side[key], like) for side in (old, new))
            levels[key] = before, after
    deviation = slowdowns.noise(side for both in levels.values() for side in both)
    for (case_id, device, variant), (before, after) in sorted(levels.items()):
        if not (before and after):
            yield SpeedChange(
                case_id=case_id, device=device, variant=variant, decision=DECISION_UNDECIDED
            )
            continue
        found = slowdowns.interval(before, after, deviation)
        yield SpeedChange(
            case_id=case_id,
            device=device,
            variant=variant,
            change=math.expm1(found.change),
            low=math.expm1(found.low),
            high=math.expm1(found.high),
            runs=min(len(before), len(after)),
            decision=slowdowns.decide_after(found, limit, len(before), len(after)),
        )


def _levels(runs: Sequence[CaseResult], like: CaseResult) -> list[float]:
    """Of the undisturbed timings that measured the same work."""
    timed = (each for each in runs if is_timed(each) and each.definition == like.definition)
    values = (each.measurements[0] for each in timed if each.conditions != CONDITIONS_DISTURBED)
    return [math.log(each.value) * (-1 if each.better == BETTER_LOWER else 1) for each in values]


def _of_speed(speed: SpeedChange, limit: float) -> _Said | None:
    if not speed.runs:
        return "noisy", speed.case_id, "other work disturbed all of one side's timings"
    change, low, high = (f"{100 * each:+.0f}" for each in (speed.change, speed.low, speed.high))
    runs = f"{speed.runs} run{'s' * (speed.runs != 1)}"
    text = f"its speed changed by {change} % ({low} to {high}), over {runs}"
    if speed.decision == DECISION_NO_GO:
        return "slower", speed.case_id, text
    if speed.decision == DECISION_UNDECIDED:
        few = speed.runs < slowdowns.RUNS_TO_CLEAR
        why = "too few to tell" if few else f"which leaves a loss of {100 * limit:g} % open"
        return "noisy", speed.case_id, f"{text}, {why}"
    return ("faster", speed.case_id, text) if speed.low > _FASTER else None
