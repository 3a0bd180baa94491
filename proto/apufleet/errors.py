"""Errors whose message is meant for the user, and the exit statuses of all three programs."""

import difflib
import re
from collections.abc import Iterable
from enum import IntEnum

# Up to this many valid names are listed in full when none is close.
_SHORT_LIST = 16


class Exit(IntEnum):
    OK = 0
    FAILED = 1
    USAGE = 2
    UNTESTED = 3


class ApufleetError(Exception):
    """Printed as one plain message, with no traceback."""

    exit_status = Exit.UNTESTED


class InvalidInput(ApufleetError):
    """A value, request or file is wrong."""

    exit_status = Exit.USAGE


class NotFound(InvalidInput):
    """No host or job has that name."""


class Conflict(InvalidInput):
    """The request does not fit what is already stored."""


class Denied(ApufleetError):
    """The token may not do that, or the server is not the one that it pins."""


class Unauthenticated(Denied):
    """There is no token, or it is unknown, expired or revoked."""


class Unavailable(ApufleetError):
    """A collector, database, port or directory cannot be used at present."""


def quoted(text: str, limit: int = 80) -> str:
    """A user's text, made safe and short enough to repeat in a message."""
    return repr(text if len(text) <= limit else text[:limit] + "...")


def without_urls(text: str) -> str:
    """Cut each URL in a user's text down to its scheme, since the rest may be a secret."""
    return re.sub(r"://.*?(?=['\")]*(\s|$))", "://...", text)


def unknown(kind: str, name: str, known: Iterable[str]) -> str:
    """Say that `name` is not a known `kind`, and suggest what was meant."""
    names = {candidate.lower(): candidate for candidate in sorted(known)}
    message = f"unknown {kind} {quoted(name)}"
    if near := difflib.get_close_matches(name.lower()[:256], names, n=3):
        return f"{message}; did you mean {' or '.join(repr(names[match]) for match in near)}?"
    if 0 < len(names) <= _SHORT_LIST:
        return f"{message}; choose from {', '.join(names.values())}"
    return message
