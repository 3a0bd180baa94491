"""Errors as gRPC statuses."""

import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any, TypeAlias

import grpc
from grpc import StatusCode

from apufleet.errors import ApufleetError, Conflict, Denied, InvalidInput, NotFound, Unauthenticated
from apufleet_collector.access.tokens import Spent
from apufleet_collector.hosts.connections import Replaced

Context: TypeAlias = "grpc.aio.ServicerContext[Any, Any]"

# Clients drop a status above 8 KiB, and percent-encoding can triple its size.
_MAX_MESSAGE_BYTES = 2000

log = logging.getLogger(__name__)


@asynccontextmanager
async def reported(
    context: Context, conflict: StatusCode = StatusCode.ALREADY_EXISTS
) -> AsyncIterator[None]:
    """End the call with the status that fits an error raised in the block."""
    try:
        yield
    except ApufleetError as error:
        codes = {
            Unauthenticated: StatusCode.UNAUTHENTICATED,
            Denied: StatusCode.PERMISSION_DENIED,
            Spent: StatusCode.FAILED_PRECONDITION,
            NotFound: StatusCode.NOT_FOUND,
            Conflict: conflict,
            InvalidInput: StatusCode.INVALID_ARGUMENT,
            Replaced: StatusCode.ABORTED,
        }
        code = next((codes[kind] for kind in codes if isinstance(error, kind)), None)
        message = str(error).encode()[:_MAX_MESSAGE_BYTES].decode(errors="ignore")
        await context.abort(code or StatusCode.UNAVAILABLE, message)
    except grpc.aio.BaseError:
        # The peer has gone, and gRPC deals with that.
        raise
    except Exception:
        log.exception("a call failed")
        await context.abort(StatusCode.INTERNAL, "the collector failed; its log has the cause")
