"""The certificates that a TLS server presents, unverified. Nothing is sent to it."""

import socket
import ssl
from typing import Any

_SECONDS = 5


class NoChain(Exception):
    """Says why, in the operating system's or OpenSSL's words."""


def fetch(host: str, port: int, name: str) -> list[str]:
    """Return the server's certificates in PEM. `name` is the server name to ask for."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    context.set_alpn_protocols(["h2"])
    try:
        with (
            socket.create_connection((host, port), _SECONDS) as plain,
            context.wrap_socket(plain, server_hostname=name) as connection,
        ):
            wrapped: Any = connection
            if hasattr(wrapped, "get_unverified_chain"):
                return list(map(ssl.DER_cert_to_PEM_cert, wrapped.get_unverified_chain()))
            # Before Python 3.13, the same call is one level down.
            return [each.public_bytes() for each in wrapped._sslobj.get_unverified_chain() or ()]
    except ssl.SSLError as error:
        raise NoChain(f"no TLS handshake: {error.reason}") from None
    except TimeoutError:
        raise NoChain("it did not answer") from None
    except (OSError, UnicodeError) as error:
        raise NoChain(getattr(error, "strerror", None) or str(error)) from None


# The name that 0.1.0 released for the daemons' use.
fetch_apart = fetch
