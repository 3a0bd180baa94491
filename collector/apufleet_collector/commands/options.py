"""What the collector's commands share."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

import click

from apufleet.errors import Unavailable
from apufleet.options import UserPath
from apufleet.state_dirs import SERVICE_COLLECTOR, default_state_dir

if TYPE_CHECKING:
    from sqlalchemy import URL

_SERVICE_CONFIG = Path("/etc/apufleet/collector.toml")
_EXTRA_MODULES = (
    *("alembic", "apprise", "cronsim", "cryptography", "grpc_health", "grpc_reflection"),
    *("jinja2", "sqlalchemy", "starlette", "uvicorn"),
)

state_dir = click.option(
    "--state-dir",
    type=UserPath(file_okay=False),
    metavar="DIR",
    default=lambda: default_state_dir("collector"),
    help="For the SQLite database and the admin token: ~/.local/state/apufleet/collector.",
)
db = click.option(
    "--db",
    metavar="URL",
    help="Another database: postgresql://USER@HOST/NAME or sqlite:///PATH.",
)
notify = click.option(
    "--notify",
    multiple=True,
    metavar="URL",
    help="Send notifications to this Apprise URL, such as ntfys://ntfy.sh/TOPIC.",
)


def act_as_the_service() -> None:
    """Default to the service's files, as its unit does, when run as the service's user."""
    with suppress(OSError):
        if os.geteuid() and SERVICE_COLLECTOR.stat().st_uid == os.geteuid():
            os.environ.setdefault("APUFLEET_STATE_DIR", str(SERVICE_COLLECTOR))
            if _SERVICE_CONFIG.exists():
                os.environ.setdefault("APUFLEET_CONFIG", str(_SERVICE_CONFIG))


@contextmanager
def extra() -> Iterator[None]:
    """Set up logging, and explain an import in the block that needs the collector's extra."""
    # gRPC reads this on import. Its own log only repeats the errors that are reported here.
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("apufleet_collector").setLevel(logging.INFO)
    try:
        yield
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] not in _EXTRA_MODULES:
            raise
        raise Unavailable(
            "this needs the extra apufleet[collector]; in a clone: pip install '.[collector]'"
        ) from None


def database_url(state_dir: Path, db: str | None) -> "URL":
    from apufleet_collector.db import urls

    return urls.parse(db) if db else urls.sqlite(state_dir / "collector.db")
