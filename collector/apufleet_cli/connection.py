"""The options that say which collector a command talks to."""

import functools
import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import click

from apufleet.names import COLLECTOR_PORT, Address
from apufleet.options import address_type

if TYPE_CHECKING:
    from apufleet import Client

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON, for programs.")


def connect(address: Address, insecure: bool, timeout: float = 30) -> "Client":
    # gRPC reads these on import. Its fork handlers break children, and its log repeats our errors.
    os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    from apufleet import Client

    return Client(str(address), insecure=insecure, timeout=timeout)


def with_client(command: Callable[..., None]) -> Callable[..., None]:
    """Add --collector and --insecure. The command gets them as one `client`."""

    @click.option(
        "--collector",
        type=address_type(COLLECTOR_PORT),
        default=f"127.0.0.1:{COLLECTOR_PORT}",
        show_default=True,
        help="The collector's gRPC address.",
    )
    @click.option("--insecure", is_flag=True, help="No TLS and no tokens; on loopback only.")
    @functools.wraps(command)
    def connected(collector: Address, insecure: bool, **options: Any) -> None:
        with connect(collector, insecure) as client:
            command(client=client, **options)

    return connected
