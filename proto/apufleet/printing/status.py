"""A fleet's health on one screen: counts, and then problems grouped by cause."""

import math
import sys
from collections import Counter
from collections.abc import Collection, Sequence

from apufleet.errors import Exit
from apufleet.printing import host_names, receivers, words
from apufleet.printing.terminal import (
    Cell,
    Styled,
    columns,
    cut,
    print_heading,
    print_line,
    width,
    wrap,
)
from apufleet.v1.health_pb2 import (
    HEALTH_HEALTHY,
    GetStatusResponse,
    HealthGroup,
)

# What a host can be that --fail-on can name.
CONDITIONS = ("failing", "untested", "stale", "degraded", "warning", "offline")
# Of a terminal's 24, which leaves one for the prompt.
_LINES = 23
# So many causes are told in full, even if others must then be left out.
_FEWEST_IN_FULL = 2
_HINT = Styled("--verbose shows every cause, host and command in full.", "dim")
_PROMPT = Styled("$ ", "dim")
_MARGIN = " " * len("untested  ")

Line = list[Cell]


def exit_status(status: GetStatusResponse, fail_on: Collection[str] = ()) -> Exit:
    present = {name for name, count in _counts(status).items() if count}
    if status.offline_hosts:
        present.add("offline")
    if any(group.reason.health == HEALTH_HEALTHY for group in status.groups):
        present.add("warning")
    if present & {"failing", *fail_on}:
        return Exit.FAILED
    unknown = not status.hosts or status.database_problem
    return Exit.UNTESTED if present & {"untested", "stale"} or unknown else Exit.OK


def out_of_date(database_problem: str) -> str:
    return f"This may be out of date, since no new result can be stored: {database_problem}"


def print_status(status: GetStatusResponse, *, verbose: bool = False) -> None:
    """With `verbose`, every cause and every host, however long that is."""
    for line in _everything(status) if verbose else _one_screen(status):
        _print(line)


def _print(line: Line) -> None:
    """A line that is too long is wrapped in its last cell, unless that is a command."""
    if sum(map(width, line)) <= columns() or _PROMPT in line:
        print_line(*line)
        return
    *lead, last = line
    text, style = last if isinstance(last, Styled) else Styled(last)
    if (margin := sum(map(width, lead))) > columns() // 2:
        print_heading(*line)
        return
    for part in wrap(text, columns() - margin):
        print_line(*lead, Styled(part, style))
        lead = [" " * margin]


def _counts(status: GetStatusResponse) -> dict[str, int]:
    return {name: getattr(status, name) for name in words.HEALTH_COLOURS}


def _headline(status: GetStatusResponse) -> Line:
    line: Line = [Styled(_hosts(status.hosts), "bold")]
    for name, count in _counts(status).items():
        if count:
            line += [
                ", " if line[1:] else ": ",
                Styled(f"{count:,} {name}", words.HEALTH_COLOURS[name]),
            ]
    return line


def _everything(status: GetStatusResponse) -> list[Line]:
    return _lines(status, len(status.groups), len(status.groups), sys.maxsize)


def _one_screen(status: GetStatusResponse) -> list[Line]:
    """As many causes as fit, and of those as many in full as fit."""
    room = columns()
    most = min(len(status.groups), _LINES)
    fewest = min(_FEWEST_IN_FULL, most)
    layouts = [(full, most) for full in range(most, fewest - 1, -1)]
    layouts += [(min(fewest, shown), shown) for shown in range(most - 1, 0, -1)]
    for full, shown in layouts:
        lines = _lines(status, full, shown, room)
        if rest := status.groups[shown:]:
            lines += [[], [_left_out(rest)], [_HINT]]
        elif lines != _everything(status):
            lines += [[], [_HINT]]
        if _height(lines, room) <= _LINES:
            break
    return lines


def _lines(status: GetStatusResponse, full: int, shown: int, room: int) -> list[Line]:
    """With the first `full` causes in full, and a line each for the rest of the first `shown`."""
    lines = [_headline(status)]
    if status.database_problem:
        lines.append([Styled(out_of_date(status.database_problem), "red")])
    if offline := status.offline_hosts:
        lead = f"{len(offline):,} offline: "
        lines.append([Styled(lead, "bold"), host_names.some(offline, room - len(lead))])
    for trouble in receivers.failures(status.receivers):
        lines.append([Styled(trouble, "yellow")])
    for group in status.groups[:full]:
        lines += [[], *_in_full(group, room)]
    brief = [_in_brief(group, room) for group in status.groups[full:shown]]
    return [*lines, [], *brief] if brief else lines


def _in_full(group: HealthGroup, room: int) -> list[Line]:
    reason, room = group.reason, room - len(_MARGIN)
    lead = f"{_hosts(len(group.hosts))}: "
    lines: list[Line] = [
        [_label(group), Styled(cut(reason.cause, room), "bold")],
        [_MARGIN, lead, host_names.some(group.hosts, room - len(lead))],
    ]
    if reason.detail:
        lines += [[_MARGIN, text] for text in _two_lines(_whose(group) + reason.detail, room)]
    if reason.command:
        # Never cut, so that it can be pasted.
        lines.append([_MARGIN, _PROMPT, Styled(_command(group, room), "cyan")])
    return lines


def _whose(group: HealthGroup) -> str:
    if len(group.hosts) == 1:
        return ""
    return f"{'worst ' * bool(group.reason.change)}on {group.worst_host}: "


def _two_lines(text: str, room: int) -> list[str]:
    text = cut(text, sys.maxsize)
    if width(text) <= room:
        return [text]
    first = cut(text, room).removesuffix("...")
    first = first.rpartition(" ")[0] or first
    return [first, cut(text[len(first) :].strip(), room)]


def _command(group: HealthGroup, room: int) -> str:
    """For all the hosts if one command serves them and their names fit, and else for the worst."""
    reason, names = group.reason, ",".join(group.hosts)
    if not group.one_command or len(names) > room:
        return reason.command
    return reason.command.replace(f" --host {group.worst_host} ", f" --host {names} ")


def _in_brief(group: HealthGroup, room: int) -> Line:
    room -= len(_MARGIN)
    where = host_names.some(group.hosts, room - width(group.reason.cause) - len(" ()"))
    if width(f"{group.reason.cause} ({where})") > room:
        where = _hosts(len(group.hosts))
    return [_label(group), f"{cut(group.reason.cause, room - len(f' ({where})'))} ({where})"]


def _left_out(groups: Sequence[HealthGroup]) -> str:
    kinds = Counter(words.severity(group.reason).text for group in groups)
    parts = ", ".join(f"{count:,} {kind}" for kind, count in kinds.items())
    return f"And {len(groups):,} more cause{'s' * (len(groups) > 1)}: {parts}."


def _label(group: HealthGroup) -> Styled:
    text, style = words.severity(group.reason)
    return Styled(text.ljust(len(_MARGIN)), style)


def _hosts(count: int) -> str:
    return f"{count:,} host{'s' * (count != 1)}"


def _height(lines: Sequence[Line], room: int) -> int:
    """With the lines that the terminal will fold."""
    return sum(max(math.ceil(sum(map(width, line)) / room), 1) for line in lines)
