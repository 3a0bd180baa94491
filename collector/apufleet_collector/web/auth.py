"""The check that every HTTP request passes before it is routed, so that no route can lack one."""

import base64
import os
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
from apufleet_collector.web import socket_owners
from apufleet_collector.web.rendering import page

# Where a browser that holds a token of the wrong role is asked for another.
SIGN_IN = "/sign-in"
# It makes a browser ask. The user name is ignored.
_CHALLENGE = {"WWW-Authenticate": 'Basic realm="apufleet: give a viewer token as the password"'}


class AuthMiddleware:
    def __init__(
        self,
        app: ASGIApp,
        database: Database,
        *,
        insecure: bool,
        local_page: bool,
        public: Collection[str],
        when_down: Mapping[str, str],
    ) -> None:
        self._app, self._database, self._insecure, self._public = app, database, insecure, public
        self._local_page = local_page
        # By path: what anyone is told while the database is down.
        self._when_down = when_down

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await (await self._refusal(Request(scope)) or self._app)(scope, receive, send)

    async def _refusal(self, request: Request) -> Response | None:
        if (self._insecure or self._local_page) and not _names_loopback(request):
            option = "--insecure" if self._insecure else "this page"
            return PlainTextResponse(f"{option} answers only to a loopback name\n", 403)
        if self._insecure or request.scope["path"] in self._public:
            return None
        if self._local_page and "authorization" not in request.headers:
            return _unless_own_user(request)
        try:
            secret = interceptor.bearer(_as_bearer(request.headers.get("authorization", "")))
            who = await self._database.read(tokens.identify, secret, datetime.now(UTC))
            _require_viewer(who)
        except Unauthenticated as error:
            return _turned_away(request, 401, str(error))
        except Denied as error:
            # A browser hides the text of a 401 behind its dialog, and after a 403 asks no more.
            status = 401 if request.scope["path"] == SIGN_IN else 403
            return _turned_away(request, status, str(error))
        except Unavailable:
            if text := self._when_down.get(request.scope["path"]):
                return PlainTextResponse(text)
            return PlainTextResponse("the database is down, so no token can be checked\n", 503)
        return None


def _names_loopback(request: Request) -> bool:
    """Any web page can make a browser ask loopback for a name of that page's choosing."""
    host = request.headers.get("host", "localhost")
    name = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
    return Address(name, 0).is_loopback


def _unless_own_user(request: Request) -> Response | None:
    """A cookie would not do: a browser sends it to every port of this machine, whoever listens."""
    try:
        if socket_owners.uid_of(request.scope["client"], request.scope["server"]) == os.geteuid():
            return None
    except OSError as error:
        return PlainTextResponse(f"the kernel does not say who is asking: {error.strerror}\n", 503)
    return PlainTextResponse("this page is only for the user who started it, or a token\n", 403)


def _require_viewer(who: tokens.Caller) -> None:
    if who.role == "join":
        raise Denied(f"token {who.token_id} is a join token, which only lets agents join the fleet")
    interceptor.require(who, permissions.VIEWERS, "this page")


def _turned_away(request: Request, status: int, why: str) -> Response:
    """Say why, as a page to a browser and as a line to anything else."""
    response: Response = PlainTextResponse(f"{why}\n", status)
    if "x-apufleet-refresh" in request.headers and "authorization" in request.headers:
        # refresh.js shows the reason. A challenge would make it wait on the browser's dialog.
        response.headers["X-Apufleet-Refused"] = "1"
        return response
    if "text/html" in request.headers.get("accept", ""):
        given = "authorization" in request.headers
        response = page(request, "sign_in.html", status, message=why if given else "")
    if status == 401:
        response.headers.update(_CHALLENGE)
    return response


def _as_bearer(header: str) -> str:
    scheme, _, encoded = header.partition(" ")
    if scheme.lower() != "basic":
        return header
    try:
        user, _, password = base64.b64decode(encoded).decode().partition(":")
    except ValueError:
        return ""
    return f"Bearer {password or user}"
