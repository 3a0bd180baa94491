"""A running agent's state, asked of the agent itself, since its file may be unwritable."""

import asyncio
import contextlib
import logging
import os
import socket
from collections.abc import AsyncIterator, Callable, Iterator
from pathlib import Path

import msgspec

from apufleet_agent.health import state
from apufleet_agent.health.state import SavedState

log = logging.getLogger(__name__)

FILE = "standing.sock"
# In seconds. A frozen agent must not hold `health` up, and its file is then read instead.
_PATIENCE = 0.4
_LONGEST_READ = 5


def ask(state_dir: Path) -> SavedState | None:
    """Return None unless an agent answers."""
    try:
        with _address(state_dir) as address, socket.socket(socket.AF_UNIX) as client:
            client.settimeout(_PATIENCE)
            client.connect(address)
            with client.makefile("rb") as answer:
                return state.decode(answer.read())
    except OSError:
        return None


@contextlib.asynccontextmanager
async def serving(state_dir: Path, present: Callable[[], SavedState]) -> AsyncIterator[None]:
    """Write the state to every local user who connects, as its file is theirs to read too."""

    def answer(_: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        writer.write(msgspec.json.encode(present()))
        writer.close()
        # A client that does not read must not keep a descriptor.
        asyncio.get_running_loop().call_later(_LONGEST_READ, writer.transport.abort)

    with contextlib.ExitStack() as stack:
        try:
            # From Python 3.13, closing the server looks the address up again.
            address = stack.enter_context(_address(state_dir))
            server = await asyncio.start_unix_server(answer, address)
            stack.callback(server.close)
            os.chmod(address, 0o666)
        except OSError as error:
            log.warning("cannot make %s: %s", state_dir / FILE, error.strerror)
        yield
        with contextlib.suppress(OSError):
            os.unlink(state_dir / FILE)


@contextlib.contextmanager
def _address(state_dir: Path) -> Iterator[str]:
    """Yield a short name for the socket, since an address has at most 107 bytes."""
    directory = os.open(state_dir, os.O_PATH)
    try:
        yield f"/proc/self/fd/{directory}/{FILE}"
    finally:
        os.close(directory)
