"""The `attention` check as a matrix of features by back ends."""

from collections.abc import Mapping, Sequence

from apufleet.printing import words
from apufleet.printing.families import grouped
from apufleet.printing.sections import Section
from apufleet.printing.terminal import Cell, Styled
from apufleet.v1 import result_pb2
from apufleet.v1.result_pb2 import VERDICT_PASS, VERDICT_SKIP, CaseResult
from apufleet.verdicts import worst

_DTYPES = ("fp32", "fp16", "bf16")
_FORCED = ("flash", "efficient", "math", "cudnn")
# These leave the choice to torch. The lists get a table of their own, to fit 80 columns.
_LISTS = ("list", "priority-list")
_CHOOSING = ("default", *_LISTS)
_MARKS = {
    result_pb2.VERDICT_PASS: "+",
    result_pb2.VERDICT_FAIL: "X",
    result_pb2.VERDICT_WARN: "!",
    result_pb2.VERDICT_ERROR: "?",
}
# One for each reason for declining. Any further reasons share '-'.
_LETTERS = "abcdefghijkmnpqrstuvwyz23456789"
_KEY = "+ right, X failed, ! warning, ? could not test, . not run, others declined"


def is_cell(case: CaseResult) -> bool:
    parts = case.id.split("/")
    return len(parts) == 4 and parts[0] == case.check == "attention" and parts[3] in _DTYPES


def support_matrix(cases: Sequence[CaseResult], place: str) -> list[Section]:
    """From the check's cases on one device under one variant, of which some must be cells."""
    cells = {tuple(case.id.split("/")[1:]): case for case in cases if is_cell(case)}
    present = dict.fromkeys(key[0] for key in cells)
    dtypes = [dtype for dtype in _DTYPES if any(key[2] == dtype for key in cells)]
    declined = grouped((c for c in cells.values() if c.verdict == VERDICT_SKIP), _reason)
    letters = {reason: _LETTERS[at : at + 1] or "-" for at, reason in enumerate(declined)}
    alone = [name for name in _FORCED if name in present]
    alone += [name for name in present if name not in (*_FORCED, *_CHOOSING)]
    tables = [
        _table(backends, dtypes, cells, letters)
        for names in ([*alone, "default"], _LISTS)
        if (backends := [name for name in names if name in present])
    ]
    return [
        Section("attention", place, notes=_facts([c for c in cases if not is_cell(c)])),
        *tables,
        Section(notes=[("cells", f"one mark each for {', '.join(dtypes)}"), ("marks", _KEY)]),
        Section(notes=[(letter, reason) for reason, letter in letters.items()]),
    ]


def _reason(case: CaseResult) -> str:
    return " ".join(case.message.split()) or "no reason given"


def _table(
    backends: list[str],
    dtypes: list[str],
    cells: Mapping[tuple[str, ...], CaseResult],
    letters: Mapping[str, str],
) -> Section:
    header = ["feature"]
    for backend in backends:
        header += [backend, "chose"] if backend in _CHOOSING else [backend]
    rows = []
    for feature in dict.fromkeys(key[1] for key in cells if key[0] in backends):
        row: list[Cell] = [feature]
        for backend in backends:
            found = [cells.get((backend, feature, dtype)) for dtype in dtypes]
            row.append(_marks(found, letters))
            if backend in _CHOOSING:
                row.append(_choice(found))
        rows.append(row)
    return Section(header=header, rows=rows)


def _marks(cases: list[CaseResult | None], letters: Mapping[str, str]) -> Styled:
    def mark(case: CaseResult) -> str:
        declined = case.verdict == VERDICT_SKIP
        return letters[_reason(case)] if declined else _MARKS.get(case.verdict, "?")

    ran = [case.verdict for case in cases if case]
    marks = "".join(mark(case) if case else "." for case in cases)
    return Styled(marks, words.verdict(worst(ran)).style) if ran else Styled("")


def _choice(cases: list[CaseResult | None]) -> str:
    """One name if every type got the same back end, and otherwise one for each."""
    names = [(case and case.details.get("backend", "").replace(", ", "+")) or "." for case in cases]
    distinct = set(names) - {"."}
    return "/".join(names) if len(distinct) > 1 else "".join(distinct)


def _facts(others: Sequence[CaseResult]) -> list[tuple[str, str]]:
    facts = []
    for case in others:
        name, headline = case.id.removeprefix("attention/"), case.message.partition("\n")[0]
        if name == "support":
            named = {"AOTriton": "aotriton", "fused": "fused"}
            facts += [(k, case.details[key]) for k, key in named.items() if case.details.get(key)]
        if case.verdict == VERDICT_PASS and name.rpartition("/")[2] in ("support", "available"):
            continue
        if name.endswith("/available") and case.verdict == VERDICT_SKIP:
            facts.append((name.removesuffix("/available"), f"not available: {_reason(case)}"))
        else:
            verdict = words.verdict(case.verdict).text
            facts.append((name, ": ".join(filter(None, [verdict, headline]))))
    return facts
