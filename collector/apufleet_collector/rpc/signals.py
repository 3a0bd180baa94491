"""What the parts of one collector tell each other. Only the event loop touches it."""

import asyncio

from apufleet.v1.agent_pb2 import AttemptProgress
from apufleet_collector.hosts.connections import Heartbeat, HostEpoch


class Signals:
    def __init__(self) -> None:
        # Waiting for the next batch, so that no heartbeat or progress message costs a commit.
        self.heartbeats: dict[HostEpoch, Heartbeat] = {}
        self.progress: dict[int, AttemptProgress] = {}
        # Set to run the reconciler's next round without waiting for its time.
        self.urgent = asyncio.Event()
        # Take this before reading jobs, and wait on it after, to miss no change.
        self.next_change = asyncio.Event()
        self.stopping = False

    def jobs_changed(self) -> None:
        self.next_change.set()
        self.next_change = asyncio.Event()
