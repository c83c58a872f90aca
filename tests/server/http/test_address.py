import socket

import pytest

from octavo.errors import ConfigurationError
from octavo.server.http.address import listen, reserve


def test_reserved_port_is_held_but_takes_no_connection_until_ready():
    with reserve("localhost", 0) as reserved:
        address = reserved.getsockname()
        with pytest.raises(ConfigurationError, match="in use"):
            reserve(*address)
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection(address)
        assert listen(reserved) == f"http://127.0.0.1:{address[1]}"
        socket.create_connection(address).close()


def test_restart_takes_the_port_while_old_connections_linger():
    with reserve("127.0.0.1", 0) as reserved:
        listen(reserved)
        address = reserved.getsockname()
        with socket.create_connection(address) as client:
            reserved.accept()[0].close()
            assert client.recv(1) == b""
    with reserve(*address) as again:
        assert listen(again).endswith(f":{address[1]}")


def test_port_out_of_range_is_refused():
    with pytest.raises(ConfigurationError, match="65535"):
        reserve("127.0.0.1", 70000)
