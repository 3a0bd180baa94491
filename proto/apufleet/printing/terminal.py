"""Lines and tables on a terminal or a pipe. Whatever text passes through here stays text."""

import os
import re
import shutil
import sys
import textwrap
import unicodedata
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import click

GAP = "  "
# With less room than this beside the other columns, a table's last cell goes under its row.
NARROWEST_TEXT = 24
# Programs colour their own stderr; spelt out, those codes would only be noise.
_COLOUR_CODE = re.compile(r"\x1b\[[0-9;]*m")
# Glues a number to its unit while a line is wrapped. `safe` escapes any that the text had itself.
_GLUE = "\x00"
_QUANTITY = re.compile(
    r"(?<=\d) (?=(?:[nµm]?s|[kKMGTP]?i?(?:B|FLOP|W|Hz)|(?:samples|tokens)/[sJ]|%|°C)(?!\w))"
)


class Styled(NamedTuple):
    """`style` is "bold", "dim" or a colour, and never comes from a host."""

    text: str
    style: str = ""


Cell = str | Styled


def safe(text: str) -> str:
    """One line in which control characters are spelt out, so that no terminal obeys them."""
    if text.isprintable():
        return text
    return "".join(
        character if character.isprintable() else character.encode("unicode_escape").decode()
        for character in _COLOUR_CODE.sub("", text).expandtabs(4)
    )


def safe_lines(text: str) -> list[str]:
    return [safe(line) for line in re.split(r"\r?\n", text.rstrip())]


def columns() -> int:
    """The room for a line. Lines that go to a pipe are not wrapped, unless COLUMNS says so."""
    if sys.stdout.isatty() or os.environ.get("COLUMNS", "").isdigit():
        return max(shutil.get_terminal_size().columns, 40)
    return sys.maxsize


def width(cell: Cell) -> int:
    text = safe(_styled(cell).text)
    if text.isascii():
        return len(text)
    return sum(
        0 if unicodedata.combining(each) else 1 + (unicodedata.east_asian_width(each) in "WF")
        for each in text
    )


def cut(text: str, room: int) -> str:
    """One line of at most this width, which ends in "..." if some of it is left out."""
    text = safe(" ".join(safe_lines(text)))
    if width(text) <= room:
        return text
    text = text[: max(room - 3, 0)]
    while text and width(text) > room - 3:
        text = text[:-1]
    return text.rstrip() + "..."


def print_line(*cells: Cell, err: bool = False) -> None:
    _write("".join(map(_paint, cells)), err)


def print_text(text: Cell, indent: int = 0) -> None:
    """Prose, wrapped between words."""
    print_table([[text]], indent=indent)


def print_table(
    rows: Iterable[Sequence[Cell]],
    header: Sequence[str] = (),
    *,
    indent: int = 0,
    right: Iterable[int] = (),
) -> None:
    """Aligned columns, of which only the last wraps, so that nothing is ever cut off.

    A column that is empty in every row is left out. Those in `right` are aligned to the right.
    """
    body = list(rows)
    if not body:
        return
    last, numeric = len(body[0]) - 1, set(right)
    used = [at for at in range(last + 1) if any(_styled(row[at]).text for row in body)]
    if header:
        body.insert(0, [Styled(title.upper(), "dim") for title in header])
    widths = {at: max(width(row[at]) for row in body) for at in used if at != last}
    start = indent + sum(widths.values()) + len(GAP) * len(widths)
    room = columns() - start
    for number, row in enumerate(body):
        line = " " * indent
        for at, wide in widths.items():
            padding = " " * (wide - width(row[at]))
            line += padding + _paint(row[at]) if at in numeric else _paint(row[at]) + padding
            line += GAP
        text, style = _styled(row[last] if last in used else "")
        margin, lines = start, _wrap(text, room)
        if widths and room < NARROWEST_TEXT and width(text) > room:
            margin = indent + 4
            is_title = bool(header) and number == 0
            lines = ["", *([] if is_title else _wrap(text, columns() - margin))]
        _write((line + _paint(Styled(lines[0], style))).rstrip())
        for more in lines[1:]:
            _write((" " * margin + _paint(Styled(more, style))).rstrip())


def _wrap(text: str, room: int) -> list[str]:
    wrapper = textwrap.TextWrapper(max(room, 1), break_long_words=False, break_on_hyphens=False)
    return [
        piece.replace(_GLUE, " ")
        for line in safe_lines(text)
        for piece in ([line] if len(line) <= room else wrapper.wrap(_QUANTITY.sub(_GLUE, line)))
    ] or [""]


def _styled(cell: Cell) -> Styled:
    return cell if isinstance(cell, Styled) else Styled(cell)


def _paint(cell: Cell) -> str:
    text, style = _styled(cell)
    if not text or not style or os.environ.get("NO_COLOR") or os.environ.get("TERM") == "dumb":
        return safe(text)
    if style in ("bold", "dim"):
        return click.style(safe(text), bold=style == "bold" or None, dim=style == "dim" or None)
    return click.style(safe(text), fg=style)


def _write(line: str, err: bool = False) -> None:
    # click drops the colours where the stream is no terminal.
    encoding = (sys.stderr if err else sys.stdout).encoding or "utf-8"
    click.echo(line.encode(encoding, "backslashreplace").decode(encoding), err=err)
