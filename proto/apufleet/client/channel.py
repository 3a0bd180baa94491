"""How the channel to a collector is set up, and which token it carries."""

import os
from pathlib import Path

import grpc

from apufleet import trust
from apufleet.errors import InvalidInput
from apufleet.names import Address
from apufleet.state_dirs import SERVICE_COLLECTOR, default_state_dir
from apufleet.tokens import ADMIN_FILE, Secret

_MAX_MESSAGE = 64 << 20
_CHANNEL_OPTIONS = (
    ("grpc.max_receive_message_length", _MAX_MESSAGE),
    ("grpc.max_send_message_length", _MAX_MESSAGE),
    ("grpc.initial_reconnect_backoff_ms", 200),
    ("grpc.max_reconnect_backoff_ms", 1000),
    # Despite its name, this bounds one attempt to connect. The default is 20 s.
    ("grpc.min_reconnect_backoff_ms", 4000),
    # A watch can be silent for hours, so only pings tell a dead connection from a quiet one.
    ("grpc.keepalive_time_ms", 30_000),
    ("grpc.http2.ping_timeout_ms", 20_000),
    ("grpc.http2.max_pings_without_data", 0),
    # Otherwise a new client inherits an older one's failed connection.
    ("grpc.use_local_subchannel_pool", 1),
    # The pinned CA is fetched without a proxy, so gRPC must not need one either.
    ("grpc.enable_http_proxy", 0),
)


def token_in_environment() -> Secret | None:
    if text := os.environ.get("APUFLEET_TOKEN"):
        return Secret.parse(text)
    if file := os.environ.get("APUFLEET_TOKEN_FILE"):
        return Secret.read(Path(file).expanduser())
    return None


def find_token() -> Secret:
    """From the environment, or else the admin token of a collector on this machine."""
    if token := token_in_environment():
        return token
    directories = [os.environ.get("APUFLEET_STATE_DIR"), default_state_dir("collector")]
    for directory in filter(None, [*directories, SERVICE_COLLECTOR]):
        # It pins its collector's own CA, so it is never sent to another server.
        if os.access(path := Path(directory, ADMIN_FILE).expanduser(), os.R_OK):
            return Secret.read(path)
    raise InvalidInput(
        f"no token: give --token-file or APUFLEET_TOKEN. A collector writes {ADMIN_FILE} into its "
        "state directory, and `apufleet tokens create` makes others. For a collector that runs "
        "with --insecure, give that instead. To watch only this machine, run `apufleet up`"
    )


def open_channel(address: Address, token: Secret | None, roots: bytes | None) -> grpc.Channel:
    """Without a token, in plain text."""
    if token is None:
        return grpc.insecure_channel(str(address), _CHANNEL_OPTIONS)
    trusted = trust.establish(address, token.pin, roots)
    options = (*_CHANNEL_OPTIONS, *trusted.options)
    return grpc.secure_channel(str(address), trusted.credentials(token), options)
