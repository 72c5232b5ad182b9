"""Finding the user at the other end of a loopback connection."""

import os
import socket
from contextlib import contextmanager

import pytest

from rollout.server.peer_uid import find_peer_uid


@contextmanager
def open_connection(server_host, connect_host):
    """Yield the client's socket, and the client and server addresses as the server sees them."""
    family = socket.AF_INET6 if ":" in server_host else socket.AF_INET
    with socket.create_server((server_host, 0), family=family) as listening_socket:
        port = listening_socket.getsockname()[1]
        with socket.create_connection((connect_host, port)) as client:
            connection, client_address = listening_socket.accept()
            with connection:
                yield client, client_address[:2], connection.getsockname()[:2]


def has_ipv6_loopback():
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        return False
    return True


@pytest.mark.parametrize(
    ("server_host", "connect_host"),
    [("127.0.0.1", "127.0.0.1"), ("127.0.0.1", "::ffff:127.0.0.1"), ("::1", "::1")],
)
def test_uid_is_that_of_the_client_socket(server_host, connect_host):
    if ":" in connect_host and not has_ipv6_loopback():
        pytest.skip("needs IPv6")
    with open_connection(server_host, connect_host) as (client, client_address, server_address):
        assert find_peer_uid(client_address, server_address) == os.geteuid()
        if os.geteuid() == 0:  # only root can give a socket to another user
            os.fchown(client.fileno(), 1234, -1)
            assert find_peer_uid(client_address, server_address) == 1234


def test_closed_client_socket_has_no_uid():
    with open_connection("127.0.0.1", "127.0.0.1") as (client, client_address, server_address):
        client.close()
        assert find_peer_uid(client_address, server_address) is None
