"""The `attention` check as a matrix of features by back ends, in words."""

from collections import Counter
from collections.abc import Mapping, Sequence

from apufleet.printing import case_names, words
from apufleet.printing.families import grouped
from apufleet.printing.sections import Section
from apufleet.printing.terminal import Cell, Styled
from apufleet.v1.result_pb2 import VERDICT_PASS, VERDICT_SKIP, CaseResult
from apufleet.verdicts import WORST_FIRST, worst

_DTYPES = ("fp32", "fp16", "bf16")
_FORCED = ("flash", "efficient", "math", "cudnn")
# These leave the choice of a back end to torch.
_CHOOSING = ("default", "list", "priority-list")
_NOT_RUN = Styled("not run", "dim")
_NAMES_WIDTH = 120
# Fewer rows that are alike are not worth folding.
_FEWEST_FOLDED = 4

Cells = Mapping[tuple[str, ...], CaseResult]


def is_cell(case: CaseResult) -> bool:
    parts = case.id.split("/")
    return len(parts) == 4 and parts[0] == case.check == "attention" and parts[3] in _DTYPES


def support_matrix(
    cases: Sequence[CaseResult], place: str, *, brief: bool = False
) -> list[Section]:
    """From the check's cases on one device under one variant, of which some must be cells.

    `brief` folds the commonest row, and leaves out the messages of skips and failures.
    """
    cells = {tuple(case.id.split("/")[1:]): case for case in cases if is_cell(case)}
    dtypes = [dtype for dtype in _DTYPES if any(key[2] == dtype for key in cells)]
    others = [c for c in cases if not is_cell(c) and (c.verdict == VERDICT_PASS or not brief)]
    tables = [_forced(cells, dtypes, brief), _chosen(cells, dtypes, brief)]
    found = [Section("attention", place, notes=_facts(others)), *(t for t in tables if t.rows)]
    if brief:
        return found
    declined = grouped((c for c in cells.values() if c.verdict == VERDICT_SKIP), _reason)
    reasons = [
        ("declined", f"{case_names.named(group, _NAMES_WIDTH)}: {reason}")
        for reason, group in declined.items()
    ]
    return [*found, Section(notes=reasons)]


def _reason(case: CaseResult) -> str:
    return " ".join(case.message.split()) or "no reason given"


def _forced(cells: Cells, dtypes: Sequence[str], brief: bool) -> Section:
    """What each back end did when it was the only one permitted."""
    present = [name for name in dict.fromkeys(key[0] for key in cells) if name not in _CHOOSING]
    backends = sorted(present, key=lambda name: (*_FORCED, name).index(name))
    rows: list[list[Cell]] = [
        [feature, *(_outcome(cells, backend, feature, dtypes) for backend in backends), ""]
        for feature in dict.fromkeys(key[1] for key in cells if key[0] in backends)
    ]
    rows = _folded(rows, "features") if brief else rows
    return Section(header=["feature", *backends, ""], rows=rows, splits=True)


def _outcome(cells: Cells, backend: str, feature: str, dtypes: Sequence[str]) -> Styled:
    """Such as "pass", "declined" or "fail in bf16; pass in fp16"."""
    ran = [cells[key] for dtype in dtypes if (key := (backend, feature, dtype)) in cells]
    if not ran:
        return _NOT_RUN
    # The types that it declined are listed with their reason, below the table.
    told = [case for case in ran if case.verdict != VERDICT_SKIP] or ran
    groups = grouped(told, lambda case: case.verdict)
    parts = [
        _word(group[0])
        + f" in {', '.join(c.id.rpartition('/')[2] for c in group)}" * (len(group) < len(dtypes))
        for verdict in dict.fromkeys([*WORST_FIRST, *groups])
        if (group := groups.get(verdict))
    ]
    return Styled("; ".join(parts), words.verdict(worst(groups)).style)


def _chosen(cells: Cells, dtypes: Sequence[str], brief: bool) -> Section:
    """What ran, and how it fared, where torch had the choice."""
    rows: list[list[Cell]] = [
        ["/".join(name), *(_choice(cells.get((*name, dtype))) for dtype in dtypes), ""]
        for name in dict.fromkeys(key[:2] for how in _CHOOSING for key in cells if key[0] == how)
    ]
    rows = _folded(rows, "choices") if brief else rows
    return Section(header=["torch's choice", *dtypes, ""], rows=rows, splits=True)


def _choice(case: CaseResult | None) -> Styled:
    if not case:
        return _NOT_RUN
    ran = case.details.get("backend", "").replace(", ", "+")
    return Styled(_word(case) + f" on {ran}" * bool(ran), words.verdict(case.verdict).style)


def _word(case: CaseResult) -> str:
    if case.verdict == VERDICT_SKIP:
        return "declined"
    return words.verdict(case.verdict).text or "unknown"


def _folded(rows: list[list[Cell]], noun: str) -> list[list[Cell]]:
    counts = Counter(tuple(row[1:]) for row in rows).most_common(1)
    if not counts or counts[0][1] < _FEWEST_FOLDED:
        return rows
    usual, count = counts[0]
    kept = [row for row in rows if tuple(row[1:]) != usual]
    return [*kept, [f"{count} other {noun}" if kept else f"all {count} {noun}", *usual]]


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
