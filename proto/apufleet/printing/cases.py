"""The whole story of the cases that went wrong, on a terminal."""

from collections.abc import Sequence

from apufleet.follow_ups import FILES, HOLDS, REPRO, SCRIPT, WORKAROUND
from apufleet.printing import words
from apufleet.printing.families import complaint, family, troubles
from apufleet.printing.sections import INDENT
from apufleet.printing.terminal import (
    Styled,
    columns,
    print_heading,
    print_line,
    print_table,
    print_text,
    safe,
    safe_lines,
    width,
)
from apufleet.v1.host_pb2 import Fingerprint
from apufleet.v1.result_pb2 import VERDICT_FAIL, CaseResult

# In the order in which a reader wants them. Other details follow by name, then what to do.
_LEADING_DETAILS = ("op", "backend", "wrong", "right", "where", "repeats", "hint", "source")
_LAST_DETAILS = (WORKAROUND, REPRO, HOLDS, FILES, SCRIPT, "rerun")
_LONGEST_BRIEF_LINE = 200


def details(case: CaseResult) -> list[tuple[str, str]]:
    leading = [key for key in _LEADING_DETAILS if key in case.details]
    others = sorted(set(case.details) - {*leading, *_LAST_DETAILS})
    others += (key for key in _LAST_DETAILS if key in case.details)
    return [(key, case.details[key]) for key in (*leading, *others)]


def print_troubles(cases: Sequence[CaseResult], stack: Fingerprint, *, verbose: bool) -> None:
    for in_full, in_brief in troubles(cases, verbose=verbose):
        for case in in_full:
            print_in_full(case, stack)
        if in_brief:
            _print_in_brief(in_brief)


def print_in_full(case: CaseResult, stack: Fingerprint) -> None:
    _print_heading(case, Styled(case.id, "bold"))
    if case.message:
        print_text(case.message, INDENT)
    if case.measurements:
        print_text(f"{words.measured(case.measurements)} {words.mark(case)}".strip(), INDENT)
    facts = details(case)
    if case.verdict == VERDICT_FAIL:
        context = {"stack": words.stack(stack.components), "fingerprint": stack.digest}
        facts += [(key, value) for key, value in context.items() if value]
    for key, value in facts:
        lines = safe_lines(value)
        label = Styled(f"{' ' * INDENT}{key}:", "dim")
        if len(lines) == 1 and (key == "rerun" or width(f"{label.text} {lines[0]}") <= columns()):
            print_line(label, f" {lines[0]}".rstrip())
        else:
            print_heading(label)
            print_text(value, 2 * INDENT)


def _print_heading(case: CaseResult, name: Styled) -> None:
    print_line()
    print_heading(words.shout(case.verdict), " ", name, words.place(case))


def _print_in_brief(cases: Sequence[CaseResult]) -> None:
    _print_heading(
        cases[0], Styled(f"{words.counted(len(cases), 'more case')} of {family(cases[0])}")
    )
    print_text(Styled("--verbose tells these in full", "dim"), INDENT)
    room = min(columns(), _LONGEST_BRIEF_LINE) - INDENT - 2 - max(width(c.id) for c in cases)
    print_table(([case.id, _cut(safe(complaint(case)), room)] for case in cases), indent=INDENT)


def _cut(text: str, room: int) -> str:
    if len(text) <= room:
        return text
    return text[: room - 3] + "..." if room > 3 else ""
