"""Findings as sentences: what was found, what changed, and what the other hosts show."""

import re
from collections import Counter
from collections.abc import Sequence
from datetime import date, datetime

from google.protobuf.timestamp_pb2 import Timestamp

from apufleet.printing import changes, host_names, words
from apufleet.printing.terminal import (
    Cell,
    Styled,
    clipped,
    columns,
    print_line,
    print_table,
    print_text,
)
from apufleet.v1 import finding_pb2
from apufleet.v1.finding_pb2 import Coverage, Finding, FindingCase, FindingKind, FindingState

_COLOURS = {
    finding_pb2.FINDING_KIND_IMPROVEMENT: "green",
    finding_pb2.FINDING_KIND_DRIFT: "yellow",
    finding_pb2.FINDING_KIND_OUTLIER: "yellow",
}
# The hosts of one event may have come to the same versions from different ones.
_CAUSES_SHOWN = 3
_HOSTS_SHOWN = 5
_CASES_SHOWN = 8
_SPEED = re.compile(r"[\d.]+ % (slower|faster)")


def headline(finding: Finding) -> str:
    """Such as "halo-3 is 31 % slower in matmul/bf16/4096 since Tuesday"."""
    if _SPEED.match(finding.summary):
        return f"{finding.host} is {finding.summary} since {day(finding.began_at)}"
    return f"{finding.host}: {finding.summary}, since {day(finding.began_at)}"


def day(when: Timestamp, today: date | None = None) -> str:
    """As one would say it: "14:05 today", "yesterday", "Tuesday" or "2026-03-01"."""
    then = datetime.fromtimestamp(when.seconds).astimezone()
    days = ((today or datetime.now().astimezone().date()) - then.date()).days
    if days == 0:
        return f"{then:%H:%M} today"
    if days == 1:
        return "yesterday"
    return f"{then:%A}" if 0 < days < 7 else f"{then:%Y-%m-%d}"


def events(found: Sequence[Finding]) -> list[list[Finding]]:
    """Findings of one kind that followed the same stack change belong together. No others do."""
    grouped: dict[object, list[Finding]] = {}
    for finding in found:
        steps = tuple((each.component, each.after) for each in finding.cause.changes)
        grouped.setdefault((finding.kind, steps) if steps else finding.id, []).append(finding)
    return list(grouped.values())


def rank(change: float, case_count: int, host: str) -> tuple[float, int, str]:
    """A sort key that puts the worst first: by the change in speed, or else the number of cases."""
    return -abs(change), -case_count, host


def worst_first(event: Sequence[Finding]) -> list[Finding]:
    def order(finding: Finding) -> tuple[float, int, str]:
        change = finding.cases[0].change if finding.cases else 0
        return rank(change, finding.case_count, finding.host)

    return sorted(event, key=order)


def event_hosts(event: Sequence[Finding]) -> str:
    return words.counted(len({finding.host for finding in event}), "host")


def event_summary(event: Sequence[Finding]) -> str:
    """Such as "up to 31 % slower in matmul/bf16/4096". It has no date: each host has its own."""
    worst = worst_first(event)[0].summary
    if all(finding.summary == worst for finding in event):
        return worst
    return f"up to {worst}" if _SPEED.match(worst) else f"at worst, {worst}"


def event_causes(event: Sequence[Finding]) -> str:
    """What changed, with a line for each different step."""
    causes = list(dict.fromkeys(finding.cause.summary for finding in event))
    if len(causes) > _CAUSES_SHOWN:
        causes[_CAUSES_SHOWN:] = [
            f"and {words.counted(len(causes) - _CAUSES_SHOWN, 'similar change')}"
        ]
    return "\n".join(causes)


def event_evidence(event: Sequence[Finding]) -> str:
    """What the other hosts show of the worst case."""
    return next(filter(None, (each.attribution.summary for each in worst_first(event))), "")


def event_workaround(event: Sequence[Finding]) -> str:
    return next(filter(None, (each.workaround for each in worst_first(event))), "")


def count_text(found: Sequence[Finding]) -> str:
    """Such as "3 findings on 2 hosts: 2 regression, 1 new-failure."."""
    kinds = ", ".join(f"{count:,} {name}" for name, count in Counter(map(kind, found)).items())
    return f"{words.counted(len(found), 'finding')} on {event_hosts(found)}: {kinds}."


def print_findings(found: Sequence[Finding], *, verbose: bool = False) -> None:
    """Without `verbose`, an event on many hosts lists the worst, and names the others."""
    for event in events(found):
        if len(event) > 1:
            _print_event(event, verbose)
        else:
            _print_brief(event[0])
        print_line()


def print_finding(finding: Finding, *, verbose: bool = False) -> None:
    """Without `verbose`, only the worst cases are listed, and a message is given once."""
    _print_brief(finding)
    cause = finding.cause
    ratio = cause.clock_ratio
    _print_section(
        "Record",
        _facts(
            {
                "last good run": cause.last_good_job_id and f"job {cause.last_good_job_id}",
                "first bad run": cause.first_bad_job_id and f"job {cause.first_bad_job_id}",
                "began": _moment(finding.began_at),
                "confirmed": _moment(finding.opened_at),
                "ended": _moment(finding.ended_at),
                "throttling": ", ".join(cause.throttling),
                "GPU clock": f"{ratio * 100:.0f} % of the good run's" if ratio else "",
            }
        ),
    )
    _print_section("Stack", changes.stack_rows(cause.changes))
    header = ["case", "variant", "expected", "now", "change", ""]
    rows = [_case_row(case) for case in finding.cases]
    _print_section("Cases", rows if verbose else _in_brief(rows), header, right=[2, 3, 4])
    if not verbose and rows != _in_brief(rows):
        shown = f"{min(len(rows), _CASES_SHOWN)} of {words.counted(len(rows), 'case')}"
        print_text(Styled(f"These are {shown}; --verbose shows each with its message.", "dim"), 2)
    if cause.last_good_job_id and cause.first_bad_job_id:
        print_line()
        print_line(
            Styled("Side by side: ", "dim"),
            f"apufleet compare {cause.last_good_job_id} {cause.first_bad_job_id}",
        )


def coverage_text(coverage: Coverage) -> str:
    """What the list is worth: no findings is no news while there is nothing to judge by."""
    total = coverage.judged + coverage.learning
    if not total:
        return (
            "No benchmark has a history yet, so speed cannot be judged. "
            "Start one with `apufleet submit benchmark --all`, or with a schedule."
        )
    needs = f"a baseline needs {words.counted(coverage.runs_needed, 'comparable run')}"
    if not coverage.judged:
        text = f"Too little history to judge speed in {total} series: {needs}."
    elif coverage.learning:
        text = (
            f"Speed is judged in {coverage.judged} of {total} series. "
            f"The rest have too little history: {needs}."
        )
    else:
        text = f"Speed is judged in {total} series."
    if coverage.suspected:
        verb = "awaits" if coverage.suspected == 1 else "await"
        text += f" {words.counted(coverage.suspected, 'suspicion')} {verb} a rerun."
    return text


def _print_brief(finding: Finding) -> None:
    print_text(Styled(headline(finding), _colour(finding)))
    facts = {
        _cause_title(finding): finding.cause.summary,
        "evidence:": finding.attribution.summary,
        "workaround:": finding.workaround,
        "finding:": f"{finding.id}, {kind(finding)}, {state(finding)}, runtime {place(finding)}",
        "note:": finding.note,
    }
    print_table(_facts(facts), indent=2)


def _print_event(event: Sequence[Finding], verbose: bool) -> None:
    colours = [colour for colour in map(_colour, event) if colour]
    title = f"{event_hosts(event)}: {kind(event[0])}, {event_summary(event)}"
    print_text(Styled(title, next(iter(colours), "")))
    facts = {_cause_title(event[0]): event_causes(event), "evidence:": event_evidence(event)}
    facts["workaround:"] = event_workaround(event)
    print_table(_facts(facts), indent=2)
    places = len(set(map(place, event))) > 1
    ordered = worst_first(event)
    shown = ordered if verbose or len(ordered) <= _HOSTS_SHOWN + 1 else ordered[:_HOSTS_SHOWN]
    rows = [
        [
            finding.id,
            state(finding),
            place(finding) if places else "",
            headline(finding) + (f" ({finding.note})" if finding.note else ""),
        ]
        for finding in shown
    ]
    print_table(rows, indent=4)
    if rest := ordered[len(shown) :]:
        hosts = host_names.some(list(dict.fromkeys(each.host for each in rest)), columns())
        more = words.counted(len(rest), "more finding")
        print_text(f"and {more}, which --verbose lists, on {hosts}", 4)


def _print_section(
    title: str, rows: Sequence[list[Cell]], header: Sequence[str] = (), right: Sequence[int] = ()
) -> None:
    if rows:
        print_line()
        print_line(Styled(title, "bold"))
        print_table(rows, header, indent=2, right=right)


def _facts(facts: dict[str, str]) -> list[list[Cell]]:
    return [[Styled(key, "dim"), text] for key, text in facts.items() if text]


def _case_row(case: FindingCase) -> list[Cell]:
    figures: list[Cell] = ["", "", ""]
    if case.expected or case.value:
        figures = [changes.quantity(value, case.unit) for value in (case.expected, case.value)]
        figures.append(changes.speed(case.change))
    remark = Styled("recovered", "green") if case.recovered else case.message
    return [case.case_id, case.variant, *figures, remark]


def _in_brief(rows: Sequence[list[Cell]]) -> list[list[Cell]]:
    """The first few rows, without a message that is an earlier one with other figures."""
    found, said = [], set()
    for *cells, remark in rows[:_CASES_SHOWN]:
        if isinstance(remark, Styled):
            found.append([*cells, remark])
            continue
        gist = words.gist(remark.rpartition(": ")[2])
        found.append([*cells, "" if gist in said else clipped(remark, columns() - 6, 3)])
        said.add(gist)
    return found


def _cause_title(finding: Finding) -> str:
    return "what differs:" if finding.kind == finding_pb2.FINDING_KIND_OUTLIER else "what changed:"


def _colour(finding: Finding) -> str:
    is_open = finding.state == finding_pb2.FINDING_STATE_OPEN
    return _COLOURS.get(finding.kind, "red") if is_open else ""


def kind(finding: Finding) -> str:
    if finding.kind not in FindingKind.values():
        return "unknown"
    return FindingKind.Name(finding.kind).removeprefix("FINDING_KIND_").lower().replace("_", "-")


def place(finding: Finding) -> str:
    return f"{finding.runtime} on {finding.device}"


def state(finding: Finding) -> str:
    if finding.state not in FindingState.values():
        return "unknown"
    return FindingState.Name(finding.state).removeprefix("FINDING_STATE_").lower()


def _moment(when: Timestamp) -> str:
    return words.moment(when) if when.seconds else ""
