"""AgentService: admitting agents, and knowing which are attached to this collector."""

import asyncio
import logging
import urllib.parse
from collections.abc import AsyncIterator
from datetime import UTC, datetime

from sqlalchemy import Connection

from apufleet.errors import ApufleetError, Conflict, Denied, InvalidInput, Unavailable
from apufleet.v1.agent_pb2 import ConnectRequest, EnrollRequest, EnrollResponse, Hello
from apufleet.v1.agent_pb2_grpc import AgentServiceServicer
from apufleet.v1.host_pb2 import Host
from apufleet_collector.access import audit_log, tokens
from apufleet_collector.db.database import Database
from apufleet_collector.dispatch import offers
from apufleet_collector.dispatch.offers import Admission
from apufleet_collector.hosts import connections, renaming
from apufleet_collector.hosts.connections import JUST_CONNECTED, Heartbeat, HostEpoch, Replaced
from apufleet_collector.hosts.rivals import NameTaken
from apufleet_collector.rpc import validation
from apufleet_collector.rpc.agents.group_commit import Groups
from apufleet_collector.rpc.agents.inbox import Inbox, Intake, read_request
from apufleet_collector.rpc.agents.stream import HEARTBEAT, AgentStream
from apufleet_collector.rpc.interceptor import caller
from apufleet_collector.rpc.signals import Signals
from apufleet_collector.rpc.status_codes import Context, reported

log = logging.getLogger(__name__)


class AgentService(AgentServiceServicer):
    def __init__(self, database: Database, signals: Signals) -> None:
        self._database = database
        self._groups = Groups(database)
        self._intake = Intake()
        self._signals = signals
        # By host name.
        self.streams: dict[str, AgentStream] = {}

    async def Connect(  # type: ignore[override]
        self, request_iterator: AsyncIterator[ConnectRequest], context: Context
    ) -> None:
        async with reported(context):
            hello = await _read_hello(context)
            # Its reports would fail, and each failure brings one nearer to being set aside.
            if self._database.problem:
                raise Unavailable(self._database.problem)
            hello.host.name = await self._database.read(
                renaming.present_name, hello.host.name, hello.agent_id, caller.get().host
            )
            address = _peer_address(context.peer())
            # Parsed, a catalogue takes several times the memory, and a whole fleet may be in line.
            wire = hello.SerializeToString()
            hello = Hello(
                host=Host(name=hello.host.name),
                attempts=hello.attempts,
                has_failures=hello.has_failures,
                judges_health=hello.judges_health,
                sends_report_parts=hello.sends_report_parts,
            )
            host_epoch, unwanted, cordon_reason = await self._admit(hello.host.name, wire, address)
            del wire
            inbox = Inbox(context, self._intake)
            stream = AgentStream(
                self._database, self._groups, self._signals, context, inbox, hello, host_epoch
            )
            stream.cordon(cordon_reason)
            self._attach(stream)
            log.info("%s connected from %s", stream.name, address)
            try:
                await stream.run(unwanted)
            except ApufleetError as error:
                log.info("ending the stream of %s: %s", stream.name, error)
                raise
            finally:
                if self.streams.get(stream.name) is stream:
                    del self.streams[stream.name]
                    log.info("%s disconnected", stream.name)
                self._depart(host_epoch, stream.heartbeat(connected=False))

    async def Enroll(self, request: EnrollRequest, context: Context) -> EnrollResponse:
        who, now = caller.get(), datetime.now(UTC)

        def enroll(db: Connection) -> None:
            tokens.enroll(db, request, who.name, now)
            audit_log.record(db, who, request, now)

        async with reported(context):
            try:
                await self._database.write(enroll)
            except (Conflict, Denied) as error:
                log.warning("refused an agent at %s: %s", _peer_address(context.peer()), error)
                raise
            return EnrollResponse()

    async def _admit(self, name: str, hello: bytes, address: str) -> Admission:
        now = datetime.now(UTC)
        admission = asyncio.create_task(
            self._groups.admissions.write(
                name, lambda db, at: offers.connect(db, Hello.FromString(hello), address, at)
            )
        )

        def undo(task: asyncio.Task[Admission]) -> None:
            if not task.cancelled() and not task.exception():
                self._depart(task.result().host_epoch, Heartbeat(now, False, JUST_CONNECTED))

        try:
            return await asyncio.shield(admission)
        except asyncio.CancelledError:
            # The agent has gone, but the transaction that sets it online goes on.
            admission.add_done_callback(undo)
            raise
        except NameTaken as error:
            log.warning("refused an agent at %s: %s", address, error)
            await self._database.write(connections.note_rival, name, error.rivalry)
            raise

    def _attach(self, stream: AgentStream) -> None:
        older, newer = self.streams.get(stream.name), stream
        if older and older.host_epoch.epoch > stream.host_epoch.epoch:
            older, newer = stream, older
        if older:
            older.end(Replaced())
        if self._signals.stopping:
            stream.end(Unavailable("the collector is stopping"))
        self.streams[stream.name] = newer
        self._signals.jobs_changed()

    def _depart(self, host_epoch: HostEpoch, heartbeat: Heartbeat) -> None:
        self._signals.heartbeats[host_epoch] = heartbeat
        self._signals.urgent.set()


async def _read_hello(context: Context) -> Hello:
    try:
        async with asyncio.timeout(2 * HEARTBEAT):
            first = await read_request(context)
    except TimeoutError:
        first = None
    if first is None or not first.HasField("hello"):
        raise InvalidInput("a stream must open with Hello")
    validation.check_hello(first.hello)
    return first.hello


def _peer_address(peer: str) -> str:
    """Extract the address from gRPC's "ipv4:127.0.0.1:4000" or "ipv6:%5B::1%5D:4000"."""
    return urllib.parse.unquote(peer).partition(":")[2].rpartition(":")[0].strip("[]")
