import os
import socket

import pytest

from apufleet_collector.web.socket_owners import uid_of


@pytest.mark.parametrize("dialled", ["127.0.0.1", "::ffff:127.0.0.1"])
def test_only_a_socket_that_is_still_connected_has_an_owner(dialled):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        server = listener.getsockname()
        try:
            client = socket.create_connection((dialled, server[1]))
        except OSError:
            pytest.skip("there is no IPv6 here")
        accepted, peer = listener.accept()
        with accepted:
            with client:
                assert uid_of(peer, server) == os.geteuid()
            assert uid_of(peer, server) is None
        # The kernel answers this with the listener.
        assert uid_of(server, ("127.0.0.1", 1)) is None
