"""A TOML file of [schedules.NAME] tables. Every refusal names the line and the key."""

import re
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from typing import Any

from apufleet.errors import InvalidInput, quoted, unknown
from apufleet.job_options import parse_variant
from apufleet.names import check_name
from apufleet.options import as_mapping, parse_pair
from apufleet.quantities import parse_duration
from apufleet.specs import parse_devices
from apufleet.toml_files import as_pairs, as_text, line_of, parse_lines, read_lines
from apufleet.v1.job_pb2 import JobSpec, Variant
from apufleet.v1.schedule_pb2 import Schedule


class ScheduleFile:
    """`unpause` names the schedules that say `paused = false`; silence leaves a pause alone."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._lines = read_lines(path)
        self._written: dict[tuple[str, str], str] = {}
        self.unpause: list[str] = []
        document = parse_lines(self._lines, path)
        tables = document.pop("schedules", {})
        if document:
            key = next(iter(document))
            raise self._refusal("unknown key; put each schedule under [schedules.NAME]", key)
        if not isinstance(tables, dict):
            raise self._refusal("give each schedule a table [schedules.NAME]", "schedules")
        if not tables:
            raise InvalidInput(
                f"{path}: has no [schedules.NAME] table, so nothing was changed; "
                "to delete the last schedules, use `apufleet schedules remove NAME...`"
            )
        self.schedules = [self._schedule(name, table) for name, table in tables.items()]

    def placed(self, error: InvalidInput) -> InvalidInput:
        """The collector's refusal, with its place in this file."""
        match = re.fullmatch(r"schedule (\S+): (?:spec\.)?(\w+): (.*)", str(error), re.DOTALL)
        if not match:
            return InvalidInput(f"{self._path}: {error}")
        name, field, cause = match.groups()
        if field in _KEYS:
            return self._refusal(cause, "schedules", name, self._written.get((name, field), field))
        return self._refusal(cause, "schedules", name)

    def _schedule(self, name: str, table: object) -> Schedule:
        if not isinstance(table, dict):
            raise self._refusal("this must be inside a table [schedules.NAME]", "schedules", name)
        try:
            check_name("schedule", name)
        except InvalidInput as error:
            raise self._refusal(str(error), "schedules", name) from None
        fields: dict[str, Any] = {}
        for written, value in table.items():
            try:
                key = _key(written, value)
                if key in fields:
                    raise InvalidInput(f"sets {key} a second time")
                fields[key] = _KEYS[key](value)
            except InvalidInput as error:
                raise self._refusal(str(error), "schedules", name, written) from None
            self._written[name, key] = written
        if not fields.get("checks"):
            raise self._refusal('says nothing to run, as in checks = "quick"', "schedules", name)
        if fields.get("paused") is False:
            self.unpause.append(name)
        spec = JobSpec(**{key: fields.pop(key) for key in _JOB_KEYS if key in fields})
        return Schedule(name=name, spec=spec, **fields)

    def _refusal(self, cause: str, *key: str) -> InvalidInput:
        number = line_of(self._lines, *key)
        line = f"line {number}: " if number else ""
        dotted = ".".join(part if re.fullmatch(r"[\w-]+", part) else quoted(part) for part in key)
        return InvalidInput(f"{self._path}: {line}{dotted}: {cause}")


def _key(written: str, value: object) -> str:
    """Keys may be spelt as the options of `schedules add` are: --max-hosts, --window."""
    key = written.lower().replace("-", "_").replace("timezone", "time_zone")
    if key in _KEYS or (key := f"{key}s") in _KEYS:
        return key
    if key.startswith("hosts"):
        raise InvalidInput('hosts are chosen by their labels, as in labels = { rack = "a" }')
    if isinstance(value, dict) and value.keys() & {"check", "checks"}:
        raise InvalidInput('a name with a dot needs quotes, as in [schedules."rocm-7.1"]')
    raise InvalidInput(unknown("key", written, _KEYS))


def _text(value: object) -> str:
    if not isinstance(value, str):
        raise InvalidInput("expected text in quotes")
    return as_text(value).strip()


def _listed(value: object) -> list[object]:
    return value if isinstance(value, list) else [value]


def _texts(value: object) -> list[str]:
    return list(map(_text, _listed(value)))


def _names(value: object) -> list[str]:
    return " ".join(_texts(value)).replace(",", " ").split()


def _devices(value: object) -> list[str]:
    return parse_devices(",".join(names)) if (names := _names(value)) else []


def _flag(value: object) -> bool:
    if not isinstance(value, bool):
        raise InvalidInput("expected true or false, with no quotes")
    return value


def _whole(lowest: int, highest: int) -> Callable[[object], int]:
    def read(value: object) -> int:
        text = as_text(value).strip()
        if not re.fullmatch(r"[-+]?[0-9]{1,10}", text) or not lowest <= int(text) <= highest:
            raise InvalidInput(f"expected a whole number from {lowest} to {highest}")
        return int(text)

    return read


def _duration(value: object) -> timedelta:
    if isinstance(value, list):
        raise InvalidInput("expected one length of time, not a list")
    return timedelta(seconds=parse_duration(as_text(value)))


def _pairs(value: object) -> dict[str, str]:
    """A table, or K=V words. A value may have commas, as in sizes=1024,4096."""
    if isinstance(value, dict):
        words = as_pairs(value)
    else:
        words = [
            word for text in _texts(value) for word in re.split(r"[,\s]+(?=[\w./-]+\s*=)", text)
        ]
    return as_mapping(list(map(parse_pair, words)), "it")


def _exact_pairs(value: object) -> dict[str, str]:
    """As _pairs, where values are compared as text."""
    _refuse_fractions(value)
    return _pairs(value)


def _refuse_fractions(value: object) -> None:
    if isinstance(value, float):
        raise InvalidInput(f"put {value} in quotes: without them, 7.10 would be read as 7.1")
    if isinstance(value, dict):
        for item in value.values():
            _refuse_fractions(item)


def _variants(value: object) -> list[Variant]:
    return [
        Variant(env=_exact_pairs(item)) if isinstance(item, dict) else parse_variant(_text(item))
        for item in _listed(value)
    ]


# By the name of the field in JobSpec, and then in Schedule.
_JOB_KEYS: dict[str, Callable[[object], Any]] = {
    "checks": _names,
    "runtime": _text,
    "devices": _devices,
    "params": _pairs,
    "cases": _texts,
    "env": _exact_pairs,
    "variants": _variants,
    "seed": _whole(0, 2**32 - 1),
    "timeout": _duration,
    "strict": _flag,
    "with_trial": _flag,
}
_KEYS = _JOB_KEYS | {
    "labels": _exact_pairs,
    "cron": _text,
    "every": _duration,
    "time_zone": _text,
    "windows": _texts,
    "priority": _whole(-(2**31), 2**31 - 1),
    "max_hosts": _whole(0, 2**31 - 1),
    "deadline": _duration,
    "max_age": _duration,
    "required": _flag,
    "learn_baselines": _flag,
    "on_stack_change": _flag,
    "on_join": _flag,
    "paused": _flag,
}
