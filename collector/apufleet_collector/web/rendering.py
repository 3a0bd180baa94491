"""Templates, and the rule that whatever goes into one stays text."""

from collections.abc import Callable, Mapping
from datetime import UTC, datetime
from typing import Any
from urllib.parse import urlencode

import jinja2
from google.protobuf.timestamp_pb2 import Timestamp
from markupsafe import Markup
from starlette.requests import Request
from starlette.responses import HTMLResponse

from apufleet import __version__, stacks, verdicts
from apufleet.policy import health
from apufleet.printing import attempts, cases, changes, families, findings, history, words
from apufleet.printing.status import out_of_date
from apufleet.printing.terminal import Styled, safe_lines
from apufleet.quantities import format_duration, format_quantity
from apufleet_collector.web import charts, failing_cases, grid

REFRESH_SECONDS = 15
# A second defence, in case a template fails to escape some text.
HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; style-src 'self'; script-src 'self'; connect-src 'self'; "
        "img-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-store",
}


def _shown(value: Any) -> Any:
    """Escape a value's control characters, which could reorder or hide the text around them."""
    if isinstance(value, Styled):
        value = value.text
    if isinstance(value, str) and not isinstance(value, Markup) and not value.isprintable():
        return "\n".join(safe_lines(value))
    return value


def _moment(when: datetime | Timestamp) -> datetime:
    return when.ToDatetime(UTC) if isinstance(when, Timestamp) else when.astimezone(UTC)


def _age(when: datetime | Timestamp) -> str:
    return words.age(Timestamp(seconds=int(_moment(when).timestamp())))


_FILTERS: dict[str, Callable[..., Any]] = {
    "age": _age,
    "health_name": health.name_of,
    "moment": _moment,
    "finding_place": findings.place,
    "finding_state": findings.state,
    "quantity": format_quantity,
    "duration": format_duration,
    "counted": words.counted,
    "verdict_name": verdicts.verdict_name,
}
_ENVIRONMENT = jinja2.Environment(
    loader=jinja2.PackageLoader(__package__),
    autoescape=True,
    finalize=_shown,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
_ENVIRONMENT.filters.update(_FILTERS)
_ENVIRONMENT.globals.update(
    attempts=attempts,
    cases=cases,
    changes=changes,
    charts=charts,
    failing_cases=failing_cases,
    families=families,
    finding_words=findings,
    grids=grid,
    history=history,
    stacks=stacks,
    words=words,
    version=__version__,
    refresh_seconds=REFRESH_SECONDS,
)


def page(request: Request, template: str, status: int = 200, **context: Any) -> HTMLResponse:
    query = dict(request.query_params)

    def with_query(changed: Mapping[str, object]) -> str:
        """Return this page's address, with some filters changed."""
        return "?" + urlencode({key: value for key, value in {**query, **changed}.items() if value})

    problem = request.app.state.database.problem if status == 200 else ""
    text = _ENVIRONMENT.get_template(template).render(
        # Relative links keep working behind a proxy that adds a prefix.
        root="../" * (request.scope["path"].count("/") - 1) or "./",
        query=query,
        out_of_date=problem and out_of_date(problem),
        with_query=with_query,
        now=datetime.now(UTC),
        **context,
    )
    return HTMLResponse(text, status, HEADERS)
