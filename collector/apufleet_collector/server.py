"""Starting the collector's parts in order, and stopping them cleanly."""

import asyncio
import contextlib
import gc
import logging
import os
import resource
import signal
import socket
import sys
import threading
from collections.abc import Sequence
from datetime import UTC, datetime

import grpc
from grpc_health.v1 import health, health_pb2_grpc
from grpc_health.v1.health_pb2 import HealthCheckResponse

from apufleet import systemd
from apufleet.errors import Unavailable
from apufleet.heaps import share_heaps
from apufleet.names import Address
from apufleet.v1 import agent_pb2_grpc, fleet_pb2_grpc
from apufleet_collector.access import setup
from apufleet_collector.access.setup import Tls
from apufleet_collector.db.database import Database, opened
from apufleet_collector.findings import first_release, synopses
from apufleet_collector.hosts import connections
from apufleet_collector.maintenance import pruning
from apufleet_collector.maintenance.database_watch import DatabaseWatch
from apufleet_collector.notify import service as notifications
from apufleet_collector.notify.receivers import Receiver
from apufleet_collector.rpc import reflection
from apufleet_collector.rpc.agents import health_records
from apufleet_collector.rpc.agents.reconciler import Reconciler
from apufleet_collector.rpc.agents.service import AgentService
from apufleet_collector.rpc.fleet_service import FleetService
from apufleet_collector.rpc.interceptor import Guard
from apufleet_collector.rpc.signals import Signals
from apufleet_collector.rpc.size_limits import MAX_MESSAGE_BYTES
from apufleet_collector.settings import Settings
from apufleet_collector.web import app
from apufleet_collector.web.server import served

_SERVICES = ("apufleet.v1.AgentService", "apufleet.v1.FleetService")
# Seconds for calls in progress to finish.
_STOP_GRACE = 3
# Seconds after which it exits all the same, as when its database has frozen.
_STOP_LIMIT = 10
_OPTIONS = (
    # Otherwise a second collector silently shares the port.
    ("grpc.so_reuseport", 0),
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    ("grpc.max_send_message_length", MAX_MESSAGE_BYTES),
    # Clients ping every 30 s; the margin allows for pings that bunch up on the way.
    ("grpc.http2.min_ping_interval_without_data_ms", 10_000),
    ("grpc.keepalive_permit_without_calls", 1),
    # Our own pings find a peer that vanished without closing its connection.
    ("grpc.keepalive_time_ms", 30_000),
    ("grpc.keepalive_timeout_ms", 20_000),
    ("grpc.http2.ping_timeout_ms", 20_000),
    ("grpc.http2.max_pings_without_data", 0),
    # Otherwise a stream that is not being read may gather 4 MiB, and not 64 KiB. And these
    # pings, which wait behind a report, would end a slow link.
    ("grpc.http2.bdp_probe", 0),
    # Otherwise each connection that has sent a whole report keeps most of a MiB to read into.
    ("grpc.experimental.tcp_max_read_buffer_size", 16 << 10),
    # A whole fleet dials at once after a restart, and gRPC sheds a backlog above 1,000 calls.
    ("grpc.server.max_pending_requests", 20_000),
    ("grpc.server.max_pending_requests_hard_limit", 30_000),
    # Statistics for each connection, which nothing serves.
    ("grpc.enable_channelz", 0),
)

log = logging.getLogger(__name__)


async def serve(settings: Settings, receivers: Sequence[Receiver] = ()) -> None:
    stop = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
        # The loop still hears of it. This runs even while the start blocks the loop.
        signal.signal(number, _limit_stop)
        signal.siginterrupt(number, False)
    _raise_file_limit()
    _shorten_pauses()
    share_heaps()
    with opened(settings.url) as database:
        if not database.shared:
            await database.write(connections.disconnect_all)
        await _complete_migration(database, stop)
        await notifications.prepare(database, receivers)
        tls = None if settings.insecure else setup.prepare(database, settings)
        if not stop.is_set():
            await _run(settings, database, tls, receivers, stop)
    log.info("stopped")


async def _complete_migration(database: Database, stop: asyncio.Event) -> None:
    """Work out what a database from 0.1.0 lacks, in a transaction for each finding and host."""
    for finding_id in await database.read(synopses.missing):
        if stop.is_set():
            return
        systemd.notify("EXTEND_TIMEOUT_USEC=90000000")
        await database.write(synopses.renew, [finding_id])
    if host_ids := await database.read(first_release.pending):
        log.info("working out the health of %d hosts from their stored results", len(host_ids))
    for host_id in host_ids:
        if stop.is_set():
            return
        systemd.notify("EXTEND_TIMEOUT_USEC=90000000")
        await database.write(first_release.complete_host, host_id, datetime.now(UTC))


async def _run(
    settings: Settings,
    database: Database,
    tls: Tls | None,
    receivers: Sequence[Receiver],
    stop: asyncio.Event,
) -> None:
    guard = Guard(database)
    server = grpc.aio.server(options=_OPTIONS, interceptors=[guard] if tls else [])
    listen = _bind(server, settings.listen, tls)
    signals = Signals()
    agents = AgentService(database, signals)
    watch = DatabaseWatch(database)
    await watch.probe()
    reconciler = Reconciler(database, signals, agents.streams, watch.sees_later_clock)
    checker = health.aio.HealthServicer()

    async def set_healthy(healthy: bool) -> None:
        if healthy:
            with contextlib.suppress(Unavailable):
                await reconciler.flush()
        status = HealthCheckResponse.SERVING if healthy else HealthCheckResponse.NOT_SERVING
        for service in ("", *_SERVICES):
            await checker.set(service, status)

    agent_pb2_grpc.add_AgentServiceServicer_to_server(agents, server)
    fleet = FleetService(database, signals, agents.streams, tls.pin if tls else "", receivers)
    fleet_pb2_grpc.add_FleetServiceServicer_to_server(fleet, server)
    health_pb2_grpc.add_HealthServicer_to_server(checker, server)
    reflection.add_to(server, [*_SERVICES, health.SERVICE_NAME])
    await set_healthy(True)
    site = app.build(database, settings)
    https = tls.for_http if tls and not settings.local_page else None
    with served(settings.http, site, https) as http:
        await server.start()
        rounds = [asyncio.create_task(each) for each in (reconciler.run(), guard.run())]
        rounds.append(asyncio.create_task(watch.run(set_healthy)))
        rounds.append(asyncio.create_task(pruning.run(database, settings.prune_after)))
        rounds.append(asyncio.create_task(health_records.run(database, agents.streams)))
        page = settings.public_url or _page_url(settings, http)
        telling = notifications.run(database, receivers, page, settings.notify_after)
        rounds.append(asyncio.create_task(telling))
        log.info("using the database %s", database.name)
        log.info("serving gRPC on %s %s", listen, "with TLS" if tls else "without TLS or tokens")
        log.info("serving metrics on %s://%s/metrics", "https" if https else "http", http)
        systemd.notify("READY=1")
        await stop.wait()
        systemd.notify("STOPPING=1")
    await checker.enter_graceful_shutdown()
    signals.stopping = True
    signals.jobs_changed()
    for stream in agents.streams.values():
        stream.end(Unavailable("the collector is stopping"))
    await server.stop(_STOP_GRACE)
    for stream in agents.streams.values():
        signals.heartbeats[stream.host_epoch] = stream.heartbeat(connected=False)
    try:
        await reconciler.flush()
    except Unavailable as error:
        log.warning("hosts will show as online for a minute: %s", error)
    # Only now, since a write that is cancelled goes on in its thread.
    for task in rounds:
        task.cancel()
    await asyncio.wait(rounds)


def _limit_stop(*_: object) -> None:
    limit = threading.Timer(_STOP_LIMIT, _stop_at_once)
    limit.daemon = True
    limit.start()


def _stop_at_once() -> None:
    """Exit without waiting for threads. Nothing that was acknowledged is lost."""
    log.warning("stopped without waiting any longer for the database")
    os._exit(0)


def _page_url(settings: Settings, http: Address) -> str:
    """Guess by what name people reach the fleet page."""
    if http.host in ("0.0.0.0", "::"):
        named = (name for name in settings.tls_names if "*" not in name)
        http = http._replace(host=next(named, socket.gethostname()))
    return f"{'http' if settings.insecure or settings.local_page else 'https'}://{http}"


def _raise_file_limit() -> None:
    """Allow as many open files as possible: each agent takes one, and 1,024 is usual."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


def _shorten_pauses() -> None:
    """Keep Python's own housekeeping from holding up the event loop."""
    # A full collection then passes over the modules, and comes far less often.
    gc.freeze()
    gc.set_threshold(5_000, 10, 10)
    # Seconds for which a thread that is reading rows keeps the loop waiting. The default is 0.005.
    sys.setswitchinterval(0.001)


def _bind(server: grpc.aio.Server, address: Address, tls: Tls | None) -> Address:
    # gRPC is content with either of localhost's addresses, which would hide a port in use.
    if address.host.lower() == "localhost":
        address = address._replace(host="127.0.0.1")
    try:
        if tls is None:
            return address._replace(port=server.add_insecure_port(str(address)))
        credentials = grpc.ssl_server_credentials([(pair.key, pair.chain) for pair in tls.pairs])
        return address._replace(port=server.add_secure_port(str(address), credentials))
    except RuntimeError:
        raise Unavailable(
            f"cannot listen on {address}: {_why_not(address)}; choose another --listen"
        ) from None


def _why_not(address: Address) -> str:
    """Ask the kernel why the address cannot be bound, since gRPC does not say."""
    family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
    try:
        with socket.socket(family) as probe:
            probe.bind(address)
    except OSError as error:
        return str(error.strerror)
    return "the port was in use"
