"""What counts as someone's work: the config's [idle] table. docs/reference/idleness.md has why."""

import dataclasses
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from apufleet.errors import InvalidInput, quoted, unknown
from apufleet.quantities import parse_duration, parse_size


def _share(text: str) -> float:
    match = re.fullmatch(r"([0-9]*\.?[0-9]+)\s*(%?)", text.strip())
    if match and not match[2] and float(match[1]) >= 1:
        raise InvalidInput(f'{quoted(text)} is ambiguous; write "{match[1]}%"')
    if not match or (value := float(match[1]) / (100 if match[2] else 1)) > 1:
        raise InvalidInput(f'{quoted(text)} is not a share such as "30%" or 0.3')
    return value


def _number(unit: str, example: str) -> Callable[[str], float]:
    def parse(text: str) -> float:
        if not (match := re.fullmatch(rf"(?i)([0-9]*\.?[0-9]+)\s*(?:{unit})?", text.strip())):
            raise InvalidInput(f"{quoted(text)} is not a value such as {example}")
        return float(match[1])

    return parse


def _size(text: str) -> float:
    if text.strip().isdigit() and int(text):
        raise InvalidInput(f'{quoted(text)} needs a unit, as in "{text.strip()}MiB"')
    return parse_size(text)


def _rate(text: str) -> float:
    return _size(text.strip().removesuffix("/s"))


def _setting(default: float, parse: Callable[[str], float]) -> Any:
    return dataclasses.field(default=default, metadata={"parse": parse})


@dataclass(frozen=True)
class Thresholds:
    """The limits of idleness. Shares are 0 to 1; the rest is seconds, bytes, watts, cores, °C."""

    # Set by --settle, as well.
    settle: float = _setting(120, parse_duration)
    sustain: float = _setting(1, parse_duration)
    gpu_busy: float = _setting(0.3, _share)
    gpu_power: float = _setting(20, _number("W", '"20 W"'))
    socket_power: float = _setting(60, _number("W", '"60 W"'))
    dram_traffic: float = _setting(10e9, _rate)
    graphics_engine: float = _setting(0.3, _share)
    compute_engine: float = _setting(0.05, _share)
    npu_busy: float = _setting(0.1, _share)
    cpu: float = _setting(0.1, _share)
    cpu_floor: float = _setting(0.5, _number("cores?", '"0.5 cores"'))
    client_cpu: float = _setting(0.25, _number("cores?", '"0.25 cores"'))
    client_io: float = _setting(256 << 10, _rate)
    memory_growth: float = _setting(256 << 20, _size)
    memory_low: float = _setting(0.03, _share)
    model_size: float = _setting(4 << 30, _size)
    temperature: float = _setting(100, _number("°?C", '"100 C"'))
    resident_budget: float = _setting(4 << 30, _size)
    slice: float = _setting(10, parse_duration)
    afterglow: float = _setting(5, parse_duration)
    aftermath: float = _setting(3, parse_duration)


def load_thresholds(
    config: tuple[Path, Mapping[str, Any]] | None, settle: float | None
) -> Thresholds:
    path, tables = config or (Path(), {})
    if not isinstance(table := tables.get("idle", {}), dict):
        raise InvalidInput(f"{path}: idle: expected a table, as in [idle]")
    parsers = {field.name: field.metadata["parse"] for field in dataclasses.fields(Thresholds)}
    values = {}
    for written, value in table.items():
        if (key := written.replace("-", "_")) not in parsers:
            raise InvalidInput(f"{path}: idle: {unknown('key', written, parsers)}")
        try:
            values[key] = parsers[key](str(value))
            if key == "sustain" and not 0.1 <= values[key] <= 60:
                raise InvalidInput("give from 100ms to 1m")
        except InvalidInput as error:
            raise InvalidInput(f"{path}: idle.{written}: {error}") from None
    return Thresholds(**values | ({} if settle is None else {"settle": settle}))
