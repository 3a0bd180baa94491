"""Lines and tables on a terminal or a pipe. Whatever text passes through here stays text."""

import os
import re
import shutil
import sys
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import click

GAP = "  "
_PIPE_COLUMNS = 80
# How much further than its row a cell is indented when it cannot stand in its column.
_HANG = 4
# With less room than this beside the other columns, a table's last cell goes under its row.
NARROWEST_TEXT = 24
# Programs colour their own stderr; spelt out, those codes would only be noise.
_COLOUR_CODE = re.compile(r"\x1b\[[0-9;]*m")
# Stands for a space at which a line must not break. `safe` escapes any that the text had itself.
_GLUE = "\x00"
_QUANTITY = re.compile(
    r"(?<=\d) (?=(?:[nµm]?s|[kKMGTP]?i?(?:B|FLOP|W|Hz)|(?:samples|tokens)/[sJ]|%|°C)(?!\w))"
    r"|(?<=\S) (?=\([\d,]+\))"
)
# A command within a sentence: in backticks, or after a colon and up to the end of the line.
_COMMAND = re.compile(r"`[^`]+`|(?<=: )apufleet(?:-[a-z]+)? .*")
_TO_PASTE = re.compile(rf"\W*(?:https?://|apufleet(?:-[a-z]+)?{_GLUE})")
_AFTER_A_SEPARATOR = re.compile(rf"(?<=[/.,_{_GLUE}-])")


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
    """The room for a line: the terminal's width, or 80 in a pipe. COLUMNS overrides both."""
    if sys.stdout.isatty() or os.environ.get("COLUMNS", "").isdigit():
        return max(shutil.get_terminal_size().columns, 40)
    return _PIPE_COLUMNS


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


def wrap(text: str, room: int) -> list[str]:
    """Lines of at most this width. Only a URL or a command is left longer, to be pasted."""
    return [piece for line in safe_lines(text) for piece in _wrap_line(line, max(room, 2))]


def clipped(text: str, room: int, lines: int) -> str:
    """Text that takes at most so many lines, and ends in "..." if some of it is left out."""
    found = wrap(text, room)
    if len(found) <= lines:
        return text
    return "\n".join([*found[: lines - 1], cut(f"{found[lines - 1]} ...", room)])


def print_line(*cells: Cell, err: bool = False) -> None:
    """One line, however long."""
    _write("".join(map(_paint, cells)), err)


def print_heading(*cells: Cell) -> None:
    """One line if it fits. If not, it is wrapped, and all of it takes the first cell's style."""
    if sum(map(width, cells)) <= columns():
        print_line(*cells)
    else:
        text = "".join(safe(_styled(cell).text) for cell in cells)
        print_text(Styled(text, _styled(cells[0]).style))


def print_text(text: Cell, indent: int = 0) -> None:
    """Prose, wrapped between words."""
    print_table([[text]], indent=indent)


def print_table(
    rows: Iterable[Sequence[Cell]],
    header: Sequence[Cell] = (),
    *,
    indent: int = 0,
    right: Iterable[int] = (),
) -> None:
    """Aligned columns that fit the line, with nothing cut off.

    The last column wraps, or goes under its row. Where the others are too wide, their longest cells
    each end a line, and the row goes on below. A column that is empty in every row is left out.
    Those in `right` are aligned to the right. A title is put in capitals unless it is Styled.
    """
    body = list(rows)
    if not body:
        return
    last, numeric, room = len(body[0]) - 1, set(right), columns()
    used = [at for at in range(last + 1) if any(_styled(row[at]).text for row in body)]
    sizes = {at: {width(row[at]) for row in body} for at in used if at != last}
    if header:
        body.insert(0, list(map(_title, header)))
    least = {at: width(body[0][at]) if header else len(GAP) for at in sizes}
    if header:
        sizes = {at: {*each, least[at]} for at, each in sizes.items()}
    widths = _narrowed(sizes, least, room - indent)
    for number, row in enumerate(body):
        lines = _Lines(indent, room)
        start = indent
        for at, wide in widths.items():
            lines.add(row[at], start + max(wide - width(row[at]), 0) * (at in numeric))
            start += wide + len(GAP)
        if last in used:
            is_title = bool(header) and number == 0
            if not is_title or start + width(row[last]) <= room:
                lines.add_text(row[last], start)
        for line in lines.painted:
            _write(line.rstrip())


def _title(title: Cell) -> Styled:
    return title if isinstance(title, Styled) else Styled(title.upper(), "dim")


def _narrowed(sizes: dict[int, set[int]], least: dict[int, int], room: int) -> dict[int, int]:
    """Each column's width. While they do not fit, the widest shrinks to its next longest cell."""
    widths = {at: max(each) for at, each in sizes.items()}
    while sum(widths.values()) + len(GAP) * (len(widths) - 1) > room:
        if not (loose := [at for at in widths if widths[at] > least[at]]):
            break
        at = max(loose, key=widths.__getitem__)
        widths[at] = max([least[at], *(size for size in sizes[at] if size < widths[at])])
    return widths


class _Lines:
    """The lines of one row of a table, filled from left to right."""

    def __init__(self, indent: int, room: int) -> None:
        self.painted = [""]
        self._indent, self._room, self._end = indent, room, 0

    def add(self, cell: Cell, start: int) -> None:
        text, style = _styled(cell)
        if start + width(text) <= self._room:
            self._put(cell, start)
        else:
            self._put_below(Styled(safe(text), style), start)

    def add_text(self, cell: Cell, start: int) -> None:
        """Wrapped within its column, unless that is too narrow for it."""
        text, style = _styled(cell)
        room, below = self._room - start, self._room - self._indent - _HANG
        if width(text) > room and start > self._indent:
            longest = max(map(_span, _words(" ".join(safe_lines(text)))), default=0)
            if room < NARROWEST_TEXT or room < longest <= below:
                self._put_below(cell, start)
                return
        self._put_lines(wrap(text, room), style, start)

    def _put_below(self, cell: Cell, start: int) -> None:
        text, style = _styled(cell)
        start = min(start, self._indent + _HANG)
        self._put_lines(wrap(text, self._room - start), style, start)

    def _put_lines(self, lines: Sequence[str], style: str, start: int) -> None:
        for number, line in enumerate(lines):
            if number:
                self._break()
            self._put(Styled(line, style), start)

    def _put(self, cell: Cell, start: int) -> None:
        if not _styled(cell).text:
            return
        if self._end and self._end + len(GAP) > start:
            self._break()
        self.painted[-1] += " " * (start - self._end) + _paint(cell)
        self._end = start + width(cell)

    def _break(self) -> None:
        self.painted.append("")
        self._end = 0


def _wrap_line(line: str, room: int) -> Iterator[str]:
    if width(line) <= room:
        yield line
        return
    margin = line[: len(line) - len(line.lstrip(" "))][: room // 2]
    done, used = list[str](), len(margin) - 1
    for word in _words(line):
        for part in [word] if _TO_PASTE.match(word) else _folded(word, room - len(margin)):
            text = part.replace(_GLUE, " ").rstrip()
            if done and used + 1 + width(text) > room:
                yield margin + " ".join(done)
                done, used = [], len(margin) - 1
            done.append(text)
            used += 1 + width(text)
    yield margin + " ".join(done)


def _words(line: str) -> list[str]:
    """A number with its unit is one word, and so are a name with its count, and a command."""
    line = _COMMAND.sub(lambda found: found[0].replace(" ", _GLUE), line)
    return _QUANTITY.sub(_GLUE, line).split()


def _folded(word: str, room: int) -> Iterator[str]:
    """A word that is longer than a line, in parts that end after a separator where they can."""
    part, used = "", 0
    for piece in _AFTER_A_SEPARATOR.split(word):
        for unit in [piece] if _span(piece) <= room else piece:
            if part and used + _span(unit) > room:
                yield part
                part, used = "", 0
            part, used = part + unit, used + _span(unit)
    yield part


def _span(word: str) -> int:
    return width(word.replace(_GLUE, " "))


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
