"""The routes of the collector's HTTP side. All are read-only."""

from datetime import UTC, datetime

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.middleware.gzip import GZipMiddleware
from starlette.requests import Request
from starlette.responses import JSONResponse, PlainTextResponse, RedirectResponse, Response
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles

from apufleet.errors import ApufleetError, Unavailable
from apufleet_collector.db.database import Database
from apufleet_collector.settings import Settings
from apufleet_collector.views import fleet
from apufleet_collector.web import discovery
from apufleet_collector.web.auth import SIGN_IN, AuthMiddleware
from apufleet_collector.web.metrics import exposition, outage
from apufleet_collector.web.pages import Pages, refusal

# For load balancers. Every other path needs a viewer's token.
PUBLIC = ("/healthz",)


def build(database: Database, settings: Settings) -> Starlette:
    def metrics(_: Request) -> Response:
        text = exposition(database, settings.headlines)
        return Response(text, media_type=CONTENT_TYPE_PLAIN_0_0_4)

    def targets(request: Request) -> Response:
        with database.reading() as db:
            found = fleet.read(db, datetime.now(UTC))
        asker, asked = ((request.scope.get(end) or ("",))[0] for end in ("client", "server"))
        return JSONResponse(discovery.groups(found, asker, asked))

    def health(_: Request) -> Response:
        try:
            with database.reading() as db:
                db.exec_driver_sql("SELECT 1")
        except Unavailable:
            return PlainTextResponse("the database is down\n", 503)
        if database.problem:
            return PlainTextResponse("the database cannot be written\n", 503)
        return PlainTextResponse("ok\n")

    # No token can be checked then, and this says little more than /healthz does.
    when_down = {"/metrics": outage()}
    pages = Pages(database, settings.headlines)
    app = Starlette(
        routes=[
            Route("/", pages.fleet),
            Route("/findings", pages.findings),
            Route("/findings/{id}", pages.finding),
            Route("/hosts/{name}", pages.host),
            Route("/jobs", pages.jobs),
            Route("/jobs/{id}", pages.job),
            Route("/schedules", pages.schedules),
            Route(SIGN_IN, lambda _: RedirectResponse("./", 303)),
            Mount("/static", StaticFiles(packages=[(__package__, "static")])),
            Route("/metrics", metrics),
            Route("/sd", targets),
            Route("/healthz", health),
        ],
        exception_handlers={ApufleetError: refusal, 404: refusal},
        middleware=[
            Middleware(
                AuthMiddleware,
                database,
                insecure=settings.insecure,
                local_page=settings.local_page,
                public=PUBLIC,
                when_down=when_down,
            ),
            Middleware(GZipMiddleware, compresslevel=1),
        ],
    )
    app.state.database = database
    return app
