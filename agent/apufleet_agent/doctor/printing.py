"""A diagnosis in plain words."""

from collections.abc import Sequence

from apufleet.printing import words
from apufleet.printing.terminal import Styled, print_line, print_table, print_text
from apufleet.v1.doctor_pb2 import Diagnosis, Examination
from apufleet.v1.result_pb2 import VERDICT_ERROR, Verdict


def print_diagnosis(diagnosis: Diagnosis, on_probes: Sequence[str] = ()) -> None:
    _print_examination("Host", diagnosis.host)
    for runtime in diagnosis.runtimes:
        _print_examination(f"Runtime {runtime.name}, on {runtime.device}", runtime)
    parts = (diagnosis.host, *diagnosis.runtimes)
    count = sum(len(part.findings) for part in parts)
    outcome = words.counted(count, "problem") if count else "no problems"
    if any(part.problem or part.not_examined for part in parts):
        outcome += ", and not everything could be examined"
    print_line(_shout(diagnosis.verdict), f": {outcome}")
    if on_probes:
        print_line()
        print_line(Styled("Optional", "bold"))
        for line in on_probes:
            print_text(line, 2)


def _print_examination(title: str, examination: Examination) -> None:
    print_line(Styled(title, "bold"))
    for line in examination.summary:
        print_text(line, 2)
    for finding in examination.findings:
        print_line()
        print_line("  ", _shout(finding.severity), " ", Styled(finding.id, "bold"))
        rows = {"seen": finding.evidence, "fix": finding.fix, "source": finding.source}
        print_table([[Styled(label, "dim"), text] for label, text in rows.items()], indent=4)
    if examination.problem:
        print_line()
        print_line("  ", _shout(VERDICT_ERROR), " could not examine it")
        print_text(examination.problem, 4)
    if examination.not_examined:
        print_line()
        print_line("  Not examined")
        for line in examination.not_examined:
            print_text(line, 4)
    print_line()


def _shout(verdict: Verdict.ValueType) -> Styled:
    text, style = words.verdict(verdict)
    return Styled(text.upper(), style)
