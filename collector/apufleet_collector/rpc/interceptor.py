"""Checking the token of every gRPC call, and ending the calls of a token that has ended."""

import asyncio
import inspect
import logging
from collections import defaultdict
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from datetime import UTC, datetime, timedelta
from typing import Any

import grpc

from apufleet.errors import Denied, InvalidInput, Unauthenticated, Unavailable
from apufleet.tokens import Secret
from apufleet_collector.access import tokens
from apufleet_collector.access.tokens import ANONYMOUS, Caller
from apufleet_collector.db.database import Database
from apufleet_collector.rpc.permissions import ANYONE, RULES, Roles
from apufleet_collector.rpc.status_codes import Context, reported

# Who is making the call in progress.
caller: ContextVar[Caller] = ContextVar("caller", default=ANONYMOUS)

# Seconds. It bounds how long a stream outlives its token.
_PERIOD = 0.5
# For collectors whose clocks differ.
_SKEW = timedelta(hours=1)

log = logging.getLogger(__name__)


def bearer(header: str) -> Secret:
    scheme, _, text = header.strip().partition(" ")
    if scheme.lower() != "bearer":
        raise Unauthenticated("this needs a token, as `authorization: Bearer TOKEN`")
    try:
        return Secret.parse(text)
    except InvalidInput as error:
        raise Unauthenticated(str(error)) from None


def require(who: Caller, roles: Roles, what: str) -> None:
    if who.role not in roles and roles == {"join"}:
        raise Denied(f"token {who.token_id} is for {who.role}, and is no join token")
    if who.role not in roles:
        needed = " or ".join(sorted(roles)) or "a rule that it lacks"
        raise Denied(f"{what} needs the role {needed}, and token {who.token_id} is for {who.role}")


class Guard(grpc.aio.ServerInterceptor):
    def __init__(self, database: Database) -> None:
        self._database = database
        # By token: the scopes of its open streams.
        self._streams: defaultdict[str, set[asyncio.Timeout]] = defaultdict(set)

    async def intercept_service(
        self, continuation: Callable[[Any], Awaitable[Any]], handler_call_details: Any
    ) -> Any:
        handler, method = await continuation(handler_call_details), handler_call_details.method
        roles = RULES.get(method, frozenset())
        if handler is None or roles == ANYONE:
            return handler
        kind = "_".join(
            "stream" if streams else "unary"
            for streams in (handler.request_streaming, handler.response_streaming)
        )
        behaviour = getattr(handler, kind)

        async def guarded(request: Any, context: Context) -> Any:
            async with reported(context):
                headers = dict(context.invocation_metadata() or ())
                secret = bearer(str(headers.get("authorization", "")))
                who = await self._database.read(tokens.identify, secret, datetime.now(UTC))
                require(who, roles, method.rpartition("/")[2])
            caller.set(who)
            if kind == "unary_unary":
                return await behaviour(request, context)
            return await self._stream(who, behaviour(request, context), context)

        return handler._replace(**{kind: guarded})

    async def run(self) -> None:
        """End the streams of tokens that expire or are revoked, at any collector."""
        since = datetime.now(UTC)
        while True:
            await asyncio.sleep(_PERIOD)
            now = datetime.now(UTC)
            try:
                ended = await self._database.read(tokens.ended, since - _SKEW, now)
            except Unavailable:
                continue
            since = now
            for token_id in ended:
                for scope in self._streams.get(token_id, ()):
                    if not scope.expired():
                        scope.reschedule(0)

    async def _stream(self, who: Caller, call: Any, context: Context) -> None:
        scope = asyncio.timeout(None)
        try:
            async with scope:
                self._streams[who.token_id].add(scope)
                if inspect.isasyncgen(call):
                    async for response in call:
                        await context.write(response)
                else:
                    await call
        except TimeoutError:
            log.info("ended a stream of token %s (%s)", who.token_id, who.name)
            why = f"token {who.token_id} has expired or been revoked"
            await context.abort(grpc.StatusCode.UNAUTHENTICATED, why)
        finally:
            self._streams[who.token_id].discard(scope)
            if not self._streams[who.token_id]:
                del self._streams[who.token_id]
