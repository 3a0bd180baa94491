"""Reading an agent's messages, so that a whole fleet's large reports fit in memory.

They wait compressed, and only a few are unpacked at a time. An agent of the first release sends
its report whole, and gRPC gathers a whole message for each stream that is being read. So the
streams that may have one coming take turns at being read. A turn lasts until the agent's next
heartbeat at most, and if the line is long that is already waiting.
"""

import asyncio
import time
import zlib
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from google.protobuf.message import DecodeError

from apufleet import report_parts
from apufleet.errors import InvalidInput
from apufleet.v1.agent_pb2 import AttemptReport, ConnectRequest
from apufleet_collector.rpc.size_limits import MAX_MESSAGE_BYTES
from apufleet_collector.rpc.status_codes import Context

# Enough to keep the writers busy.
_UNPACKED_AT_ONCE = 4
_TURNS = 8
# Seconds. Progress that comes sooner was waiting, and more may be behind it.
_AT_ONCE = 0.05
# Bytes. A thousand such reports take 250 MiB.
_LARGE = 256 << 10


class Intake:
    """What all of a collector's streams share."""

    def __init__(self) -> None:
        self.turns = asyncio.Semaphore(_TURNS)
        self.unpacking = asyncio.Semaphore(_UNPACKED_AT_ONCE)


class Inbox:
    def __init__(self, context: Context, intake: Intake) -> None:
        self._context, self._intake = context, intake
        self._parts = bytearray()
        self._has_turn = self._keeps_turn = False
        # Checks of heartbeats that have found it waiting for the agent's next message.
        self._checks: int | None = None

    def count_silence(self) -> int:
        """Return how many calls in a row have come during one wait for the agent."""
        if self._checks is None:
            return 0
        self._checks += 1
        return self._checks

    async def read(self, *, in_turn: bool) -> ConnectRequest | bytes | None:
        """Return the next message, a large report as `unpacked` takes it, or the end."""
        while (request := await self._read(in_turn)) is not None:
            # With a turn, the report holds that until it is stored.
            if not self._has_turn and request.HasField("report") and request.ByteSize() > _LARGE:
                return report_parts.pack(request.report, zlib.Z_BEST_SPEED)
            if not request.HasField("report_part"):
                return request
            self._parts += request.report_part.data
            if len(self._parts) > MAX_MESSAGE_BYTES:
                raise InvalidInput(f"a report can take at most {MAX_MESSAGE_BYTES >> 20} MiB")
            if request.report_part.last:
                packed, self._parts = bytes(self._parts), bytearray()
                return packed
        return None

    @asynccontextmanager
    async def unpacked(self, packed: bytes) -> AsyncIterator[AttemptReport]:
        async with self._intake.unpacking:
            yield await asyncio.to_thread(report_parts.unpack, packed, MAX_MESSAGE_BYTES)

    def end_turn(self) -> None:
        if self._has_turn:
            self._has_turn = False
            self._intake.turns.release()

    async def _read(self, in_turn: bool) -> ConnectRequest | None:
        if not (in_turn and self._keeps_turn):
            self.end_turn()
        if in_turn and not self._has_turn:
            self._has_turn = await self._intake.turns.acquire()
        began, self._checks = time.monotonic(), 0
        request = await read_request(self._context)
        self._checks = None
        was_waiting = time.monotonic() - began < _AT_ONCE
        self._keeps_turn = was_waiting and request is not None and request.HasField("progress")
        return request


async def read_request(context: Context) -> ConnectRequest | None:
    """Read the agent's next message, or return None at the end of its stream."""
    try:
        request = await context.read()
    except DecodeError as error:
        raise InvalidInput(f"the agent sent a message that does not parse: {error}") from None
    return request if isinstance(request, ConnectRequest) else None
