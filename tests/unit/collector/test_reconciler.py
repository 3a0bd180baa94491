"""Batched heartbeats, with real AgentStreams and a real database but no gRPC."""

import asyncio
import time
from datetime import UTC, datetime

from apufleet_collector.hosts import inventory
from apufleet_collector.rpc.agents.group_commit import Groups
from apufleet_collector.rpc.agents.inbox import Inbox, Intake
from apufleet_collector.rpc.agents.reconciler import Reconciler
from apufleet_collector.rpc.agents.stream import AgentStream
from apufleet_collector.rpc.signals import Signals
from tests.support.scripted_agent import hello


class SilentStream:
    async def write(self, message):
        pass

    async def read(self):
        await asyncio.Event().wait()


def test_a_check_of_heartbeats_refreshes_the_live_and_ends_the_silent_and_the_replaced(store):
    store.now = datetime.now(UTC)
    store.wait(-3600)
    host_epochs = {name: store.connect(name) for name in ("live", "silent", "replaced")}
    store.connect("replaced")

    async def check():
        signals = Signals()
        streams = {
            name: AgentStream(
                store.database,
                Groups(store.database),
                signals,
                SilentStream(),
                Inbox(SilentStream(), Intake()),
                hello(name),
                host_epoch,
            )
            for name, host_epoch in host_epochs.items()
        }
        reconciler = Reconciler(store.database, signals, streams)
        # The others' streams are not being read, as while their reports wait to be stored.
        silent = asyncio.create_task(streams["silent"].run([]))
        await asyncio.sleep(0.1)
        heard_at = streams["silent"].heartbeat()
        for number in range(1, 6):
            assert not silent.done()
            reconciler.check_heartbeats(time.monotonic() + 11 * number)
            # Or a crashed host would seem to live on beside its next connection, as a clone does.
            assert streams["silent"].heartbeat() == heard_at
            await asyncio.sleep(0.01)
        del signals.heartbeats[host_epochs["silent"]]
        await reconciler.flush()
        return await asyncio.gather(silent, streams["replaced"].run([]), return_exceptions=True)

    silent, replaced = asyncio.run(check())
    assert "no heartbeat" in str(silent)
    assert "newer stream" in str(replaced)
    store.wait(3600)
    assert [name for name in host_epochs if store.read(inventory.get, name).online] == ["live"]
