"""Counts the requests of a llama-server router, without loading a model or keeping one awake.

A router has no metrics of its own, and passes /metrics?model=NAME on to that model's server. See
tools/server/server-models.cpp in llama.cpp.
"""

from itertools import pairwise
from urllib.parse import urlencode

from apufleet_agent.service_probes.answers import parse_json, sum_gauges, values_at
from apufleet_agent.service_probes.config import Probe
from apufleet_agent.service_probes.fetching import BadAnswer, Silence, fetch


async def count_requests(probe: Probe, deadline: float) -> float:
    listing = parse_json(await fetch(probe, "/models", deadline))
    fields = (values_at(listing, f"data.{key}") for key in ("id", "status.value", "status.args"))
    requests, spared = 0.0, False
    # The other states are "unloaded" and "sleeping", and a request ends either.
    for name, state, arguments in zip(*fields, strict=False):
        if state == "loading":
            raise Silence("is still loading a model")
        if state == "loaded" and _can_sleep(arguments):
            spared = True
        elif state == "loaded":
            # The model may have been unloaded since the listing.
            query = urlencode({"model": name, "autoload": "false"}, errors="replace")
            requests += sum_gauges(await fetch(probe, f"/metrics?{query}", deadline), probe.gauges)
    if spared and not requests:
        raise BadAnswer("is not asked about a model that polling would keep awake")
    return requests


def _can_sleep(arguments: object) -> bool:
    """Whether a model's server has a sleep timer, which /metrics and /slots both restart."""
    if not isinstance(arguments, list):
        return True
    return any(
        key == "--sleep-idle-seconds" and value != "-1" for key, value in pairwise(arguments)
    )
