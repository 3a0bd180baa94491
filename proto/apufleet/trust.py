"""How a client or an agent knows that it has reached its own collector."""

import ssl
import time
from pathlib import Path
from typing import NamedTuple

import grpc

from apufleet import chains
from apufleet.errors import Denied, InvalidInput, Unavailable
from apufleet.names import Address
from apufleet.tokens import OWN_NAME, Secret, pin_of

_SYSTEM_ROOTS = ssl.get_default_verify_paths().cafile


class Trust(NamedTuple):
    # In PEM. None leaves the choice to gRPC, which has the public authorities.
    roots: bytes | None
    # Whether those are the collectors' own, under which any address of theirs will do.
    own: bool = False

    @property
    def options(self) -> list[tuple[str, str]]:
        return [("grpc.ssl_target_name_override", OWN_NAME)] if self.own else []

    def credentials(self, token: Secret) -> grpc.ChannelCredentials:
        return grpc.composite_channel_credentials(
            grpc.ssl_channel_credentials(self.roots),
            grpc.access_token_call_credentials(token.reveal()),
        )


def read_roots(path: Path) -> bytes:
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(path)
        return path.read_bytes()
    except ssl.SSLError:
        raise InvalidInput(f"{path} holds no certificate in PEM form") from None
    except OSError as error:
        raise InvalidInput(f"cannot read {path}: {error.strerror}") from None


def establish(address: Address, pin: str, roots: bytes | None, *, daemon: bool = False) -> Trust:
    """Trust the given roots; or else the pinned one, which the collector sends; or the system's.

    `daemon` has no effect, and is accepted for the callers of 0.1.0.
    """
    if roots:
        return Trust(roots)
    if not pin:
        return Trust(Path(_SYSTEM_ROOTS).read_bytes() if _SYSTEM_ROOTS else None)
    own = pin.startswith("o")
    try:
        chain = chains.fetch(address.host, address.port, OWN_NAME if own else address.host)
    except chains.NoChain as error:
        cause = explain(str(error))
        raise Unavailable(f"cannot reach the collector at {address}: {cause}") from None
    for certificate in chain:
        if pin_of(ssl.PEM_cert_to_DER_cert(certificate), own=own) == pin:
            return Trust(certificate.encode(), own)
    raise Denied(
        f"the server at {address} has another CA than the token pins, so the token was not sent; "
        "it is from another collector, or something is intercepting TLS"
    )


def explain(details: str) -> str:
    """gRPC's account of a connection that failed, in fewer words."""
    lowered = details.lower()
    # The collector's own words, about its connection to PostgreSQL.
    if lowered.startswith("cannot use the database"):
        return details
    if "connection refused" in lowered:
        return "nothing is listening there; is `apufleet-collector serve` running?"
    if "certificate_verify_failed" in lowered:
        return (
            "its certificate is not from a CA that is trusted here (see --ca), or is out of date: "
            f"this machine's clock says {time.strftime('%F')}, so check it and the collector's"
        )
    if "hostname verification" in lowered or "not in peer certificate" in lowered:
        return "its certificate is for another name; use that name in --collector"
    if "wrong_version_number" in lowered or lowered.startswith("no tls handshake"):
        return "it does not speak TLS; if it runs with --insecure, give that here too"
    if "failed to connect" in lowered:
        return (
            "nothing there answers in this way; is that the collector's --listen address, "
            "and do both sides agree on --insecure?"
        )
    return details
