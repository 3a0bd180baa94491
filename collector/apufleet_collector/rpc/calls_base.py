"""What every group of calls builds on."""

from collections.abc import Callable, Mapping
from datetime import UTC, datetime
from typing import Concatenate, ParamSpec, TypeVar

from google.protobuf.message import Message
from sqlalchemy import Connection

from apufleet.v1.fleet_pb2_grpc import FleetServiceServicer
from apufleet_collector.access import audit_log
from apufleet_collector.db.database import Database
from apufleet_collector.rpc.agents.stream import Link
from apufleet_collector.rpc.interceptor import caller
from apufleet_collector.rpc.signals import News

P = ParamSpec("P")
T = TypeVar("T")


class Calls(FleetServiceServicer):
    def __init__(self, database: Database, news: News, links: Mapping[str, Link], pin: str) -> None:
        self._database = database
        self._news = news
        self._links = links
        # Of the CA that new tokens trust.
        self._pin = pin

    async def _change(
        self,
        request: Message,
        work: Callable[Concatenate[Connection, P], T],
        /,
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> T:
        """Do the work, and record who asked for it, in one transaction."""
        who = caller.get()

        def recorded(db: Connection) -> T:
            outcome = work(db, *args, **kwargs)
            if not getattr(request, "dry_run", False):
                audit_log.record(db, who, request, datetime.now(UTC))
            return outcome

        return await self._database.write(recorded)
