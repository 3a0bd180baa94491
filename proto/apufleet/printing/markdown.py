"""Results as a bug report in GitHub's Markdown. Whatever text passes through here stays text."""

import re
import sys
from collections.abc import Iterable, Iterator, Sequence

from apufleet import follow_ups, verdicts
from apufleet.printing import attempts, sensors, since_last_run, tables, words
from apufleet.printing.cases import details
from apufleet.printing.families import complaint, family, troubles
from apufleet.printing.job_places import JobPlaces
from apufleet.printing.jobs import facts
from apufleet.printing.sections import Section
from apufleet.printing.terminal import Cell, safe, safe_lines
from apufleet.v1.job_pb2 import ATTEMPT_OUTCOME_COMPLETED, Job
from apufleet.v1.result_pb2 import CaseResult

# An underscore within a word is no markup, and is common in the names of ops and variables.
_MARKUP = re.compile(r"[\\`*\[\]|~#$@]|(?<![A-Za-z0-9])_|_(?![A-Za-z0-9])")
_ENTITIES = str.maketrans({"&": "&amp;", "<": "&lt;", ">": "&gt;"})
_VERBATIM = ("traceback", "stderr", "rerun")


def report(jobs: Sequence[Job], *, verbose: bool = False) -> str:
    """Several jobs get a summary, and then come with the worst first."""
    rank = {verdict: at for at, verdict in enumerate(verdicts.WORST_FIRST)}
    ordered = sorted(jobs, key=lambda job: rank.get(job.verdict, len(rank)))
    blocks, place = [], JobPlaces(jobs).of
    if len(jobs) > 1:
        rows = [(place(job), job.id, words.standing(job), words.activity(job)) for job in ordered]
        blocks += [f"# {words.standings(jobs)}", _table(["host", "job", "result", ""], rows)]
    for job in ordered:
        blocks += _job(job, place(job), verbose)
    return "\n\n".join(filter(None, blocks)) + "\n"


def document(title: str, sections: Iterable[Section], ending: str) -> str:
    blocks = [f"# {_text(title)}", *(block for each in sections for block in _section(each))]
    return "\n\n".join(filter(None, [*blocks, f"**{_text(ending)}**"])) + "\n"


def _job(job: Job, place: str, verbose: bool) -> Iterator[str]:
    title = " ".join(filter(None, ["apufleet job", job.id, place and f"on {place}"]))
    yield "# " + _text(f"{title}: {words.standing(job).text}")
    total = words.tally(verdicts.tally(case.verdict for case in job.cases))
    yield _list({"result": total, **facts(job)}.items())
    if warning := sensors.contention(job.cases):
        yield f"> **Warning:** {warning}"
    for each in since_last_run.sections(job, verbose=verbose):
        yield "## " * bool(each.rows) + _text(each.title)
        yield _table(["what", "change"], each.rows)
    if found := troubles(job.cases, verbose=verbose):
        yield "## Failures and warnings"
    for in_full, in_brief in found:
        for case in in_full:
            yield from _case(case)
        if in_brief:
            first = in_brief[0]
            count = words.counted(len(in_brief), "more case")
            more = f"{count} of {family(first)}{words.place(first)}"
            yield f"### {words.verdict(first.verdict).text.upper()} {_text(more)}"
            yield _table(["case", "message"], [(case.id, complaint(case)) for case in in_brief])
    yield from _context(job, verbose)
    if job.cases:
        yield "## Results"
    for section in tables.of_job(job, sys.maxsize, verbose=verbose):
        yield from _section(section)
    if job.superseded_cases:
        yield words.superseded(job)


def _case(case: CaseResult) -> Iterator[str]:
    yield f"### {words.verdict(case.verdict).text.upper()} {_text(case.id + words.place(case))}"
    if case.message:
        yield _fence(case.message)
    long = {key: text for key, text in details(case) if key in _VERBATIM or "\n" in text.strip()}
    short = [
        (key, text.strip()) for key, text in details(case) if key not in {*long, follow_ups.FILES}
    ]
    yield _list(
        [*short, ("measured", f"{words.measured(case.measurements)} {words.mark(case)}".strip())]
    )
    for key, text in long.items():
        yield f"**{_text(key)}:**"
        yield _fence(text, _language(key, text))


def _language(detail: str, text: str) -> str:
    if detail == follow_ups.SCRIPT:
        return follow_ups.script_name(text).rpartition(".")[2]
    return "sh" if detail == "rerun" else "text"


def _context(job: Job, verbose: bool) -> Iterator[str]:
    if events := [event for attempt in job.attempts for event in attempt.kernel_events]:
        yield "## Kernel events during the run"
        yield _fence("\n".join(map(words.event, events)))
    if any(attempt.outcome != ATTEMPT_OUTCOME_COMPLETED for attempt in job.attempts):
        yield "## Attempts"
        yield _table(["attempt", "outcome", "time", "reason"], attempts.rows(job, verbose=verbose))
    stack = words.fingerprint(job)
    if stack.digest:
        yield "## Stack"
        software = {key: value for each in job.attempts for key, value in each.software.items()}
        # A container has a Mesa of its own.
        rows = [(f"host's {key}", value) for key, value in sorted(software.items())]
        rows += [("digest", stack.digest), *sorted(stack.components.items())]
        yield _table(["component", "value"], rows)
    latest = job.attempts[-1].environments if job.attempts else ()
    yield _list(
        (f"worker's variables {each.variant}", words.pairs(each.variables)) for each in latest
    )


def _section(section: Section) -> Iterator[str]:
    if section.title:
        yield f"### {_text(section.title + section.place)}"
    header = section.header or ["", "case", ""][-len(section.rows[0]) if section.rows else 0 :]
    yield _table(header, section.rows, section.right)
    yield _list(section.notes)


def _list(items: Iterable[tuple[str, str]]) -> str:
    return "\n".join(f"- **{_text(key or 'note')}:** {_text(text)}" for key, text in items if text)


def _table(
    header: Sequence[Cell], rows: Sequence[Sequence[Cell]], right: Sequence[int] = ()
) -> str:
    body = [list(map(_text, row)) for row in rows]
    used = [at for at in range(len(header)) if any(row[at] for row in body)]
    rule = ["---:" if at in right else "---" for at in range(len(header))]
    lines = [list(map(_text, header)), rule, *body] if used else []
    return "\n".join(f"| {' | '.join(line[at] for at in used)} |" for line in lines)


def _text(cell: Cell) -> str:
    """For use within a line. It must not start one, where '-' or '1.' would begin a list."""
    text = safe(cell if isinstance(cell, str) else cell.text).strip()
    return _MARKUP.sub(r"\\\g<0>", text).translate(_ENTITIES)


def _fence(text: str, language: str = "text") -> str:
    body = "\n".join(safe_lines(text))
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", body))])
    return f"{fence}{language}\n{body}\n{fence}"
