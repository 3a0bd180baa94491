"""The texts that an attempt's cases repeat, such as a traceback, each stored once. Pure functions.

In `case_rows.details`, a number stands for that row of `case_texts`. A shared text has marks in
place of the case's own id and message, and may give its start as so many characters of another.
The view `case_results` puts them together in SQL, as `whole` and `details` do here.
"""

import os
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from apufleet.v1.result_pb2 import CaseResult

_ID, _MESSAGE = "\x01", "\x02"
# Characters. A shorter text costs less than a row of its own.
_SHORTEST = 24
# A text from this length is shared even if it comes once, since it may start like another.
_LONG = 512


class Text(NamedTuple):
    """A row of `case_texts`."""

    number: int
    # The number of a text that has no base itself, and how many of its characters come first.
    base: int | None
    base_length: int
    rest: str


class Stored(NamedTuple):
    """A case's columns."""

    message: str
    message_number: int | None
    details: dict[str, str | int] | None


def split(cases: Sequence[CaseResult]) -> tuple[list[Stored], list[Text]]:
    marked = [_marked(case) if case.details else {} for case in cases]
    counts = Counter(text for details in marked for text in details.values())
    counts.update(case.message for case in cases)
    shared = sorted(
        text for text, count in counts.items() if len(text) >= (_SHORTEST if count > 1 else _LONG)
    )
    numbers = {text: number for number, text in enumerate(shared)}
    stored = []
    for case, own in zip(cases, marked, strict=True):
        message = numbers.get(case.message)
        columns: dict[str, str | int] = dict(case.details) if case.details else {}
        columns |= {key: numbers[text] for key, text in own.items() if text in numbers}
        stored.append(Stored(case.message if message is None else "", message, columns or None))
    return stored, _with_bases(shared)


def whole(texts: Iterable[Text]) -> dict[int, str]:
    """Return an attempt's shared texts by number."""
    rows = {text.number: text for text in texts}
    return {
        number: rest if base is None else rows[base].rest[:length] + rest
        for number, base, length, rest in rows.values()
    }


def details(
    stored: Mapping[str, str | int], texts: Mapping[int, str], case_id: str, message: str
) -> dict[str, str]:
    return {
        key: texts[value].replace(_ID, case_id).replace(_MESSAGE, message)
        if isinstance(value, int)
        else value
        for key, value in stored.items()
    }


def _marked(case: CaseResult) -> dict[str, str]:
    """Return the details that can be shared, which are those with no mark of their own."""
    case_id, message, found = case.id, case.message, {}
    for key, text in case.details.items():
        if len(text) >= _SHORTEST and not any(mark in text + case_id for mark in (_ID, _MESSAGE)):
            marked = text.replace(message, _MESSAGE) if len(message) >= _SHORTEST else text
            found[key] = marked.replace(case_id, _ID) if case_id else marked
    return found


def _with_bases(ordered: Sequence[str]) -> list[Text]:
    """In order, a text starts most like those just before it."""
    rows: list[Text] = []
    base = None
    for number, text in enumerate(ordered):
        earlier = "" if base is None else ordered[base]
        length = len(os.path.commonprefix([earlier, text]))  # noqa: RUF071
        if length > max(len(text) // 4, _SHORTEST):
            rows.append(Text(number, base, length, text[length:]))
        else:
            rows.append(Text(base := number, None, 0, text))
    return rows
