"""What befell jobs apart from their cases: harm, kernel events, and ends that came too early."""

from collections import Counter
from collections.abc import Callable, Sequence

from apufleet.printing import attempts, host_names, words
from apufleet.printing.job_places import JobPlaces
from apufleet.printing.terminal import Styled, clipped, columns, print_line, print_text
from apufleet.v1.job_pb2 import JOB_STATE_FINISHED, Job

_REASONS_SHOWN = 4


def print_kernel_events(jobs: Sequence[Job]) -> None:
    """Counted by kind, with the first of each kind as the kernel logged it."""
    place = JobPlaces(jobs).of
    found = [
        (place(job), event)
        for job in jobs
        for attempt in job.attempts
        for event in attempt.kernel_events
    ]
    if not found:
        return
    print_line()
    print_line(Styled("kernel events during the run", "bold"))
    for kind, count in Counter(event.kind for _, event in found).items():
        own = [(at, event) for at, event in found if event.kind == kind]
        where = host_names.some(list(dict.fromkeys(at for at, _ in own)), columns() // 2)
        lead = words.counted(count, f"{kind} event") + f" on {where}" * (len(jobs) > 1)
        first = own[0][1]
        said = ": ".join(filter(None, [words.culprit(first), first.message]))
        print_text(clipped(f"{lead}{', the first' * (count > 1)}: {said}", columns() - 2, 3), 2)


def of_several(jobs: Sequence[Job]) -> list[Styled]:
    """A line for each kind of harm, and for each reason for which jobs fell short."""
    ran = [job for job in jobs if job.attempts]

    def fell_short(job: Job) -> str:
        own = words.own_reason(job, job.reason) if not attempts.harm(job) else ""
        if job.state == JOB_STATE_FINISHED:
            return own and f"Incomplete on: {{}} ({own})"
        return f"{words.state(job).capitalize()} part-way on: {{}}" + f" ({own})" * bool(own)

    def harmed(job: Job) -> str:
        return (harm := attempts.harm(job)) and f"Harm on: {{}} ({harm})"

    def restarted(job: Job) -> str:
        return "Started again on a new stack on: {}" * bool(job.superseded_cases)

    return [
        *by_reason(ran, jobs, harmed, "red"),
        *by_reason(ran, jobs, fell_short, "yellow"),
        *by_reason(ran, jobs, restarted, ""),
    ]


def by_reason(
    chosen: Sequence[Job], jobs: Sequence[Job], say: Callable[[Job], str], style: str
) -> list[Styled]:
    """`say` gives a job's sentence, or nothing. Its first "{}" stands for the hosts."""
    place = JobPlaces(jobs).of
    groups: dict[str, list[Job]] = {}
    for job in chosen:
        if text := say(job):
            groups.setdefault(words.gist(text.replace(job.host, "")), []).append(job)
    found = list(groups.values())

    def hosts(group: Sequence[Job]) -> str:
        return host_names.some(list(map(place, group)), columns())

    lines = [say(group[0]).replace("{}", hosts(group), 1) for group in found[:_REASONS_SHOWN]]
    if rest := [job for group in found[_REASONS_SHOWN:] for job in group]:
        lines.append(f"For other reasons, which --verbose gives, the same on: {hosts(rest)}")
    return [Styled(line, style) for line in lines]
