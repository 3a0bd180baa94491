"""Counts the requests of a llama-server router, without loading a model or keeping one awake.

A router has no metrics of its own, and passes /metrics?model=NAME on to that model's server. See
tools/server/server-models.cpp in llama.cpp.
"""

import asyncio
import time
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from urllib.parse import urlencode

from apufleet_agent.service_probes.answers import parse_json, sum_gauges, values_at
from apufleet_agent.service_probes.config import Probe
from apufleet_agent.service_probes.fetching import LATE, BadAnswer, Silence, fetch
from apufleet_agent.service_probes.readings import History, Reading

_UNASKED = "is not asked about a model that polling would keep awake"
# A model is loaded or woken by a request, which may have ended before it is asked.
_LOADED = frozenset({"loaded"})


class Router:
    """Follows each model as a server of its own, so that a bad one hides no other's requests."""

    def __init__(self, probe: Probe, timeout: float) -> None:
        self._probe = probe
        # After this long a model is silent. Its poll stays open, but holds up no later one.
        self._timeout = timeout
        self._idle = Reading(probe.name, probe.process, 0, stamps=frozenset())
        self._loaded = replace(self._idle, requests=None, stamps=_LOADED)
        # These two are by model. There are no histories before the first listing.
        self._histories: dict[str, History] | None = None
        self._open: dict[str, asyncio.Task[Reading]] = {}

    async def read(self, deadline: float) -> Reading:
        listing = parse_json(await fetch(self._probe, "/models", deadline))
        keys = ("id", "status.value", "status.args")
        names, states, arguments = (values_at(listing, f"data.{key}") for key in keys)
        names = [str(name) for name in names]
        found = dict(zip(names, map(self._from_listing, states, arguments), strict=False))
        histories = self._histories = {name: self._history(name) for name in found}
        for name, task in list(self._open.items()):
            if name not in found or found[name]:
                self._open.pop(name).cancel()
            elif task.done():
                histories[name].add(self._open.pop(name).result(), time.monotonic(), late=True)
        new = {
            name: asyncio.create_task(self._ask(name, deadline))
            for name, reading in found.items()
            if not reading and name not in self._open
        }
        self._open |= new
        if new:
            await asyncio.wait(new.values(), timeout=self._timeout)
        found |= {name: self._open.pop(name).result() for name, task in new.items() if task.done()}
        now, silent = time.monotonic(), replace(self._loaded, problem=LATE, silent=True)
        return self._sum([histories[name].add(each or silent, now) for name, each in found.items()])

    def close(self) -> None:
        while self._open:
            self._open.popitem()[1].cancel()

    def _history(self, name: str) -> History:
        if self._histories and name in self._histories:
            return self._histories[name]
        history = History()
        if self._histories is not None:
            # It was not there at the last listing, and so was not loaded.
            history.add(self._idle, time.monotonic())
        return history

    def _from_listing(self, state: object, arguments: object) -> Reading | None:
        """A model's reading, or None if it is to be asked."""
        if state == "loading":
            return replace(self._idle, requests=None, problem="is loading a model", silent=True)
        if state == "loaded":
            return replace(self._loaded, problem=_UNASKED) if _can_sleep(arguments) else None
        # The other states are "unloaded" and "sleeping", and a request ends either.
        return self._idle

    async def _ask(self, name: str, deadline: float) -> Reading:
        # The model may have been unloaded since the listing.
        query = urlencode({"model": name, "autoload": "false"}, errors="replace")
        try:
            body = await fetch(self._probe, f"/metrics?{query}", deadline)
            return replace(self._loaded, requests=sum_gauges(body, self._probe.gauges))
        except ConnectionRefusedError:
            return replace(self._loaded, problem="is not running")
        except BadAnswer as error:
            return replace(self._loaded, problem=str(error), silent=isinstance(error, Silence))

    def _sum(self, models: Sequence[Reading]) -> Reading:
        """Work comes first, then silence, then any error. Silence has been weighed already."""
        name, process = self._probe.name, self._probe.process
        if working := [each for each in models if each.requests]:
            problem = working[0].problem if all(each.problem for each in working) else ""
            return Reading(name, process, sum(each.requests or 0 for each in working), problem)
        if unknown := [each for each in models if each.problem]:
            first = min(unknown, key=lambda each: (not each.silent, each.problem == _UNASKED))
            return Reading(name, process, None, first.problem)
        return Reading(name, process, 0)


def _can_sleep(arguments: object) -> bool:
    """Whether a model's server has a sleep timer, which /metrics restarts in older builds."""
    if not isinstance(arguments, list):
        return True
    return any(
        key == "--sleep-idle-seconds" and value != "-1" for key, value in pairwise(arguments)
    )
