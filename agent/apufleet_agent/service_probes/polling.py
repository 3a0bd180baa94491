"""Probes that ask local servers whether they have requests, from the config's [probes.NAME]."""

import asyncio
import contextlib
import http.client
import json
import math
import re
import socket
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from apufleet_agent.service_probes.config import LocalUrl, Probe, load_probes
from apufleet_agent.timeouts import set_within

INTERVAL = 2.0
# While a job runs, and must give way within a second.
EAGER_INTERVAL = 0.2
TIMEOUT = 1.0
# Two polls have been missed.
STALE_AFTER = 2 * (INTERVAL + TIMEOUT)
# ComfyUI's queue holds whole workflows, and vLLM's metrics many histograms.
MAX_BYTES = 4 << 20
# Not the loop's own, which slow servers would keep from sampling the host. Started on demand.
_THREADS = ThreadPoolExecutor(64, "service probe")


class BadAnswer(Exception):
    """A poll gave no count. Of the answer, the text has only the status, so it stays the same."""


@dataclass(frozen=True)
class Reading:
    name: str
    # The server's GPU client, named as the kernel names it.
    process: str
    # Requests running and waiting. None if that is not known, and then `problem` says why.
    requests: float | None
    # Follows the probe's name in a sentence: "does not answer in time".
    problem: str = ""


class Services:
    def __init__(self, probes: Sequence[Probe] = ()) -> None:
        self.probes = tuple(probes)
        self._eager = False
        self._hurry = {probe.name: asyncio.Event() for probe in probes}
        # By probe: the latest reading, after its time on the monotonic clock.
        self._latest: dict[str, tuple[float, Reading]] = {}

    @property
    def eager(self) -> bool:
        return self._eager

    @eager.setter
    def eager(self, eager: bool) -> None:
        """Poll quickly or not, from the loop's own thread. Turning it on ends the pause."""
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
        """Poll each server until cancelled. A slow server holds up no other."""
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
            await set_within(hurry, EAGER_INTERVAL if self._eager else INTERVAL)


def load_services(config: tuple[Path, Mapping[str, Any]] | None) -> Services:
    return Services(load_probes(*config) if config else ())


async def ask(probe: Probe, timeout: float = TIMEOUT) -> Reading:
    try:
        body = await _fetch(probe, timeout)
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


async def _fetch(probe: Probe, timeout: float) -> bytes:
    """Return the body. Raise ConnectionRefusedError if nothing listens, and otherwise BadAnswer."""
    loop = asyncio.get_running_loop()
    deadline = loop.time() + timeout
    try:
        with await loop.run_in_executor(_THREADS, _connect, probe.url, timeout) as connected:
            try:
                # A socket's own timeout starts again with each byte of an answer that trickles.
                async with asyncio.timeout_at(deadline):
                    return await loop.run_in_executor(_THREADS, _get, connected.dup(), probe)
            finally:
                # This ends the thread's read.
                with contextlib.suppress(OSError):
                    connected.shutdown(socket.SHUT_RDWR)
    except ConnectionRefusedError:
        raise
    except TimeoutError:
        raise BadAnswer("does not answer in time") from None
    except (OSError, http.client.IncompleteRead):
        raise BadAnswer("breaks off the connection") from None
    except (http.client.HTTPException, ValueError, OverflowError):
        raise BadAnswer("answers with something that is not HTTP") from None


def _connect(url: LocalUrl, timeout: float) -> socket.socket:
    first, *others = url.addresses
    try:
        return socket.create_connection((first, url.port), timeout)
    except ConnectionRefusedError:
        for address in others:
            # Also where the host has no IPv6.
            with contextlib.suppress(OSError):
                return socket.create_connection((address, url.port), timeout)
        raise


def _get(connected: socket.socket, probe: Probe) -> bytes:
    """Make one GET, and close the socket. http.client heeds no proxy and follows no redirect."""
    headers = {"Host": probe.url.authority, "Connection": "close", "User-Agent": "apufleet-agent"}
    if probe.token:
        headers["Authorization"] = f"Bearer {probe.token}"
    with connected:
        client = http.client.HTTPConnection(probe.url.addresses[0], probe.url.port)
        client.sock = connected
        client.request("GET", probe.url.target or "/", headers=headers)
        with client.getresponse() as response:
            if (status := response.status) != 200:
                hints = {401: "it wants a valid token", 501: "llama-server needs --metrics"}
                why = "redirects are not followed" if 300 <= status < 400 else hints.get(status)
                raise BadAnswer(f"answers with HTTP status {status}" + (f" ({why})" if why else ""))
            body = bytearray()
            # `length` is what is still to come, if known. read() has no bound on a negative chunk.
            while len(body) + (response.length or 0) <= MAX_BYTES:
                if more := response.read1(1 << 16):
                    body += more
                elif response.length:
                    raise http.client.IncompleteRead(b"")
                else:
                    return bytes(body)
    raise BadAnswer(f"answers with more than {MAX_BYTES >> 20} MiB")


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
