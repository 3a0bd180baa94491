"""A qualification's answer, with the reasons first: on a terminal, in Markdown or as JUnit."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import click

from apufleet import stacks
from apufleet.errors import Exit
from apufleet.printing import changes, host_names, json_form, junit, markdown, words
from apufleet.printing.sections import Section, print_section
from apufleet.printing.terminal import Cell, Styled, cut, print_heading, print_line
from apufleet.v1.job_pb2 import JOB_STATE_FINISHED, Job, JobSpec
from apufleet.v1.qualification_pb2 import (
    DECISION_GO,
    DECISION_NO_GO,
    DECISION_UNDECIDED,
    HostComparison,
    Qualification,
    Remark,
)
from apufleet.v1.result_pb2 import VERDICT_ERROR, VERDICT_FAIL, VERDICT_PASS, CaseResult

EXITS = {DECISION_GO: Exit.OK, DECISION_NO_GO: Exit.FAILED, DECISION_UNDECIDED: Exit.UNTESTED}
_WORDS = {
    DECISION_GO: Styled("GO", "green"),
    DECISION_NO_GO: Styled("NO-GO", "red"),
    DECISION_UNDECIDED: Styled("UNDECIDED", "magenta"),
}
_VERDICTS = {
    DECISION_GO: VERDICT_PASS,
    DECISION_NO_GO: VERDICT_FAIL,
    DECISION_UNDECIDED: VERDICT_ERROR,
}
_TITLES = {
    "incident": "GPU incidents",
    "broke": "Broken",
    "backend_gone": "Back ends lost",
    "slower": "Slower beyond the limit",
    "not_run": "Not run",
    "little_in_common": "Too little in common",
    "not_tested": "Not tested",
    "noisy": "Too noisy to tell",
    "fails_on_both": "Wrong on both sides, and not held against it",
    "known_issue": "Known issues, not held against it",
    "now_skipped": "No longer supported",
    "mended": "Mended",
    "backend_new": "New back ends",
    "faster": "Faster",
}
# Of each table, unless all rows are asked for.
_ROWS = 6
_TEXT = 200


def print_report(found: Qualification, form: str | None, *, verbose: bool) -> None:
    if form == "json":
        return click.echo(json_form.dumps(found))
    if form in ("markdown", "junit"):
        text = junit.report(_as_jobs(found)) if form == "junit" else _markdown(found, verbose)
        return click.echo(text.encode(), nl=False)
    print_heading(_WORDS[found.decision], f": {_headline(found)}")
    for section in _sections(found, verbose):
        print_section(section)
    print_line()
    return print_heading(_WORDS[found.decision], f": {_counts(found)}")


def _markdown(found: Qualification, verbose: bool) -> str:
    title = f"{_WORDS[found.decision].text}: {_headline(found)}"
    return markdown.document(title, _sections(found, verbose), _counts(found))


def _headline(found: Qualification) -> str:
    after, before = (
        ", ".join(dict.fromkeys(filter(None, (side.runtime for side in sides))))
        for sides in zip(*((host.after, host.before) for host in found.hosts), strict=True)
    )
    against = "its last build" if after == before else before
    return f"{after} against {against}, on {words.counted(len(found.hosts), 'host')}"


def _counts(found: Qualification) -> str:
    cases = sum(host.cases_in_common for host in found.hosts)
    speeds = sum(bool(speed.runs) for host in found.hosts for speed in host.speeds)
    return (
        f"compared {words.counted(cases, 'result')} and {words.counted(speeds, 'speed')}, "
        f"allowing a loss of {100 * found.max_slowdown:g} %; its id is {found.id}"
    )


def _sections(found: Qualification, verbose: bool) -> Iterator[Section]:
    by_kind: defaultdict[str, defaultdict[str, list[Remark]]] = defaultdict(
        lambda: defaultdict(list)
    )
    for each in found.remarks:
        by_kind[each.kind][each.case_id or each.text].append(each)
    for kind, cases in by_kind.items():
        rows = [_row(alike, len(found.hosts), verbose) for alike in cases.values()]
        yield _table(_TITLES[kind], [], rows, verbose)
    speeds = [
        (speed, host.after.host) for host in found.hosts for speed in host.speeds if speed.runs
    ]
    rows = [
        [
            f"{speed.case_id} {speed.variant}".strip(),
            host,
            changes.speed(speed.change),
            f"{100 * speed.low:+.1f} to {100 * speed.high:+.1f} %",
            str(speed.runs),
            "",
        ]
        for speed, host in sorted(speeds, key=lambda each: each[0].change)
    ]
    if rows:
        header = ["case", "host", "change", "interval", "runs", ""]
        yield _table("Speeds, the slowest first", header, rows, verbose, right=[2, 3, 4])
    differences = defaultdict(list)
    for each_host in (host for host in found.hosts if host.cases_in_common):
        differences[_difference(each_host)].append(each_host.after.host)
    rows = [[host_names.some(hosts, 30), text] for text, hosts in differences.items()]
    yield from [_table("What differs", [], rows, verbose)] if rows else []


def _difference(host: HostComparison) -> str:
    return stacks.describe(host.stack_changes) or "nothing that is recorded"


def _row(alike: Sequence[Remark], hosts: int, verbose: bool) -> list[Cell]:
    names = list(dict.fromkeys(each.host for each in alike))
    where = f"on {host_names.some(names, 40)}: " * (hosts > 1)
    text = alike[0].text if verbose else cut(alike[0].text, _TEXT)
    return [alike[0].case_id, where + text]


def _table(
    title: str,
    header: Sequence[str],
    rows: Sequence[list[Cell]],
    verbose: bool,
    right: Sequence[int] = (),
) -> Section:
    shown = rows[: None if verbose else _ROWS]
    more = [("", f"and {len(rows) - len(shown):,} more; --verbose lists all")]
    return Section(title, header=header, rows=shown, right=right, notes=more * (shown != rows))


def _as_jobs(found: Qualification) -> list[Job]:
    """JUnit gets a suite for each host: a test for each remark, and one for the comparison."""
    jobs = []
    for host in found.hosts:
        own = [each for each in found.remarks if each.host == host.after.host]
        worst = _VERDICTS[min((each.decision for each in own), default=DECISION_GO)]
        job = Job(id=found.id, host=host.after.host, state=JOB_STATE_FINISHED, verdict=worst)
        job.spec.CopyFrom(JobSpec(runtime=host.after.runtime))
        summary = f"{host.cases_in_common:,} cases in common; {_difference(host)}"
        job.cases.add(check="qualify", id="decision", verdict=worst, message=summary)
        job.cases.extend(
            CaseResult(
                check=each.kind,
                id=each.case_id or each.kind,
                verdict=_VERDICTS[each.decision],
                message=each.text,
            )
            for each in own
        )
        jobs.append(job)
    return jobs
