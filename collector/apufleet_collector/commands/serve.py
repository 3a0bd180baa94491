"""`apufleet-collector serve`."""

import asyncio
import re
from datetime import timedelta
from pathlib import Path

import click

from apufleet import names
from apufleet.errors import InvalidInput
from apufleet.names import COLLECTOR_HTTP_PORT, COLLECTOR_PORT, Address
from apufleet.options import DURATION, Command, Parsed, UserPath, address_type
from apufleet.quantities import parse_duration
from apufleet_collector.commands import options
from apufleet_collector.web.metric_families import DEFAULT_HEADLINES

_FILE = UserPath(dir_okay=False)
# A year and a margin, so that any day can be compared with the same day a year before.
DEFAULT_AGE = "400d"
# Also catches "12m" typed for months.
_LEAST_AGE = timedelta(days=7)


def _parse_age(text: str) -> timedelta | None:
    if text.strip().lower() == "never":
        return None
    age = timedelta(seconds=parse_duration(text))
    if age < _LEAST_AGE:
        raise InvalidInput(f"give at least {_LEAST_AGE.days}d, or never")
    return age


def _parse_public_url(text: str) -> str:
    if not re.fullmatch(r"https?://[^\s/?#@]+(/[^\s?#]*)?", text.strip(), re.IGNORECASE):
        raise InvalidInput("give a URL such as https://fleet.example, with no password or query")
    return text.strip().rstrip("/")


@click.command(cls=Command)
@click.option(
    "--listen",
    type=address_type(COLLECTOR_PORT, "ADDR:PORT"),
    help=f"For agents and clients: 0.0.0.0:{COLLECTOR_PORT}, or loopback with --insecure.",
)
@click.option(
    "--http",
    type=address_type(COLLECTOR_HTTP_PORT, "ADDR:PORT"),
    help=f"For Prometheus and browsers: 0.0.0.0:{COLLECTOR_HTTP_PORT}, or loopback likewise.",
)
@options.state_dir
@options.db
@click.option(
    "--tls-name",
    multiple=True,
    metavar="NAME",
    help="A further name or address by which browsers and Prometheus know this collector.",
)
@click.option("--tls-cert", type=_FILE, help="Your own certificate and its chain, in PEM.")
@click.option("--tls-key", type=_FILE, help="Its private key.")
@click.option("--tls-ca", type=_FILE, help="Its root CA, if that is private. New tokens pin it.")
@click.option("--insecure", is_flag=True, help="No TLS and no tokens. For loopback only.")
@click.option(
    "--local-page",
    is_flag=True,
    help="Serve HTTP on loopback without TLS. Your own user needs no token there; others do.",
)
@click.option(
    "--headline",
    multiple=True,
    metavar="PATTERN",
    default=DEFAULT_HEADLINES,
    help="Benchmark cases to export at /metrics; by default, one of each kind.",
)
@click.option(
    "--prune-after",
    type=Parsed("AGE", _parse_age),
    default=DEFAULT_AGE,
    help=f"Delete history that is older and that nothing needs: {DEFAULT_AGE}, or never.",
)
@options.notify
@click.option(
    "--notify-after",
    type=DURATION,
    default="15m",
    help="Tell of a host that has been offline or stale for this long: 15m.",
)
@click.option(
    "--public-url",
    type=Parsed("URL", _parse_public_url),
    help="The fleet page, for links in notifications; by default, this machine's name and port.",
)
def serve(
    listen: Address | None,
    http: Address | None,
    state_dir: Path,
    db: str | None,
    tls_name: tuple[str, ...],
    tls_cert: Path | None,
    tls_key: Path | None,
    tls_ca: Path | None,
    insecure: bool,
    local_page: bool,
    headline: tuple[str, ...],
    prune_after: timedelta | None,
    notify: tuple[str, ...],
    notify_after: float,
    public_url: str | None,
) -> None:
    """Serve agents and operators until SIGTERM or Ctrl-C."""
    everywhere = "127.0.0.1" if insecure else "0.0.0.0"
    listen = listen or Address(everywhere, COLLECTOR_PORT)
    http = http or Address("127.0.0.1" if local_page else everywhere, COLLECTOR_HTTP_PORT)
    if local_page and (insecure or not http.is_loopback):
        raise InvalidInput("--local-page needs --http on loopback, and does not go with --insecure")
    if insecure:
        names.require_loopback(listen)
        names.require_loopback(http)
    if (tls_cert or tls_key or tls_ca) and (insecure or not (tls_cert and tls_key)):
        raise InvalidInput("--tls-cert and --tls-key go together, and not with --insecure")
    with options.extra():
        from apufleet_collector import server
        from apufleet_collector.notify.receivers import from_urls
        from apufleet_collector.settings import Settings

        receivers = from_urls(notify)
    settings = Settings(
        listen=listen,
        http=http,
        state_dir=state_dir,
        url=options.database_url(state_dir, db),
        insecure=insecure,
        local_page=local_page,
        certificate=(tls_cert, tls_key, tls_ca) if tls_cert and tls_key else None,
        tls_names=tls_name,
        headlines=headline,
        prune_after=prune_after,
        notify_after=timedelta(seconds=notify_after),
        public_url=public_url or "",
    )
    asyncio.run(server.serve(settings, receivers))
