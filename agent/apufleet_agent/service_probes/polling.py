"""Probes that ask local servers whether they have requests, from the config's [probes.NAME]."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Mapping, Sequence
from http import HTTPStatus
from pathlib import Path
from typing import Any

from apufleet_agent.service_probes.answers import parse_json, sum_fields, sum_gauges, values_at
from apufleet_agent.service_probes.config import Probe, load_probes
from apufleet_agent.service_probes.fetching import LATE, BadAnswer, BadStatus, Silence, fetch
from apufleet_agent.service_probes.llama_router import Router
from apufleet_agent.service_probes.readings import History, Reading
from apufleet_agent.timeouts import set_within

log = logging.getLogger(__name__)

INTERVAL = 2.0
# While a job runs, and must give way within a second.
EAGER_INTERVAL = 0.2
# After this long, a server is silent.
TIMEOUT = 1.0
# A router's model has this share of that time, so that the router is not found silent with it.
_MODEL_SHARE = 0.8
# A silent server's poll is still left open, since each one given up costs a llama-server router a
# thread and a descriptor until the model answers.
_PATIENCE = 60
# Two polls have been missed.
STALE_AFTER = 2 * (INTERVAL + TIMEOUT)


class Services:
    def __init__(self, probes: Sequence[Probe] = ()) -> None:
        self.probes = tuple(probes)
        self._eager = False
        self._hurry = {probe.name: asyncio.Event() for probe in probes}
        # By probe: the latest reading, after its time on the monotonic clock.
        self._latest: dict[str, tuple[float, Reading]] = {}
        # The probes whose earlier readings are to be forgotten.
        self._afresh: set[str] = set()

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

    def names_at(self, port: int) -> set[str]:
        return {probe.name for probe in self.probes if probe.url.port == port}

    def start_afresh(self, port: int) -> None:
        """Forget what the polls of a server have shown, since that was the work of our job."""
        for name in self.names_at(port):
            self._afresh.add(name)
            self._latest.pop(name, None)
            self._hurry[name].set()

    async def run(self) -> None:
        """Poll each server until cancelled. A slow server holds up no other."""
        async with asyncio.TaskGroup() as group:
            for probe in self.probes:
                group.create_task(self._poll(probe))
            await asyncio.Event().wait()

    async def _poll(self, probe: Probe) -> None:
        hurry, history, told = self._hurry[probe.name], History(), ""
        silent = Reading(probe.name, probe.process, None, LATE, silent=True)

        def note(answer: Reading, late: bool, tell: bool = True) -> None:
            nonlocal told
            if probe.name in self._afresh:
                return
            now = time.monotonic()
            reading = history.add(answer, now, late)
            self._latest[probe.name] = (now, reading)
            if tell and not reading.requests and reading.problem != told:
                told = reading.problem
                log.info("the server %s %s", probe.name, told or "answers")

        slow = False
        with contextlib.closing(Router(probe, TIMEOUT * _MODEL_SHARE)) as router:
            while True:
                hurry.clear()
                if probe.name in self._afresh:
                    self._afresh.remove(probe.name)
                    history = History()
                late = False
                async with asyncio.TaskGroup() as group:
                    asking = group.create_task(ask(probe, _PATIENCE, router))
                    while not (await asyncio.wait([asking], timeout=TIMEOUT))[0]:
                        late = True
                        # A server that is always slow would fill the log.
                        note(silent, late, tell=not slow)
                note(asking.result(), late)
                slow = late and not asking.result().requests
                await set_within(hurry, EAGER_INTERVAL if self._eager else INTERVAL)


def load_services(config: tuple[Path, Mapping[str, Any]] | None) -> Services:
    return Services(load_probes(*config) if config else ())


async def ask(probe: Probe, timeout: float, router: Router) -> Reading:
    name, process, deadline = probe.name, probe.process, time.monotonic() + timeout
    try:
        if not probe.stamps:
            return await _count_requests(probe, deadline, router)
        document = parse_json(await fetch(probe, probe.url.target, deadline))
        stamps = frozenset(map(str, values_at(document, probe.stamps)))
        # A request may be under way though no stamp has changed yet.
        return Reading(name, process, None if stamps else 0, stamps=stamps)
    except ConnectionRefusedError:
        return Reading(name, process, 0, "is not running", absent=True)
    except BadAnswer as error:
        return Reading(name, process, None, str(error), silent=isinstance(error, Silence))


async def _count_requests(probe: Probe, deadline: float, router: Router) -> Reading:
    try:
        body = await fetch(probe, probe.url.target, deadline)
    except BadStatus as error:
        if probe.may_be_router and error.status == HTTPStatus.BAD_REQUEST:
            return await router.read(deadline)
        raise
    count = sum_gauges(body, probe.gauges) if probe.gauges else sum_fields(body, probe.fields)
    return Reading(probe.name, probe.process, count)
