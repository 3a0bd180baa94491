"""What `apufleet-collector serve` was told."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

from sqlalchemy import URL

from apufleet.names import Address


@dataclass(frozen=True)
class Settings:
    listen: Address
    http: Address
    state_dir: Path
    url: URL
    insecure: bool
    # The operator's chain, key and, if it is private, root CA.
    certificate: tuple[Path, Path, Path | None] | None
    tls_names: Sequence[str]
    headlines: Sequence[str]
    # None keeps history for ever.
    prune_after: timedelta | None = None
    # HTTP is then plain, and open to the collector's own user without a token.
    local_page: bool = False
    # How long a host is offline or stale before that is told.
    notify_after: timedelta = timedelta(minutes=15)
    # Of the fleet page, with no slash at its end. Empty for the address that it listens on.
    public_url: str = ""
