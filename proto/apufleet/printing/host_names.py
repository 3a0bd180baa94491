"""Hosts' names in little room."""

from collections import defaultdict
from collections.abc import Iterator, Sequence


def some(names: Sequence[str], room: int) -> str:
    """As many as fit, and at least one: "halo-1, halo-2 and 40 more"."""
    if len(text := ", ".join(names)) <= room or len(names) == 1:
        return text
    text = f"{names[0]} and {len(names) - 1:,} more"
    for count in range(2, len(names)):
        longer = f"{', '.join(names[:count])} and {len(names) - count:,} more"
        if len(longer) > room:
            break
        text = longer
    return text


def shortened(names: Sequence[str], room: int) -> dict[str, str]:
    """Each name as a pattern that fits, and keeps what tells it from the others: "gpu-*-17".

    Names that no such pattern tells apart stay whole.
    """
    best: dict[str, list[str]] = {}
    for forms in _forms(names, room):
        alike = defaultdict(list)
        for name, form in zip(names, forms, strict=True):
            alike[form].append(name)
        best = max(best, alike, key=len)
        if len(best) == len(names):
            break
    short: dict[str, str] = {}
    for form, group in best.items():
        if len(group) == 1:
            short[group[0]] = form
        elif len(best) > 1:
            short |= shortened(group, room)
    owners = defaultdict(list)
    for name, form in short.items():
        owners[form].append(name)
    return {
        name: short[name] if owners.get(short.get(name, "")) == [name] else name for name in names
    }


def _forms(names: Sequence[str], room: int) -> Iterator[list[str]]:
    """The ways to shorten them all alike: without the end, the middle, or both ends."""
    for head in range(room - 1, -1, -1):
        tail = room - 1 - head
        yield [n if len(n) <= room else f"{n[:head]}*{n[len(n) - tail :]}" for n in names]
    for start in range(1, max(map(len, names), default=0) - room + 2):
        yield [n if len(n) <= room else f"*{n[start : start + room - 2]}*" for n in names]
