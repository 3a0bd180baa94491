"""Finds the figures in a server's answer, which is Prometheus text or JSON."""

import contextlib
import json
import math
import re
from collections.abc import Sequence
from typing import Any

from apufleet_agent.service_probes.fetching import BadAnswer


def sum_gauges(body: bytes, gauges: Sequence[str]) -> float:
    """Add up these gauges over all labels, skipping the thousands of others that vLLM sends."""
    text, total = b"\n" + body, 0.0
    for gauge in gauges:
        line = rb"\n" + re.escape(gauge.encode()) + rb"(?:[ \t]*\{[^\n]*\}[ \t]*|[ \t]+)(\S+)"
        if not (values := re.findall(line, text)):
            raise BadAnswer(f"answers without the gauge {gauge}")
        total += sum(_count(value, gauge) for value in values)
    return total


def sum_fields(body: bytes, fields: Sequence[str]) -> float:
    document = parse_json(body)
    return sum(
        len(value) if isinstance(value, list) else _count(value, field)
        for field in fields
        for value in values_at(document, field)
    )


def parse_json(body: bytes) -> Any:
    try:
        return json.loads(body)
    except (ValueError, RecursionError):
        raise BadAnswer("answers with something that is not JSON") from None


def values_at(document: Any, field: str) -> list[Any]:
    """Follow `key.key`. A list on the way stands for each of its items, such as slots."""
    values = [document]
    for key in field.split("."):
        tables = [t for value in values for t in (value if type(value) is list else [value])]
        if not all(isinstance(table, dict) and key in table for table in tables):
            raise BadAnswer(f"answers without the field {field}")
        values = [table[key] for table in tables]
    return values


def _count(value: object, name: str) -> float:
    with contextlib.suppress(ValueError, OverflowError):
        if isinstance(value, int | float | bytes) and 0 <= (count := float(value)) < math.inf:
            return count
    raise BadAnswer(f"answers with a value of {name} that is not a count")
