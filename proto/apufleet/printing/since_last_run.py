"""What has changed since a host's earlier runs, for the end of `apufleet-agent run`."""

import time
from collections.abc import Iterator, Sequence
from itertools import groupby

from apufleet.printing import changes, words
from apufleet.printing.sections import INDENT, Section
from apufleet.printing.terminal import Cell, Styled, cut, print_line, print_table, print_text
from apufleet.v1 import comparison_pb2 as api
from apufleet.v1.comparison_pb2 import CaseComparison, EarlierRun
from apufleet.v1.job_pb2 import Job

_LABELS = {
    api.DIFFERENCE_BROKE: Styled("broke", "red"),
    api.DIFFERENCE_NOT_TESTED: Styled("not tested", "magenta"),
    api.DIFFERENCE_WARNS: Styled("now warns", "yellow"),
    api.DIFFERENCE_BACK_ENDS: Styled("back ends", "yellow"),
    api.DIFFERENCE_SLOWER: Styled("slower", "red"),
    api.DIFFERENCE_RECOVERED: Styled("recovered", "green"),
    api.DIFFERENCE_FASTER: Styled("faster", "green"),
    api.DIFFERENCE_WARNING_GONE: Styled("now passes", "green"),
    api.DIFFERENCE_NOW_TESTED: Styled("now tested", "green"),
    api.DIFFERENCE_DISTURBED: Styled("unclear", "dim"),
}
_OF_SPEED = (api.DIFFERENCE_SLOWER, api.DIFFERENCE_FASTER, api.DIFFERENCE_DISTURBED)
_OF_ANSWERS = (api.DIFFERENCE_BROKE, api.DIFFERENCE_RECOVERED)
# Unless all are asked for: the components, and the cases of each kind.
_COMPONENTS_SHOWN, _CASES_SHOWN = 6, 3
_STACKS_SHOWN = 3


def print_changes(jobs: Sequence[Job], *, verbose: bool) -> None:
    """Print nothing for a job that `run` has not compared."""
    for job in jobs:
        for section in sections(job, verbose=verbose, named=len(jobs) > 1):
            print_line()
            print_text(Styled(section.title, "bold" * bool(section.rows)))
            print_table(section.rows, indent=INDENT)


def sections(job: Job, *, verbose: bool, named: bool = False) -> list[Section]:
    """Return what has changed since the last run, and then what is still worse than before it."""
    if not job.HasField("since_last_run"):
        return []
    where = f" in runtime {job.spec.runtime}" * named
    return _news(job, where, verbose) + [
        Section(f"Still worse{where} than in {_runs(each)}", rows=list(_rows(job, each, verbose)))
        for each in job.since_last_run.still_worse
    ]


def _news(job: Job, where: str, verbose: bool) -> list[Section]:
    """A section for each earlier stack that differs in anything, or else one with only a title."""
    found = job.since_last_run
    if not found.earlier:
        return [Section(f"First run of these cases{where}: the next will say what has changed.")]
    remarks = []
    if found.new_cases:
        remarks.append(f"{words.counted(found.new_cases, 'case')} ran for the first time")
    if redefined := sum(each.redefined for each in found.earlier):
        remarks.append(f"{words.counted(redefined, 'case')} timed other work than before")
    differing = [each for each in found.earlier if each.stack_changes or each.cases]
    if not differing:
        return [
            Section(
                "; ".join([f"Nothing changed{where} since {_runs(found.earlier[0])}", *remarks])
                + "."
            )
        ]
    # Those with cases to tell of are never left out.
    shown = [e for at, e in enumerate(differing) if verbose or e.cases or at < _STACKS_SHOWN]
    rows = [list(_rows(job, each, verbose)) for each in shown]
    for each, own in zip(shown, rows, strict=True):
        own.extend(_unconfirmed(each))
    rows[-1] += _labelled(Styled("not compared", "dim"), remarks, None)
    return [
        Section(f"Changed{where} since {_runs(each)}", rows=own)
        for each, own in zip(shown, rows, strict=True)
    ]


def _unconfirmed(earlier: EarlierRun) -> list[list[Cell]]:
    """With no change of stack to explain it, one slow run may have been other work on the host."""
    slower = any(case.difference == api.DIFFERENCE_SLOWER for case in earlier.cases)
    text = "No update explains it, and other work can: run again to see whether it lasts."
    return [["", text]] if slower and not (earlier.stack_changes or earlier.stack_unknown) else []


def _runs(earlier: EarlierRun) -> str:
    moment = time.strftime("%Y-%m-%d %H:%M", time.localtime(earlier.time.seconds))
    runs = "the run of" if earlier.runs == 1 else f"{earlier.runs} runs up to"
    return f"{runs} {moment} ({words.age(earlier.time)})"


def _rows(job: Job, earlier: EarlierRun, verbose: bool) -> Iterator[list[Cell]]:
    stack = [" ".join(map(str, row)) for row in changes.stack_rows(earlier.stack_changes)]
    shown = None if verbose else _COMPONENTS_SHOWN
    stack += ["could not be read, then or now"] * earlier.stack_unknown
    yield from _labelled(Styled("stack", "bold"), stack or ["the same"], shown)
    # What ran before a GPU was open has plain "gpu", or no device at all.
    several = len({words.place(case) for case in job.cases if case.device not in ("", "gpu")}) > 1
    for difference, group in groupby(earlier.cases, lambda case: case.difference):
        label = _LABELS.get(difference, Styled("changed"))
        texts = [_case(each, several) for each in group]
        yield from _labelled(label, texts, None if verbose else _CASES_SHOWN)
    if earlier.compared and not earlier.cases:
        margin = f"about {earlier.noise * 100:.0f} %"
        speeds = f", and no speed moved beyond its noise, {margin}" * bool(earlier.timed)
        same = f"the same in {words.counted(earlier.compared, 'case')}"
        yield [Styled("results", "green"), same + speeds]
    answers = any(case.difference in _OF_ANSWERS for case in earlier.cases)
    if answers and not stack and earlier.seed != job.spec.seed:
        yield ["", f"Inputs differ from run to run; --seed {earlier.seed} gives the earlier ones."]


def _labelled(label: Styled, texts: Sequence[str], most: int | None) -> Iterator[list[Cell]]:
    # A line that says "and 1 more" might as well name it.
    shown = list(texts if most is None or len(texts) <= most + 1 else texts[:most])
    if len(shown) < len(texts):
        shown.append(f"and {len(texts) - len(shown):,} more; --verbose lists all")
    for number, text in enumerate(shown):
        yield ["" if number else label, text]


def _case(case: CaseComparison, with_place: bool) -> str:
    name = case.case_id + words.place(case.after) * with_place
    if case.difference in _OF_SPEED:
        was, now = (side.measurements[0] for side in (case.before, case.after))
        figures = " -> ".join(changes.quantity(each.value, each.unit) for each in (was, now))
        marks = " ".join(dict.fromkeys(filter(None, map(words.mark, (case.before, case.after)))))
        return f"{name}: {figures}, {changes.speed(case.change).text} {marks}".strip()
    if case.difference == api.DIFFERENCE_BACK_ENDS:
        return case.caveat
    if case.difference == api.DIFFERENCE_NOT_TESTED:
        return f"{name}: {cut(words.headline(case.after), 100)}"
    return name
