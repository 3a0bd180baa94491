"""What is noted of each distinct call, and what that adds up to. This imports no torch."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import NamedTuple

# How the message of a failure starts, if it is no wrong result.
RAISED, CRASHED = "it raised ", "the program died of "
_WORST_FIRST = ("fail", "warn", "pass", "skip")
_MOVES = ("_to_copy", "copy_", "clone", "fill_", "zero_", "cat", "stack", "lift_fresh_copy")


class Entry(NamedTuple):
    op: str
    # The least precise among its inputs.
    dtype: str = ""
    # As in a Judgement. Or "running", until the call has returned or "raised".
    verdict: str = ""
    message: str = ""
    where: str = ""
    used: float = 0
    # The operator with its arguments, and the line of the program that it came from.
    call: str = ""
    line: str = ""
    result: int = 0


class Outcome(NamedTuple):
    """The distinct calls of one operator in one type, or those that went unjudged for a reason."""

    name: str
    verdict: str
    message: str
    details: dict[str, str]


def summarise(entries: Iterable[Entry]) -> list[Outcome]:
    """List failures first, in the order in which they came, and then warnings, passes and skips."""
    judged, skipped = defaultdict(list), defaultdict(list)
    ended = (entry for entry in entries if entry.verdict in _WORST_FIRST)
    for entry in sorted(ended, key=lambda entry: _WORST_FIRST.index(entry.verdict)):
        if entry.verdict == "skip":
            skipped[entry.op].append(entry.message)
        else:
            judged[f"{entry.op}/{entry.dtype}"].append(entry)
    found = [_of_judged(name, own) for name, own in judged.items()]
    for op, reasons in skipped.items():
        told = (f"{_calls(count)}, since {why}" for why, count in Counter(reasons).items())
        found.append(Outcome(f"{op}/not-judged", "skip", f"not judged: {'; '.join(told)}", {}))
    return found


def count_computed(entries: Iterable[Entry]) -> int:
    """Count the judged calls, without those that only move data, as loading any model does."""
    judged = (each for each in entries if each.verdict in ("pass", "warn", "fail"))
    return sum(each.op not in _MOVES for each in judged)


def _of_judged(name: str, entries: list[Entry]) -> Outcome:
    lead = entries[0]
    if lead.verdict == "pass":
        used = max(entry.used for entry in entries)
        return Outcome(
            name, "pass", f"{_calls(len(entries))}, within {used:.0%} of the tolerance", {}
        )
    alike = sum(entry.verdict == lead.verdict for entry in entries)
    details = {"op": lead.call, "line": lead.line, "where": lead.where}
    details["calls"] = f"{alike:,} of {_calls(len(entries))}"
    return Outcome(name, lead.verdict, lead.message, {k: v for k, v in details.items() if v})


def _calls(count: int) -> str:
    return f"{count:,} distinct call{'s' * (count != 1)}"
