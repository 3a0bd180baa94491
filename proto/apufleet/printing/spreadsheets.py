"""Results as rows of CSV, in which no text can be taken for a formula."""

import re
import unicodedata
from collections.abc import Iterator

from apufleet.printing import words
from apufleet.v1.comparison_pb2 import Result
from apufleet.v1.result_pb2 import Better, Conditions
from apufleet.verdicts import verdict_name

_COMPONENTS = ("kernel", "rocm", "hip", "torch")
# These come last, so that the columns before them keep their places.
_OF_LLMS = ("llama.cpp", "mesa", "ollama", "server")
COLUMNS = (
    *("time", "host", "job", "attempt", "runtime", "device", "env", "variant", "check", "case"),
    *("definition", "verdict", "conditions", "seconds", "measurement", "value", "unit", "better"),
    *("fingerprint", *_COMPONENTS, "message", *_OF_LLMS),
)
_BETTER = {
    number: name.removeprefix("BETTER_").lower() for name, number in Better.items() if number
}
_CONDITIONS = {
    number: name.removeprefix("CONDITIONS_").lower()
    for name, number in Conditions.items()
    if number
}
# Where a cell may begin. In many locales a spreadsheet splits at semicolons, and then pays no
# heed to quotes that open in the middle of what it takes for a cell.
_CELL_START = re.compile(r"(?<=[;\t\r\n])")


def rows(result: Result) -> Iterator[list[str | float]]:
    """One for each measurement, or one if there are none. Numbers stay numbers."""
    case, stack = result.case, result.fingerprint
    before: list[str | float] = [
        result.time.ToJsonString(),
        result.host,
        result.job_id,
        case.attempt,
        result.runtime,
        case.device,
        words.pairs(result.env),
        case.variant,
        case.check,
        case.id,
        case.definition,
        verdict_name(case.verdict),
        _CONDITIONS.get(case.conditions, ""),
        case.seconds,
    ]
    after = [stack.digest, *(stack.components.get(name, "") for name in _COMPONENTS), case.message]
    after += (stack.components.get(name, "") for name in _OF_LLMS)
    numbers: list[list[str | float]] = [
        [each.name, each.value, each.unit, _BETTER.get(each.better, "")]
        for each in case.measurements
    ]
    for number in numbers or [["", "", "", ""]]:
        cells = [*before, *number, *after]
        yield [as_text(cell) if isinstance(cell, str) else cell for cell in cells]


def as_text(text: str) -> str:
    """With an apostrophe before what could start a formula, and control characters spelt out."""
    first, *rest = _CELL_START.split(text)
    guarded = "'" * _starts_formula(text) + first
    guarded += "".join("'" * _starts_formula(part) + part for part in rest)
    if guarded.isprintable():
        return guarded
    return "".join(
        each if each.isprintable() or each in "\n\t" else each.encode("unicode_escape").decode()
        for each in guarded
    )


def _starts_formula(text: str) -> bool:
    """Spreadsheets skip blanks and control characters, and some read full-width signs too."""
    visible = (each for each in text if each.isprintable() and each not in ' "')
    return unicodedata.normalize("NFKC", next(visible, "")) in ("=", "+", "-", "@")
