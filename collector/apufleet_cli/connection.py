"""The options that say which collector a command talks to."""

import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from apufleet.access_options import access_options, chosen_token
from apufleet.names import COLLECTOR_PORT, Address
from apufleet.options import address_type
from apufleet.tokens import Secret

if TYPE_CHECKING:
    from apufleet import Client

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON, for programs.")


def connect(
    address: Address | None,
    insecure: bool,
    timeout: float = 30,
    token: Secret | None = None,
    ca: Path | None = None,
) -> "Client":
    # gRPC reads these on import. Its fork handlers break children, and its log repeats our errors.
    os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    from apufleet import Client

    return Client(address and str(address), token=token, ca=ca, insecure=insecure, timeout=timeout)


def with_client(command: Callable[..., None]) -> Callable[..., None]:
    """Add --collector and the options of access. The command gets them as one `client`."""

    @click.option(
        "--collector",
        type=address_type(COLLECTOR_PORT),
        help=f"The collector's gRPC address: that of `apufleet up`, or 127.0.0.1:{COLLECTOR_PORT}.",
    )
    @access_options("By default, the admin token of a collector on this machine.")
    @functools.wraps(command)
    def connected(
        collector: Address | None,
        token: Secret | None,
        token_file: Path | None,
        ca: Path | None,
        insecure: bool,
        **options: Any,
    ) -> None:
        token = None if insecure else chosen_token(token, token_file)
        with connect(collector, insecure, token=token, ca=ca) as client:
            command(client=client, **options)

    return connected
