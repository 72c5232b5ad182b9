"""Finds the user at the other end of a loopback TCP connection, from Linux's socket tables."""

import ipaddress
import struct
from contextlib import suppress
from pathlib import Path

IPV4_TABLE_PATH = Path("/proc/net/tcp")
IPV6_TABLE_PATH = Path("/proc/net/tcp6")
UID_COLUMN = 7
INODE_COLUMN = 9

Address = tuple[str, int]  # IP address and port


def find_peer_uid(client_address: Address, server_address: Address) -> int | None:
    """Return the uid of the user that created the client's socket, or None if it is unknown."""
    if ":" in client_address[0]:
        return _find_socket_uid(IPV6_TABLE_PATH, client_address, server_address)
    uid = _find_socket_uid(IPV4_TABLE_PATH, client_address, server_address)
    if uid is not None:
        return uid
    # A dual-stack client reaches an IPv4 server from an IPv6 socket.
    return _find_socket_uid(
        IPV6_TABLE_PATH, _map_to_ipv6(client_address), _map_to_ipv6(server_address)
    )


def _find_socket_uid(
    table_path: Path, local_address: Address, remote_address: Address
) -> int | None:
    address_columns = f" {_format_address(local_address)} {_format_address(remote_address)} "
    with suppress(OSError), table_path.open() as table:
        for line in table:
            if address_columns in line:
                columns = line.split()
                # A socket that its process has closed has no inode, and can be listed with uid 0.
                if columns[INODE_COLUMN] != "0":
                    return int(columns[UID_COLUMN])
    return None


def _map_to_ipv6(address: Address) -> Address:
    host, port = address
    return f"::ffff:{host}", port


def _format_address(address: Address) -> str:
    """The kernel prints an IP address as 32-bit words in native byte order."""
    host, port = address
    words = struct.iter_unpack("=I", ipaddress.ip_address(host).packed)
    return "".join(f"{word:08X}" for (word,) in words) + f":{port:04X}"
