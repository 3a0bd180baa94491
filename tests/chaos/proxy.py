"""A loopback TCP proxy whose connections can be slow, be cut, or swallow all that they are sent."""

import asyncio
import contextlib
import threading


class Proxy:
    def __init__(self, target, bits_a_second=None):
        """The rate is for what goes to the target."""
        self._rate = bits_a_second
        self._host, _, port = target.rpartition(":")
        self._port = int(port)
        self._transports = set()
        self._black = False
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, daemon=True).start()
        self._server = self._do(asyncio.start_server(self._serve, "127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._server.sockets[0].getsockname()[1]}"

    def black_hole(self):
        """Until the next cut, neither end hears anything, not even that the other has gone."""
        self._black = True

    def cut(self):
        self._do(self._cut())

    def close(self):
        self._loop.call_soon_threadsafe(self._server.close)
        self.cut()

    def _do(self, work):
        return asyncio.run_coroutine_threadsafe(work, self._loop).result()

    async def _cut(self):
        while self._transports:
            self._transports.pop().abort()
        self._black = False

    async def _serve(self, reader, writer):
        self._transports.add(writer.transport)
        try:
            far_reader, far_writer = await asyncio.open_connection(self._host, self._port)
        except OSError:
            writer.transport.abort()
            return
        self._transports.add(far_writer.transport)
        upward = self._pump(reader, far_writer, self._rate)
        await asyncio.gather(upward, self._pump(far_reader, writer))

    async def _pump(self, reader, writer, rate=None):
        with contextlib.suppress(OSError):
            while data := await reader.read(4096 if rate else 1 << 16):
                if rate:
                    await asyncio.sleep(8 * len(data) / rate)
                if not self._black and not writer.is_closing():
                    writer.write(data)
                    await writer.drain()
        if not self._black:
            self._transports.discard(writer.transport)
            writer.close()
