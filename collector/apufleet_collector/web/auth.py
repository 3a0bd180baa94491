"""The check that every HTTP request passes before it is routed, so that no route can lack one."""

import base64
from collections.abc import Collection, Mapping
from datetime import UTC, datetime

from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.types import ASGIApp, Receive, Scope, Send

from apufleet.errors import Denied, Unauthenticated, Unavailable
from apufleet.names import Address
from apufleet_collector.access import tokens
from apufleet_collector.db.database import Database
from apufleet_collector.rpc import interceptor, permissions

# It makes a browser ask. The user name is ignored.
_CHALLENGE = {"WWW-Authenticate": 'Basic realm="apufleet: give a viewer token as the password"'}


class AuthMiddleware:
    def __init__(
        self,
        app: ASGIApp,
        database: Database,
        *,
        insecure: bool,
        public: Collection[str],
        when_down: Mapping[str, str],
    ) -> None:
        self._app, self._database, self._insecure, self._public = app, database, insecure, public
        # By path: what anyone is told while the database is down.
        self._when_down = when_down

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await (await self._refusal(Request(scope)) or self._app)(scope, receive, send)

    async def _refusal(self, request: Request) -> Response | None:
        if self._insecure:
            # Any web page can make a browser ask loopback for a name of that page's choosing.
            host = request.headers.get("host", "localhost")
            name = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
            if Address(name, 0).is_loopback:
                return None
            return PlainTextResponse("--insecure answers only to a loopback name\n", 403)
        if request.scope["path"] in self._public:
            return None
        try:
            secret = interceptor.bearer(_as_bearer(request.headers.get("authorization", "")))
            who = await self._database.read(tokens.identify, secret, datetime.now(UTC))
            interceptor.require(who, permissions.VIEWERS, "this page")
        except Unauthenticated as error:
            return PlainTextResponse(f"{error}\n", 401, _CHALLENGE)
        except Denied as error:
            return PlainTextResponse(f"{error}\n", 403)
        except Unavailable:
            if text := self._when_down.get(request.scope["path"]):
                return PlainTextResponse(text)
            return PlainTextResponse("the database is down, so no token can be checked\n", 503)
        return None


def _as_bearer(header: str) -> str:
    scheme, _, encoded = header.partition(" ")
    if scheme.lower() != "basic":
        return header
    try:
        user, _, password = base64.b64decode(encoded).decode().partition(":")
    except ValueError:
        return ""
    return f"Bearer {password or user}"
