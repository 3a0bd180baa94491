"""Simulated agents on one event loop, each with its own credential and TLS connection.

They keep the real agent's heartbeat, channel options and waits between connections.
"""

import asyncio
import contextlib
import random
import resource
import time

import grpc

from apufleet import report_parts
from apufleet.tokens import Secret
from apufleet.v1.agent_pb2 import AgentStatus, ConnectRequest, EnrollRequest, OfferReply
from apufleet.v1.agent_pb2_grpc import AgentServiceStub
from apufleet.v1.fleet_pb2_grpc import FleetServiceStub
from apufleet_agent.daemon import stream
from tests.benchmarks import simulated_hosts

PATIENCE = 180
# One loop for all runs, since gRPC goes on sending it the ends of calls from earlier ones.
drive = asyncio.Runner().run
_IDLE = AgentStatus(ready=True, state="HOST_STATE_IDLE", state_reason="quiet for 2m")
_WORKING = AgentStatus(reason="running a job", state="HOST_STATE_IDLE")


def channel(collector, token):
    credentials = grpc.composite_channel_credentials(
        grpc.ssl_channel_credentials((collector.state_dir / "ca.crt").read_bytes()),
        grpc.access_token_call_credentials(token),
    )
    return grpc.aio.secure_channel(collector.address, credentials, stream._CHANNEL_OPTIONS)


async def until(condition, what):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        await asyncio.sleep(0.02)


class SimulatedAgent:
    def __init__(self, number, collector, token, first_release=False):
        self._first_release = first_release
        self.number, self.name = number, simulated_hosts.name_of(number)
        self.connected, self.connections = False, 0
        # Each holds (the time of arrival, the message).
        self.inbox = {kind: asyncio.Queue() for kind in ("offer", "report_ack", "cancel", "cordon")}
        # Whether the collector's last word on its health had a failure.
        self.is_told_of_failure = False
        self._status, self._call, self._turn = _IDLE, None, asyncio.Lock()
        self.task = asyncio.create_task(self._run(collector, token))

    async def expect(self, kind, patience=PATIENCE):
        async with asyncio.timeout(patience):
            return await self.inbox[kind].get()

    async def accept(self):
        """The time at which the next offer came, and its key."""
        came, offer = await self.expect("offer")
        self._status = _WORKING
        await self.send(offer_reply=OfferReply(key=offer.key, accepted=True))
        await self.send(status=self._status)
        return came, offer.key

    async def report(self, report):
        await self.deliver(self.requests(report))

    def requests(self, report):
        """The messages that carry a report."""
        if self._first_release:
            return [ConnectRequest(report=report)]
        return list(report_parts.requests(report))

    async def deliver(self, requests, patience=PATIENCE):
        """`requests` is emptied as they go, so that a large one is not kept while it waits."""
        async with self._turn:
            while requests:
                await self._call.write(requests.pop(0))
        self._status = _IDLE
        await self.send(status=self._status)
        _, ack = await self.expect("report_ack", patience)
        assert not ack.refusal, ack.refusal

    async def send(self, **body):
        async with self._turn:
            await self._call.write(ConnectRequest(**body))

    async def _run(self, collector, token):
        failures = 0
        while True:
            began = time.monotonic()
            with contextlib.suppress(grpc.aio.AioRpcError, asyncio.InvalidStateError, TimeoutError):
                async with channel(collector, token) as own:
                    await self._converse(AgentServiceStub(own).Connect())
            if self.connected and time.monotonic() - began > stream._STABLE_SECONDS:
                failures = 0
            self.connected = False
            await asyncio.sleep(stream.retry_delay(failures, random.random()))
            failures += 1

    async def _converse(self, call):
        hello = simulated_hosts.hello(self.number)
        if not self._first_release:
            hello.instance, hello.sends_report_parts, hello.judges_health = self.name, True, True
        async with asyncio.timeout(stream._WELCOME_SECONDS):
            await call.write(ConnectRequest(hello=hello))
            if (first := await call.read()) is grpc.aio.EOF:
                return
        self._call, self.connected = call, True
        self.connections += 1
        beats = asyncio.create_task(self._beat(first.welcome.heartbeat.ToSeconds()))
        try:
            while (message := await call.read()) is not grpc.aio.EOF:
                if (kind := message.WhichOneof("body")) in ("health_record", "failing"):
                    troubles = (each.troubles for each in message.health_record.standings)
                    self.is_told_of_failure = bool(message.failing.checks) or any(troubles)
                else:
                    self.inbox[kind].put_nowait((time.monotonic(), getattr(message, kind)))
        finally:
            beats.cancel()

    async def _beat(self, seconds):
        with contextlib.suppress(grpc.aio.AioRpcError, asyncio.InvalidStateError):
            while True:
                await self.send(status=self._status)
                await asyncio.sleep(seconds)


class Crowd:
    """The agents of one collector, and an operator there."""

    def __init__(self, collector):
        _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
        self.collector, self.agents = collector, []
        self.channel = channel(collector, collector.admin_token)
        self.operator = FleetServiceStub(self.channel)

    async def __aenter__(self):
        return self

    async def __aexit__(self, *_):
        for agent in self.agents:
            agent.task.cancel()
        await asyncio.gather(*(agent.task for agent in self.agents), return_exceptions=True)
        await self.channel.close()

    async def grow_to(self, count, first_release=False):
        numbers = iter(range(len(self.agents), count))

        async def enrol(stub):
            for number in numbers:
                secret, name = Secret.make(), simulated_hosts.name_of(number)
                request = EnrollRequest(host=name, token_id=secret.id, secret_hash=secret.hash)
                await stub.Enroll(request, timeout=PATIENCE)
                agent = SimulatedAgent(number, self.collector, secret.reveal(), first_release)
                self.agents.append(agent)

        async with channel(self.collector, await asyncio.to_thread(self.collector.token)) as shared:
            await asyncio.gather(*(enrol(AgentServiceStub(shared)) for _ in range(8)))
        await until(lambda: all(agent.connected for agent in self.agents), "the agents to connect")

    @property
    def connections(self):
        return sum(agent.connections for agent in self.agents)
