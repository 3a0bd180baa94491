"""Hosts' names in little room."""

import fnmatch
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
    """Each name as a pattern that matches no other of them: "gpu-*-17".

    It fits the room if it can. If not, it is as short as will do, or else the whole name.
    """
    short: dict[str, str] = {}
    for width in range(room, max(map(len, names), default=0)):
        left = [name for name in names if name not in short]
        if not left:
            break
        for name, form in _told_apart(left, width).items():
            if form == name or len(fnmatch.filter(names, form)) == 1:
                short[name] = form
    return {name: short.get(name, name) for name in names}


def _told_apart(names: Sequence[str], room: int) -> dict[str, str]:
    """The names that some pattern of this length tells from their nearest likes."""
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
            short |= _told_apart(group, room)
    return short


def _forms(names: Sequence[str], room: int) -> Iterator[list[str]]:
    """The ways to shorten them all alike: without the end, the middle, or both ends."""
    for head in range(room - 1, -1, -1):
        tail = room - 1 - head
        yield [n if len(n) <= room else f"{n[:head]}*{n[len(n) - tail :]}" for n in names]
    for start in range(1, max(map(len, names), default=0) - room + 2):
        yield [n if len(n) <= room else f"*{n[start : start + room - 2]}*" for n in names]
