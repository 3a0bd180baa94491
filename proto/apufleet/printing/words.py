"""The parts of a job, each as a few words."""

import re
import time
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from google.protobuf.timestamp_pb2 import Timestamp

from apufleet import follow_ups, stacks, verdicts
from apufleet.policy.health import name_of
from apufleet.printing.terminal import Styled, safe
from apufleet.quantities import format_duration, format_quantity
from apufleet.v1 import job_pb2, result_pb2
from apufleet.v1.event_pb2 import KernelEvent
from apufleet.v1.health_pb2 import HEALTH_HEALTHY, Health, HealthReason
from apufleet.v1.host_pb2 import Fingerprint, HostState
from apufleet.v1.job_pb2 import Attempt, AttemptOutcome, Job, JobState
from apufleet.v1.result_pb2 import CaseResult, Measurement, Tally, Verdict
from apufleet.verdicts import verdict_name

TROUBLE = (result_pb2.VERDICT_FAIL, result_pb2.VERDICT_ERROR, result_pb2.VERDICT_WARN)
_HEADLINE_LENGTH = 160
_AND_MORE = re.compile(r"\(and (\d{1,9}) more\)$")
_FIGURE = re.compile(r"0x[0-9a-f]+|-?\d[\d,.]*(?:e[-+]?\d+)?(?: [KMGT]iB)?")
_COLOURS = {"pass": "green", "warn": "yellow", "fail": "red", "error": "magenta", "skip": "dim"}
_STACK = (
    *("torch", "llama.cpp", "ollama", "server"),
    *("mesa", "amdvlk", "hip", "rocm", "cuda", "python", "kernel"),
)
_STANDINGS = ("pass", "warn", "fail", "error", "cancelled", "expired", "running", "queued")
_STATE_COLOURS = {"idle": "green", "resident": "green", "busy": "yellow", "held": "yellow"}
HEALTH_COLOURS = {
    "failing": "red",
    "untested": "magenta",
    "stale": "yellow",
    "degraded": "yellow",
    "healthy": "green",
}
# A timing's mark, and what it stands for.
_CONDITIONS = {
    result_pb2.CONDITIONS_RESIDENT: ("resident", "timed beside a loaded model that was at rest"),
    result_pb2.CONDITIONS_UNWATCHED: ("unwatched", "timed while other work could go unseen"),
    result_pb2.CONDITIONS_DISTURBED: ("disturbed", "timed while other work was using the host"),
}


def state_name(value: HostState.ValueType) -> str:
    known = value and value in HostState.values()
    return HostState.Name(value).removeprefix("HOST_STATE_").lower() if known else "unknown"


def host_state(value: HostState.ValueType, reason: str = "") -> Styled:
    """Such as "busy: llama-server is using the GPU"."""
    name = state_name(value)
    return Styled(f"{name}: {reason}" if reason else name, _STATE_COLOURS.get(name, ""))


def health(value: Health.ValueType) -> Styled:
    name = name_of(value)
    return Styled(name, HEALTH_COLOURS.get(name, ""))


def severity(reason: HealthReason) -> Styled:
    """What a reason makes its host, or that it is only a warning."""
    return Styled("warning", "dim") if reason.health == HEALTH_HEALTHY else health(reason.health)


def mark(case: CaseResult) -> str:
    """Such as "[disturbed]" for a timing that is not clean, and otherwise nothing."""
    return f"[{_CONDITIONS[case.conditions][0]}]" if case.conditions in _CONDITIONS else ""


def marks(cases: Iterable[CaseResult]) -> list[tuple[str, str]]:
    """The marks that these cases have, each with its meaning."""
    present = {case.conditions for case in cases}
    return [(f"[{name}]", text) for value, (name, text) in _CONDITIONS.items() if value in present]


def verdict(value: Verdict.ValueType) -> Styled:
    name = verdict_name(value)
    return Styled(name, _COLOURS.get(name, ""))


def shout(value: Verdict.ValueType) -> Styled:
    text, style = verdict(value)
    return Styled(text.upper(), style)


def state(job: Job) -> str:
    if job.state not in JobState.values():
        return "unknown"
    return JobState.Name(job.state).removeprefix("JOB_STATE_").lower()


def standing(job: Job) -> Styled:
    """The verdict of a finished job, and the state of any other."""
    return verdict(job.verdict) if job.state == job_pb2.JOB_STATE_FINISHED else Styled(state(job))


def standings(jobs: Iterable[Job]) -> str:
    """Such as "12 jobs: 9 pass, 1 fail, 2 running"."""
    count = Counter(standing(job).text for job in jobs)
    parts = [f"{count[name]} {name}" for name in _STANDINGS if count[name]]
    return f"{counted(count.total(), 'job')}: {', '.join(parts)}"


def in_several_runtimes(jobs: Iterable[Job]) -> bool:
    """Whether a list of jobs needs a column for the runtime."""
    return len({job.spec.runtime for job in jobs} - {""}) > 1


def outcome_name(value: AttemptOutcome.ValueType) -> str:
    """Such as "timed_out"."""
    if value not in AttemptOutcome.values():
        return "unknown"
    return AttemptOutcome.Name(value).removeprefix("ATTEMPT_OUTCOME_").lower()


def outcome(attempt: Attempt) -> str:
    return title(outcome_name(attempt.outcome)) if attempt.outcome else "running"


def origin(job: Job) -> str:
    """The schedule that made it, or that it is a rerun or a follow-up. Otherwise nothing."""
    purpose = follow_ups.CHECKS.get(job.spec.follow_up.kind, "rerun" * job.rerun)
    return job.schedule or (purpose and f"({purpose})")


def tally(counts: Tally) -> str:
    parts = {
        "passed": counts.passed,
        "warned": counts.warned,
        "failed": counts.failed,
        "not tested": counts.errored,
        "skipped": counts.skipped,
    }
    return ", ".join(f"{count:,} {word}" for word, count in parts.items() if count)


def tally_of(job: Job) -> str:
    """A job from a list has a tally, and no cases."""
    return tally(verdicts.tally(case.verdict for case in job.cases) if job.cases else job.tally)


def superseded(job: Job) -> str:
    earlier = tally(verdicts.tally(case.verdict for case in job.superseded_cases))
    return f"Not counted, since the stack changed and the job started again: {earlier}"


def reason_of(job: Job) -> str:
    """The job's reason. As it is stored, it does not say that what it counts is cases."""
    return _AND_MORE.sub(lambda found: f"(and {counted(int(found[1]), 'more case')})", job.reason)


def own_reason(job: Job, given: str) -> str:
    """A reason of the job or of an attempt, without the part that quotes one of its cases."""
    quoted = (f"{case.id}: " for case in job.cases if case.verdict != result_pb2.VERDICT_PASS)
    starts = [at for each in quoted if (at := given.find(each)) >= 0]
    return given[: min(starts)].removesuffix(": ") if starts else given


def is_stored(job: Job) -> bool:
    """Whether a collector has it, so that `apufleet show` finds it."""
    return bool(job.created_by or job.schedule or job.rerun)


def gist(message: str) -> str:
    """What is left of a message without its figures and addresses, to tell if two are alike."""
    return _FIGURE.sub("#", message)


def activity(job: Job) -> str:
    """What a job is doing, or why it stands as it does."""
    progress = job.progress
    if job.state != job_pb2.JOB_STATE_RUNNING:
        return reason_of(job) or tally(job.tally)
    if not progress.check:
        return job.reason or "starting"
    step = min(progress.steps_done + 1, progress.steps)
    doing = f"{progress.check} on {progress.device} ({step} of {progress.steps})"
    return f"{doing}, {compiling(progress)}" if progress.compiling else doing


def compiling(progress: job_pb2.Progress) -> str:
    return f"compiling kernels, case {progress.cases_done + 1:,} of {progress.cases:,}"


def headline(case: CaseResult) -> str:
    """The first line of its message, cut short if the case is told in full elsewhere."""
    line = case.message.partition("\n")[0]
    told = case.verdict in TROUBLE
    return line[:_HEADLINE_LENGTH] + "..." if told and len(line) > _HEADLINE_LENGTH else line


def place(case: CaseResult) -> str:
    """What follows a case's name, such as " on gpu:0"."""
    device = f" on {case.device}" if case.device else ""
    return device + (f", variant {case.variant}" if case.variant else "")


def measured(measurements: Sequence[Measurement]) -> str:
    return ", ".join(
        f"{title(each.name)} {format_quantity(each.value, each.unit)}" for each in measurements
    )


def title(name: str) -> str:
    return name.replace("_", " ")


def culprit(event: KernelEvent) -> str:
    return f"{event.process} ({event.pid})" if event.pid else event.process


def event(event: KernelEvent) -> str:
    parts = [f"[{event.seconds_since_boot:.3f}]", event.pci, event.kind, culprit(event)]
    return safe(f"{' '.join(filter(None, parts))}: {event.message}")


def fingerprint(job: Job) -> Fingerprint:
    return stacks.of_job(job)


def stack(components: Mapping[str, str]) -> str:
    return ", ".join(f"{name} {components[name]}" for name in _STACK if components.get(name))


def pairs(values: Mapping[str, str]) -> str:
    return " ".join(f"{key}={value}" for key, value in sorted(values.items()))


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def moment(when: Timestamp) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S %Z", time.localtime(when.seconds))


def age(when: Timestamp) -> str:
    """In the largest unit alone, such as "5m ago"."""
    seconds = round(time.time() - when.seconds)
    if seconds < -3600:
        # By a wrong clock, there or here.
        return f"in {format_duration(-seconds).split()[0]}"
    if seconds < 60:
        return f"{max(seconds, 0)}s ago"
    return f"{format_duration(seconds).split()[0]} ago"
