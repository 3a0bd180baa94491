"""Which collector a client talks to, and with which token, where its user has not said."""

import os
from pathlib import Path

from apufleet import trust, up_files
from apufleet.client.channel import find_token, token_in_environment
from apufleet.errors import ApufleetError, InvalidInput, Unavailable
from apufleet.names import COLLECTOR_PORT, Address, parse_address
from apufleet.tokens import ADMIN_FILE, Secret

USUAL = Address("127.0.0.1", COLLECTOR_PORT)


def locate(address: Address | None, token: Secret | None) -> tuple[Address, Secret]:
    """Fill in what is missing. `apufleet up` serves where nothing points to another collector."""
    token = token or token_in_environment()
    own, running = _admin_token(up_files.collector_dir()), up_files.running()
    if not own:
        return address or USUAL, token or find_token()
    at = running and parse_address(running.address, COLLECTOR_PORT)
    if address:
        if not token and at and address.is_loopback and address.port == at.port:
            return address, own
        return address, token or find_token()
    named = os.environ.get("APUFLEET_STATE_DIR")
    token = token or (_admin_token(Path(named).expanduser()) if named else None)
    if token and token.pin != own.pin:
        return USUAL, token
    if not token and (other := _token_of_another_collector()):
        if _answers(other):
            return USUAL, other
        # `up` takes the usual port unless that collector had it, so this may be a fleet's outage.
        if at and at.port != USUAL.port:
            raise Unavailable(
                f"this account's collector at {USUAL} does not answer; "
                f"for `apufleet up`, give --collector {at} or set APUFLEET_COLLECTOR"
            )
    if at:
        return at, token or own
    if _answers(token or own):
        # Someone serves its database with `apufleet-collector serve`.
        return USUAL, token or own
    raise Unavailable(
        "`apufleet up` is not running, or not ready yet; start it to go on with its history, "
        "or name another collector with --collector"
    )


def _admin_token(directory: Path) -> Secret | None:
    path = directory / ADMIN_FILE
    return Secret.read(path) if os.access(path, os.R_OK) else None


def _token_of_another_collector() -> Secret | None:
    try:
        return find_token()
    except InvalidInput:
        return None


def _answers(token: Secret) -> bool:
    """Whether the collector that the token pins is at the usual address. Nothing is sent to it."""
    try:
        trust.establish(USUAL, token.pin, None)
    except ApufleetError:
        return False
    return True
