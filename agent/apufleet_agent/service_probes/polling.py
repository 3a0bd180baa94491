"""Probes that ask local servers whether they have requests, from the config's [probes.NAME]."""

import asyncio
import contextlib
import json
import math
import re
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from apufleet_agent.service_probes.config import Probe, load_probes
from apufleet_agent.service_probes.local_http import BadAnswer, fetch

INTERVAL = 2.0
# While a job runs, and must give way within a second.
EAGER_INTERVAL = 0.2
TIMEOUT = 1.0
# Two polls have been missed.
STALE_AFTER = 2 * (INTERVAL + TIMEOUT)


@dataclass(frozen=True)
class Reading:
    name: str
    # The GPU client that it speaks for, named as the kernel names it.
    process: str
    # Running and waiting. None if that is not known, and then `problem` says why.
    requests: float | None
    # Follows the probe's name in a sentence: "does not answer in time".
    problem: str = ""


class Services:
    def __init__(self, probes: Sequence[Probe] = ()) -> None:
        self.probes = tuple(probes)
        self._eager = False
        self._hurry = {probe.name: asyncio.Event() for probe in probes}
        # With the time of each, on the monotonic clock.
        self._latest: dict[str, tuple[float, Reading]] = {}

    @property
    def eager(self) -> bool:
        return self._eager

    @eager.setter
    def eager(self, eager: bool) -> None:
        """To be set in the loop's own thread. Turning it on ends the present pause."""
        if eager and not self._eager:
            for event in self._hurry.values():
                event.set()
        self._eager = eager

    @property
    def readings(self) -> Sequence[Reading]:
        return self.readings_at(time.monotonic())

    def readings_at(self, now: float) -> Sequence[Reading]:
        readings = []
        for probe in self.probes:
            taken, reading = self._latest.get(probe.name, (now, None))
            if not reading or now - taken > STALE_AFTER:
                problem = "has not been asked lately" if reading else "has not answered yet"
                reading = Reading(probe.name, probe.process, None, problem)
            readings.append(reading)
        return readings

    async def run(self) -> None:
        """Until cancelled. A slow server holds up no other."""
        async with asyncio.TaskGroup() as group:
            for probe in self.probes:
                group.create_task(self._poll(probe))
            await asyncio.Event().wait()

    async def _poll(self, probe: Probe) -> None:
        hurry = self._hurry[probe.name]
        while True:
            hurry.clear()
            reading = await ask(probe)
            self._latest[probe.name] = (time.monotonic(), reading)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(EAGER_INTERVAL if self._eager else INTERVAL):
                    await hurry.wait()


def load_services(config: tuple[Path, Mapping[str, Any]] | None) -> Services:
    return Services(load_probes(*config) if config else ())


async def ask(probe: Probe, timeout: float = TIMEOUT) -> Reading:
    try:
        body = await fetch(probe.url, probe.token, timeout)
        if probe.gauges:
            requests = sum_gauges(body, probe.gauges)
        else:
            requests = sum_fields(body, probe.fields)
    except ConnectionRefusedError:
        # The server is not running.
        requests = 0
    except BadAnswer as error:
        return Reading(probe.name, probe.process, None, str(error))
    return Reading(probe.name, probe.process, requests)


def sum_gauges(body: bytes, gauges: Sequence[str]) -> float:
    """Over all labels. Only these lines are parsed, since vLLM sends thousands of others."""
    text, total = b"\n" + body, 0.0
    for gauge in gauges:
        line = rb"\n" + re.escape(gauge.encode()) + rb"(?:[ \t]*\{[^\n]*\}[ \t]*|[ \t]+)(\S+)"
        if not (values := re.findall(line, text)):
            raise BadAnswer(f"answers without the gauge {gauge}")
        total += sum(_count(value, gauge) for value in values)
    return total


def sum_fields(body: bytes, fields: Sequence[str]) -> float:
    try:
        document = json.loads(body)
    except (ValueError, RecursionError):
        raise BadAnswer("answers with something that is not JSON") from None
    total = 0.0
    for field in fields:
        values = [document]
        for key in field.split("."):
            # A list on the way stands for each of its items, as with llama-server's slots.
            tables = [t for value in values for t in (value if type(value) is list else [value])]
            if not all(isinstance(table, dict) and key in table for table in tables):
                raise BadAnswer(f"answers without the field {field}")
            values = [table[key] for table in tables]
        total += sum(len(v) if isinstance(v, list) else _count(v, field) for v in values)
    return total


def _count(value: object, name: str) -> float:
    with contextlib.suppress(ValueError, OverflowError):
        if isinstance(value, int | float | bytes) and 0 <= (count := float(value)) < math.inf:
            return count
    raise BadAnswer(f"answers with a value of {name} that is not a count")
