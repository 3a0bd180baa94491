"""A site's own checks, from the [checks.NAME] tables of the agent's config file."""

import importlib.util
import re
import symtable
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from apufleet.errors import InvalidInput, quoted, unknown
from apufleet.options import anchored
from apufleet.parameters import values_for
from apufleet.quantities import parse_duration, parse_size
from apufleet.toml_files import convert
from apufleet_agent.config.catalogue import describe_check
from apufleet_checks.catalogue import CHECKS, SUITES, Check, Parameter

_MAX_SOURCE = 1 << 20
# The agent reports its own troubles under the last three.
_TAKEN = {*(c.name for c in CHECKS), *(s.name for s in SUITES), "apufleet", "job", "runtime"}
# The worker gives every check these.
_TAKEN_PARAMETERS = {"time_limit", "selected"}


@dataclass(frozen=True)
class SiteCheck:
    check: Check
    suites: tuple[str, ...]
    # Read once, with the config. Workers get this, and never the path.
    source: str


class _CheckTable(msgspec.Struct):
    summary: str
    file: str | None = None
    # In its place: a program of the site's, whose calls are checked as by `verify`.
    script: str | None = None
    arguments: tuple[str, ...] = ()
    kind: str = "correctness"
    suites: tuple[str, ...] = ()
    parameters: dict[str, dict[str, Any]] = {}


class _ParameterTable(msgspec.Struct):
    type: str
    summary: str = ""
    default: str | int | list[str | int] = ""
    # Where it differs from `default`.
    cpu_default: str | int | list[str | int] = ""
    many: bool = False
    minimum: int | str | None = None
    maximum: int | str | None = None
    choices: tuple[str, ...] = ()


def load_site_checks(path: Path, tables: Mapping[str, Any]) -> tuple[SiteCheck, ...]:
    declared = tables.get("checks", {})
    if not isinstance(declared, dict) or not all(isinstance(t, dict) for t in declared.values()):
        raise InvalidInput(f"{path}: checks: give each check a table, as in [checks.my-kernel]")
    return tuple(_load(path, name, table) for name, table in declared.items())


def _load(path: Path, name: str, raw: dict[str, Any]) -> SiteCheck:
    place = key = f"checks.{name if name.isprintable() else quoted(name)}"
    table = convert(raw, _CheckTable, path, key)
    declared = {
        each: convert(value, _ParameterTable, path, f"{key}.parameters.{each}")
        for each, value in table.parameters.items()
    }
    try:
        _check_name(name, _TAKEN)
        place = f"{key}.summary"
        summary = _one_line(table.summary)
        place = f"{key}.kind"
        kind = _one_of("kind", table.kind, ("correctness", "benchmark"))
        place = f"{key}.suites"
        suites = [_one_of("suite", each, [s.name for s in SUITES]) for each in table.suites]
        parameters = []
        for each, value in declared.items():
            place = f"{key}.parameters.{each}"
            parameters.append(_parameter(each, value))
        check = Check(name, kind, f"apufleet_site_{name}", summary, tuple(parameters))
        place = f"{key}.parameters"
        for device in ("gpu", "cpu"):
            values_for(describe_check(check), {}, device)
        place = f"{key}.{'file' if table.script is None else 'script'}"
        return SiteCheck(check, (*suites, "deep"), _source_of(table, path))
    except InvalidInput as error:
        raise InvalidInput(f"{path}: {place}: {error}") from None


def _check_name(name: str, taken: set[str]) -> None:
    if not re.fullmatch(r"[a-z][a-z0-9_-]{0,63}", name):
        raise InvalidInput(
            f"the name {quoted(name)} must start with a small letter and have only small letters, "
            "digits, '_' and '-', up to 64 in all"
        )
    if name in taken:
        raise InvalidInput(f"the name {quoted(name)} is built in; choose another")


def _one_line(text: str) -> str:
    line = " ".join(text.split())
    if len(line) > 500 or re.search(r"[\x00-\x1f\x7f-\x9f]", line):
        raise InvalidInput("a summary can have at most 500 characters, and no control codes")
    return line


def _one_of(what: str, text: str, choices: tuple[str, ...] | list[str]) -> Any:
    if text not in choices:
        raise InvalidInput(unknown(what, text, choices))
    return text


def _parameter(name: str, table: _ParameterTable) -> Parameter:
    _check_name(name, _TAKEN_PARAMETERS)
    kind = _one_of("type", table.type, ("integer", "choice", "size", "duration"))
    if (kind == "choice") != bool(table.choices):
        raise InvalidInput('choices and type = "choice" go together')
    if name == "threads" and (kind != "integer" or table.many):
        raise InvalidInput("threads sets torch's CPU threads, so it must be one integer")
    for choice in table.choices:
        if not re.fullmatch(r"[a-z0-9_.+-]{1,64}", choice):
            raise InvalidInput(f"choice {quoted(choice)} must be one word in small letters")
    low, high = _bound(table.minimum, kind), _bound(table.maximum, kind)
    if high is not None and high < (low or 0):
        raise InvalidInput("its maximum is below its minimum, which is 0 unless given")
    default, on_cpu = _text(table.default), _text(table.cpu_default)
    summary = _one_line(table.summary)
    return Parameter(
        name, kind, summary, default, on_cpu or default, table.many, low, high, table.choices
    )


def _bound(value: int | str | None, kind: str) -> float | None:
    if not isinstance(value, str):
        if value is not None and abs(value) >= 1 << 63:
            raise InvalidInput("a minimum or maximum must fit in 64 bits")
        return value
    if kind not in ("size", "duration"):
        raise InvalidInput(f"give the bound {quoted(value)} as a whole number, without quotes")
    return parse_size(value) if kind == "size" else parse_duration(value)


def _text(default: str | int | list[str | int]) -> str:
    return ",".join(map(str, default)) if isinstance(default, list) else str(default)


def _source_of(table: _CheckTable, config: Path) -> str:
    if table.script is None:
        if table.arguments:
            raise InvalidInput("arguments are for a script")
        return _read_source(table.file or "", config)
    if table.file is not None or table.parameters or table.kind != "correctness":
        raise InvalidInput("a script takes arguments, and no file, parameters or kind")
    if not table.script or "\0" in "".join([table.script, *table.arguments]):
        raise InvalidInput("give the path of a Python file")
    # It is not looked for here, since it may exist only in a container.
    command = [str(anchored(table.script, config.absolute())), *table.arguments]
    return f"from apufleet_checks.calls import site\ncases = site.cases_of({command!r})\n"


def _read_source(text: str, config: Path) -> str:
    """Read and parse a check's file. It is never run here, since it imports torch."""
    if not text or "\0" in text:
        raise InvalidInput("give the path of a Python file")
    file = anchored(text, config)
    try:
        with open(file, "rb") as opened:
            raw = opened.read(_MAX_SOURCE + 1)
        if len(raw) > _MAX_SOURCE:
            raise InvalidInput(f"{file} is larger than 1 MiB")
        source = importlib.util.decode_source(raw)
        with warnings.catch_warnings(action="ignore"):
            compile(source, file, "exec", dont_inherit=True)
            names = symtable.symtable(source, file, "exec").get_symbols()
    except OSError as error:
        raise InvalidInput(f"cannot read {file}: {error.strerror}") from None
    except SyntaxError as error:
        line = f", line {error.lineno}" if error.lineno else ""
        raise InvalidInput(f"{file}{line}: {error.msg}") from None
    except ValueError:
        raise InvalidInput(f"{file} is not Python in UTF-8") from None
    if not any(name.get_name() == "cases" and name.is_local() for name in names):
        raise InvalidInput(f"{file} defines no function cases(plan)")
    return source
