"""Many cases' ids in little room."""

from collections.abc import Iterable, Sequence

from apufleet.printing import host_names
from apufleet.printing.families import family, grouped
from apufleet.printing.terminal import width
from apufleet.v1.result_pb2 import CaseResult


def named(cases: Iterable[CaseResult], room: int) -> str:
    """The ids if they fit, and else patterns with counts: "attention/flash/*/fp32 (40)".

    There is a pattern for each family or, where those are too many, for each check.
    """
    distinct = list({case.id: case for case in cases}.values())
    if width(text := ", ".join(case.id for case in distinct)) <= room:
        return text
    checks = grouped(distinct, lambda case: case.check)
    names = {
        check: [_pattern(each) for each in grouped(group, family).values()]
        for check, group in checks.items()
    }
    for check in sorted(names, key=lambda check: -len(names[check])):
        if width(", ".join(name for each in names.values() for name in each)) > room:
            names[check] = [_pattern(checks[check])]
    return host_names.some([name for each in names.values() for name in each], room)


def count(cases: Iterable[CaseResult]) -> int:
    """A case counts once, on however many hosts and devices it ran."""
    return len({case.id for case in cases})


def _pattern(cases: Sequence[CaseResult]) -> str:
    if len(cases) == 1:
        return cases[0].id
    ids = [case.id.split("/") for case in cases]
    parts = [each[0] if len(set(each)) == 1 else "*" for each in zip(*ids, strict=False)]
    if len(set(map(len, ids))) > 1 and "*" in parts:
        del parts[parts.index("*") :]
    while parts and parts[-1] == "*":
        parts.pop()
    return f"{'/'.join(parts) or cases[0].check} ({len(cases):,})"
