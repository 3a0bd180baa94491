"""The text of a job's parameters, read by the types that a catalogue gives them."""

import re
from collections.abc import Mapping, Sequence

from apufleet.errors import InvalidInput, quoted, unknown
from apufleet.quantities import format_duration, format_size, parse_duration, parse_size
from apufleet.v1 import check_pb2
from apufleet.v1.check_pb2 import Check, Parameter

Scalar = int | float | str
Value = Scalar | list[Scalar] | None

MAX_VALUES = 64


def check_params(params: Mapping[str, str], checks: Sequence[Check]) -> None:
    """Refuse a key that none of these checks has, and any value that one of them cannot take."""
    known = keys_of(checks)
    for key in sorted(params.keys() - known):
        names = ", ".join(check.name for check in checks)
        if not known:
            raise InvalidInput(f"unknown parameter {quoted(key)}; {names} takes none")
        alike = [name for name in known if ("." in name) == ("." in key)]
        raise InvalidInput(unknown("parameter", key, alike))
    for check in checks:
        values_for(check, params, "cpu")


def keys_of(checks: Sequence[Check]) -> set[str]:
    """The keys by which a job can set the parameters of these checks."""
    return {
        key
        for check in checks
        for parameter in check.parameters
        for key in (parameter.name, f"{check.name}.{parameter.name}")
    }


def values_for(check: Check, params: Mapping[str, str], device: str) -> dict[str, Value]:
    """Every parameter of the check, typed: the job's value or else the device's default."""
    values: dict[str, Value] = {}
    for parameter in check.parameters:
        qualified = f"{check.name}.{parameter.name}"
        text = params.get(qualified, params.get(parameter.name))
        if text is None:
            text = (parameter.cpu_default if device == "cpu" else parameter.gpu_default) or None
        try:
            values[parameter.name] = None if text is None else _parse(parameter, text)
        except InvalidInput as error:
            raise InvalidInput(f"parameter {qualified}: {error}") from None
    return values


def changed(check: Check, params: Mapping[str, str], device: str) -> dict[str, str]:
    """Those of a job's parameters that differ from the check's defaults, by their plain names."""
    if not params:
        return {}
    usual, given = values_for(check, {}, device), values_for(check, params, device)
    return {
        name: params.get(f"{check.name}.{name}", params.get(name, ""))
        for name in usual
        if given[name] != usual[name]
    }


def allowed(parameter: Parameter) -> str:
    """The choices or the range, for people."""
    if parameter.choices:
        return ", ".join(parameter.choices)
    low, high = (_format(parameter, bound) for bound in (parameter.minimum, parameter.maximum))
    if parameter.HasField("maximum"):
        return f"{low} to {high}"
    return f"{low} or more"


def _parse(parameter: Parameter, text: str) -> Value:
    if not parameter.many:
        return _parse_one(parameter, text.strip())
    items = [item.strip() for item in text.strip().removeprefix("[").removesuffix("]").split(",")]
    items = [item for item in items if item]
    if not 0 < len(items) <= MAX_VALUES:
        raise InvalidInput(f"give 1 to {MAX_VALUES} values, separated by commas")
    # Case ids are built from these values, and must not repeat.
    return list(dict.fromkeys(_parse_one(parameter, item) for item in items))


def _parse_one(parameter: Parameter, text: str) -> Scalar:
    number: int | float
    match parameter.type:
        case check_pb2.PARAMETER_TYPE_CHOICE:
            if text.lower() not in parameter.choices:
                raise InvalidInput(unknown("value", text, parameter.choices))
            return text.lower()
        case check_pb2.PARAMETER_TYPE_SIZE:
            number = parse_size(text)
        case check_pb2.PARAMETER_TYPE_DURATION:
            number = parse_duration(text)
        case check_pb2.PARAMETER_TYPE_INTEGER:
            # A leading zero is most likely the tail of "1,024".
            if not re.fullmatch(r"-?(0|[1-9][0-9]{0,17})", text):
                raise InvalidInput(f"{quoted(text)} is not a whole number such as 1024")
            number = int(text)
        case _:
            raise InvalidInput("its type is newer than this program; upgrade the collector")
    too_high = parameter.HasField("maximum") and number > parameter.maximum
    if number < parameter.minimum or too_high:
        raise InvalidInput(f"{text} is out of range; give {allowed(parameter)}")
    return number


def _format(parameter: Parameter, bound: float) -> str:
    if parameter.type == check_pb2.PARAMETER_TYPE_SIZE:
        return format_size(bound)
    if parameter.type == check_pb2.PARAMETER_TYPE_DURATION:
        return format_duration(bound)
    return f"{bound:.0f}"
