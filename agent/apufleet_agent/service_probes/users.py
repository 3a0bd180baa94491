"""Tells a user's requests from ours, in what a server and the kernel show. These are pure."""

import math
from collections.abc import Collection, Sequence
from typing import Any

from apufleet_agent.service_probes.answers import values_at
from apufleet_agent.service_probes.fetching import BadAnswer
from apufleet_agent.telemetry.connections import Connection
from apufleet_checks.llm.servers import ollama_store, own_traffic

# An answer that takes longer than this is a model's, and not one to a health check or a scrape.
_SLOW_SECONDS = 0.4
# A stream that has been silent for this long has ended.
_ENDED_SECONDS = 1


def slow_requests(connections: Sequence[Connection], port: int, within: float) -> set[int]:
    """Return the ports of the clients, other than ours, that a server is taking long to answer.

    Only requests of the last `within` seconds count: an older stream may be a feed of events.
    """
    ours = {
        each.port
        for each in connections
        if each.peer_port == port and each.traffic_class == own_traffic.TRAFFIC_CLASS
    }
    theirs = (each for each in connections if each.port == port and each.peer_port not in ours)
    return {each.peer_port for each in theirs if _is_slow(each, within)}


def _is_slow(connection: Connection, within: float) -> bool:
    asked = connection.received_ago
    answered = math.inf if connection.sent_ago is None else connection.sent_ago
    if asked is None or asked > within:
        return False
    if answered > asked:
        return asked > _SLOW_SECONDS
    return asked - answered > _SLOW_SECONDS and answered < _ENDED_SECONDS


def in_slots(slots: Any) -> tuple[int, frozenset[str]]:
    """Return the users' requests in llama-server's /slots, and the last one of each slot."""
    if not isinstance(slots, list) or not all(isinstance(slot, dict) for slot in slots):
        raise BadAnswer("answers with something that is no list of slots")
    used = [slot for slot in slots if slot.get("is_processing") or "params" in slot]
    seeds = values_at(used, "params.seed")
    theirs = [slot for slot, seed in zip(used, seeds, strict=False) if seed != own_traffic.SEED]
    running = sum(bool(slot.get("is_processing")) for slot in theirs)
    return running, frozenset(str(slot.get("id_task")) for slot in theirs)


def in_loaded_models(listing: Any, used: Collection[str]) -> frozenset[str]:
    """Return the expiries in Ollama's /api/ps that only a user's request can have moved."""
    names, expiries = (values_at(listing, f"models.{key}") for key in ("name", "expires_at"))
    return frozenset(
        f"{name} {expiry}"
        for name, expiry in zip(names, expiries, strict=True)
        if name not in used and not ollama_store.is_ours(str(name))
    )
