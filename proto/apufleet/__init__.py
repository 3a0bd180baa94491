"""What apufleet's programs share, and the Python client: `from apufleet import Client`."""

from typing import TYPE_CHECKING, Any

from apufleet.errors import (
    ApufleetError,
    Conflict,
    Denied,
    InvalidInput,
    NotFound,
    Unauthenticated,
    Unavailable,
)

if TYPE_CHECKING:
    from apufleet.client import Client

__version__ = "0.2.0"
__all__ = [
    "ApufleetError",
    "Client",
    "Conflict",
    "Denied",
    "InvalidInput",
    "NotFound",
    "Unauthenticated",
    "Unavailable",
]


def __getattr__(name: str) -> Any:
    # Commands that need no collector should not pay for importing gRPC.
    if name == "Client":
        from apufleet.client import Client

        return Client
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
