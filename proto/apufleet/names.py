"""What host names, runtime names, labels and network addresses may look like."""

import fnmatch
import ipaddress
import re
from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

from apufleet.errors import InvalidInput, NotFound, quoted, unknown

AGENT_METRICS_PORT = 21151
COLLECTOR_PORT = 21152
COLLECTOR_HTTP_PORT = 21153

MAX_LABELS = 64
MAX_LABEL_VALUE = 256
# Each pattern is tried on every host.
MAX_HOST_PATTERNS = 64
MAX_HOST_PATTERN_LENGTH = 256


def check_name(kind: str, name: str) -> str:
    """Return the name of a host or a runtime, or raise InvalidInput."""
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9._-]{0,252}", name):
        raise InvalidInput(
            f"{kind} name {quoted(name)} must start with a letter or digit and have only "
            "letters, digits, '.', '_' and '-', up to 253 in all"
        )
    return name


def is_pattern(typed: str) -> bool:
    """Whether it has a shell's wildcards, which no name can have."""
    return any(wildcard in typed for wildcard in "*?[")


def matching_hosts(typed: Iterable[str], known: Collection[str]) -> list[str]:
    """The hosts that these names and patterns stand for, in order. Each must stand for some."""
    wanted = set(typed)
    patterns = set(filter(is_pattern, wanted))
    if len(patterns) > MAX_HOST_PATTERNS or any(
        len(pattern) > MAX_HOST_PATTERN_LENGTH for pattern in patterns
    ):
        raise InvalidInput(
            f"give at most {MAX_HOST_PATTERNS} patterns for hosts, "
            f"of at most {MAX_HOST_PATTERN_LENGTH} characters"
        )
    found = wanted - patterns
    if missing := found.difference(known):
        raise NotFound(unknown_host(min(missing), known))
    for pattern in sorted(patterns):
        if not (matches := fnmatch.filter(known, pattern)):
            raise NotFound(unknown_host(pattern, known))
        found.update(matches)
    return sorted(found)


def unknown_host(typed: str, known: Collection[str]) -> str:
    if not known:
        return f"{unknown('host', typed, known)}; no agent has connected yet"
    if is_pattern(typed):
        return f"no host matches {quoted(typed)}; they have names such as {min(known)}"
    return unknown("host", typed, known)


def refuse_pattern(name: str) -> None:
    """For what is done to one host at a time."""
    if is_pattern(name):
        raise InvalidInput(f"{quoted(name)} is a pattern, and this takes the name of one host")


def check_labels(labels: Mapping[str, str]) -> None:
    if len(labels) > MAX_LABELS:
        raise InvalidInput(f"{len(labels)} labels are more than the limit of {MAX_LABELS}")
    for key, value in labels.items():
        if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9._/-]{0,127}", key):
            raise InvalidInput(
                f"label key {quoted(key)} must start with a letter or '_' and have only "
                "letters, digits, '.', '_', '/' and '-', up to 128 in all"
            )
        if len(value) > MAX_LABEL_VALUE or not value.isprintable():
            raise InvalidInput(
                f"label {key} must have a value of at most {MAX_LABEL_VALUE} printable characters"
            )


class Address(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @property
    def is_loopback(self) -> bool:
        """Judged by the text alone, since a name may resolve differently later."""
        try:
            return ipaddress.ip_address(self.host).is_loopback
        except ValueError:
            return self.host.lower() == "localhost"


def parse_address(text: str, default_port: int) -> Address:
    """Read HOST, HOST:PORT, [IPV6]:PORT or :PORT, where the last means every interface."""
    match = re.fullmatch(
        r"(?:\[([0-9A-Fa-f:.]+)\]|([A-Za-z0-9._-]*))(?::([0-9]{1,5}))?", text.strip()
    )
    if "://" in text:
        raise InvalidInput(f"{quoted(text)} is a URL; give only HOST:PORT")
    if not match or not any(match.groups()) or int(match[3] or 0) > 65535:
        raise InvalidInput(f"{quoted(text)} is not an address such as 127.0.0.1:{default_port}")
    if (match[2] or "").isdigit():
        raise InvalidInput(f"{quoted(text)} needs a host, as in 127.0.0.1:{match[2]}")
    return Address(match[1] or match[2] or "0.0.0.0", int(match[3] or default_port))


def require_loopback(address: Address) -> None:
    """The rule for --insecure, at either end of a connection."""
    if not address.is_loopback:
        raise InvalidInput(
            f"--insecure is for loopback addresses only, and {address} is not one; "
            "without it, the collector sets up TLS and tokens by itself"
        )
