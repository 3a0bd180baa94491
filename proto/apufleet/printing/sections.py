"""A table with a title and notes, which the terminal and Markdown each draw in their own way."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from apufleet.printing.terminal import (
    Cell,
    Styled,
    columns,
    print_heading,
    print_line,
    print_table,
    width,
)

INDENT = 2
# The room that a table's first column keeps when its longest cells take lines of their own.
_LEAST_FIRST = 8


@dataclass(frozen=True)
class Section:
    """Without a title it continues the section before it."""

    title: str = ""
    place: str = ""
    header: Sequence[Cell] = ()
    # The last cell of each row is free text, which may be wrapped.
    rows: Sequence[Sequence[Cell]] = ()
    right: Sequence[int] = ()
    # A key, and what it stands for.
    notes: Sequence[tuple[str, str]] = ()
    # Whether a table that is too wide is drawn in parts, each with the first column.
    splits: bool = False


def print_section(section: Section) -> None:
    if section.title:
        print_line()
        print_heading(Styled(section.title, "bold"), section.place)
    elif section.header:
        print_line()
    if section.splits and section.rows:
        for number, part in enumerate(_parts(section)):
            if number:
                print_line()
            rows = [[row[at] for at in part] for row in section.rows]
            right = [column for column, at in enumerate(part) if at in section.right]
            print_table(rows, [section.header[at] for at in part], indent=INDENT, right=right)
    else:
        print_table(section.rows, section.header, indent=INDENT, right=section.right)
    print_table(([Styled(key, "dim"), text] for key, text in section.notes), indent=INDENT)


def _parts(section: Section) -> Iterator[list[int]]:
    """The columns of each part. A long first cell takes a line of its own, if that saves parts."""
    first, *others, _ = (
        max(map(width, column)) for column in zip(section.header, *section.rows, strict=True)
    )
    beside = sum(2 + wide for wide in others)
    if first > columns() // 2 or INDENT + _LEAST_FIRST + beside <= columns():
        first = min(first, _LEAST_FIRST)
    part, used = [0], INDENT + first
    for at, wide in enumerate(others, start=1):
        if len(part) > 1 and used + 2 + wide > columns():
            yield [*part, -1]
            part, used = [0], INDENT + first
        part.append(at)
        used += 2 + wide
    yield [*part, -1]
