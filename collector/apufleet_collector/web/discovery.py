"""The agents as targets for Prometheus's HTTP service discovery."""

import ipaddress
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import TypedDict

from apufleet.errors import InvalidInput
from apufleet.names import AGENT_METRICS_PORT, Address, parse_address
from apufleet_collector.views.fleet import HostSummary

Ip = ipaddress.IPv4Address | ipaddress.IPv6Address


class Group(TypedDict):
    targets: list[str]
    labels: dict[str, str]


def groups(hosts: Iterable[HostSummary], asker: str, asked: str) -> list[Group]:
    """Return a target for each agent that Prometheus, at `asker` and calling `asked`, can reach.

    Offline hosts stay listed: an agent that has lost its collector is still worth scraping.
    """
    claims: defaultdict[Address, list[HostSummary]] = defaultdict(list)
    for host in hosts:
        if target := _target(host, _ip(asker), _ip(asked)):
            claims[target].append(host)
    return [
        {"targets": [str(target)], "labels": {"host": owner.name, **_labels(owner.labels)}}
        for target, claimants in claims.items()
        if (owner := _owner(target, claimants))
    ]


def _target(host: HostSummary, asker: Ip | None, asked: Ip | None) -> Address | None:
    try:
        said = parse_address(host.metrics_address, AGENT_METRICS_PORT)
    except InvalidInput:
        return None
    bound, peer = _ip(said.host), _ip(host.address)
    if not said.port or not peer:
        return None
    if bound and bound.is_unspecified:
        # An agent on the collector's machine is wherever Prometheus found the collector.
        found = asked if peer.is_loopback else peer
        if found and found.version > bound.version:
            found = ipaddress.IPv4Address("127.0.0.1") if found.is_loopback else None
        return Address(str(found), said.port) if found and not found.is_link_local else None
    if bound.is_loopback if bound else said.is_loopback:
        beside = all(ip and (ip.is_loopback or ip == asked) for ip in (peer, asker))
        return said if beside else None
    if bound and (bound.is_link_local or bound.is_multicast):
        return None
    return Address(str(bound or said.host.lower()), said.port)


def _owner(target: Address, claimants: list[HostSummary]) -> HostSummary | None:
    """Choose a target's host. None if in doubt, as behind NAT: a wrong name is worse than none."""

    def claim(host: HostSummary) -> tuple[bool, bool]:
        return host.online, str(_ip(host.address)) == target.host

    best = max(map(claim, claimants))
    first, *others = [host for host in claimants if claim(host) == best]
    return None if others else first


def _labels(own: Mapping[str, str]) -> dict[str, str]:
    """Prefix a host's labels, to keep them apart from those of Prometheus, metrics and alerts."""
    # Of names that come out the same, the last wins: the one that needed no change, if any.
    ordered = sorted(own, key=lambda name: (name.isidentifier(), name))
    return {f"label_{re.sub('[^A-Za-z0-9_]', '_', name)}": own[name] for name in ordered}


def _ip(text: str) -> Ip | None:
    try:
        found = ipaddress.ip_address(text)
    except ValueError:
        return None
    return getattr(found, "ipv4_mapped", None) or found
