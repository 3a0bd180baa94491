"""The service's slice, whose CPU weight is low while an unattended worker runs.

deploy/systemd/apufleet-background@.service changes the weight, since the agent may not.
"""

import logging
import os
import socket

log = logging.getLogger(__name__)

NAME = "apufleet.slice"
# The unit sets it, beside its Slice=.
SOCKET_VARIABLE = "APUFLEET_BACKGROUND_SOCKET"


def is_ours() -> bool:
    return bool(os.environ.get(SOCKET_VARIABLE))


def lower() -> socket.socket | None:
    """Lower the weight until the returned connection is closed, or the agent dies."""
    if not is_ours():
        return None
    path = os.environ[SOCKET_VARIABLE]
    connection = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
    try:
        connection.connect(path)
    except OSError as error:
        log.warning("the worker keeps the usual CPU weight: %s: %s", path, error.strerror)
        connection.close()
        return None
    return connection
