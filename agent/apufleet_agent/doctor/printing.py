"""A diagnosis in plain words."""

from collections.abc import Sequence

from apufleet.printing import words
from apufleet.printing.terminal import Styled, print_heading, print_line, print_table, print_text
from apufleet.v1.doctor_pb2 import Diagnosis, Examination
from apufleet.v1.result_pb2 import VERDICT_ERROR


def print_diagnosis(
    diagnosis: Diagnosis, on_probes: Sequence[str] = (), *, verbose: bool = False
) -> None:
    """Without `verbose`, a problem that several runtimes share is told once."""
    parts = {"Host": diagnosis.host}
    parts |= {f"Runtime {each.name}, on {each.device}": each for each in diagnosis.runtimes}
    told: set[tuple[str, ...]] = set()
    for title, part in parts.items():
        _print_examination(title, part, set() if verbose else told)
    if on_probes:
        print_line(Styled("Optional", "bold"))
        for line in on_probes:
            print_text(line, 2)
        print_line()
    _print_summary(diagnosis)


def _print_examination(title: str, examination: Examination, told: set[tuple[str, ...]]) -> None:
    """`told` has the problems that need no telling again, and gains this examination's."""
    print_heading(Styled(title, "bold"))
    for line in examination.summary:
        print_text(line, 2)
    for finding in examination.findings:
        story = (finding.id, finding.evidence, finding.fix)
        print_line()
        name = Styled(finding.id, "bold")
        print_line("  ", words.shout(finding.severity), " ", name, ", as above" * (story in told))
        if story not in told:
            rows = {"seen": finding.evidence, "fix": finding.fix, "source": finding.source}
            print_table([[Styled(label, "dim"), text] for label, text in rows.items()], indent=4)
        told.add(story)
    if examination.problem:
        print_line()
        print_line("  ", words.shout(VERDICT_ERROR), " could not examine it")
        print_text(examination.problem, 4)
    if examination.not_examined:
        print_line()
        print_line("  Not examined")
        for line in examination.not_examined:
            print_text(line, 4)
    print_line()


def _print_summary(diagnosis: Diagnosis) -> None:
    """The problems by name, the gravest first, and then the verdict."""
    parts = (diagnosis.host, *diagnosis.runtimes)
    findings = [finding for part in parts for finding in part.findings]
    for severity in words.TROUBLE:
        if names := dict.fromkeys(each.id for each in findings if each.severity == severity):
            print_table([[words.verdict(severity), ", ".join(names)]])
    outcome = words.counted(len(findings), "problem") if findings else "no problems"
    if any(part.problem or part.not_examined for part in parts):
        outcome += ", and not everything could be examined"
    print_line(words.shout(diagnosis.verdict), f": {outcome}")
