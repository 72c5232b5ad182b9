"""The connection between node 0, which runs the engine, and the agent on each other node.

It uses ZeroMQ's CURVE mechanism with key pairs that are derived from a shared secret, so both ends
are authenticated and all messages are encrypted. A message is a header frame and a data frame.
"""

import hashlib
import os
import socket
from typing import NamedTuple

import torch.distributed as dist
import zmq
from msgspec import Struct
from zmq.utils import z85

from rollout.engine.config import EngineConfig

NODE_KEY_VARIABLE = "ROLLOUT_NODE_KEY"
MIN_NODE_KEY_LENGTH = 32  # A recorded handshake allows offline guessing.
HEARTBEAT_INTERVAL_MILLISECONDS = 1000
LINGER_MILLISECONDS = 1000  # For the delivery of a `Stop` message when a socket closes.
MAX_PORT = 65535


class Join(Struct, tag=True):
    """An agent's first message."""

    config: EngineConfig


class Start(Struct, tag=True):
    """From node 0: all nodes have joined, and may start their workers."""


class StoreEntries(Struct, tag=True):
    """New entries of the sender's rendezvous store."""

    entries: dict[str, bytes]


class WorkerData(Struct, tag=True):
    """The data frame is a request for `ranks`, or a reply from the only one of `ranks`."""

    ranks: list[int]


class Ping(Struct, tag=True):
    """From node 0, whose send fails if the agent has disconnected. It has no reply."""


class Stop(Struct, tag=True):
    """The sender's last message."""

    failure_reason: str | None = None  # None after a normal shutdown.


NodeMessage = Join | Start | StoreEntries | WorkerData | Ping | Stop


class KeyPair(NamedTuple):
    """CURVE keys, in Z85 encoding."""

    public_key: bytes
    secret_key: bytes


class NodeKeys(NamedTuple):
    server: KeyPair
    client: KeyPair


def derive_node_keys() -> NodeKeys:
    """Derive the keys from the environment, since `/server_info` shows the engine's options."""
    secret = os.environ.get(NODE_KEY_VARIABLE, "")
    if len(secret) < MIN_NODE_KEY_LENGTH:
        raise ValueError(
            f"nnodes above 1 needs {NODE_KEY_VARIABLE} set to the same random secret of at least "
            f"{MIN_NODE_KEY_LENGTH} characters on every node, such as from `openssl rand -hex 32`"
        )

    def derive_key_pair(role: bytes) -> KeyPair:
        secret_key = z85.encode(hashlib.sha256(role + os.fsencode(secret)).digest())
        return KeyPair(public_key=zmq.curve_public(secret_key), secret_key=secret_key)

    return NodeKeys(server=derive_key_pair(b"server"), client=derive_key_pair(b"client"))


def resolve_init_address(config: EngineConfig) -> tuple[str, int]:
    """Return the IPv4 address and the port of `dist_init_addr`."""
    option = f"dist_init_addr={config.dist_init_addr!r}"
    host, _, port = (config.dist_init_addr or "").partition(":")
    if not (host and port.isdecimal() and 0 < int(port) <= MAX_PORT):
        raise ValueError(f"{option} must be HOST:PORT, with node 0's IPv4 address or host name")
    try:
        address = socket.gethostbyname(host)
    except OSError as error:
        raise ValueError(f"{option} has no IPv4 address: {error}") from None
    if address == "0.0.0.0":
        raise ValueError(f"{option} must be one address of node 0, not the wildcard address")
    return address, int(port)


def create_node_socket(
    socket_type: zmq.SocketType, key_pair: KeyPair, config: EngineConfig
) -> zmq.Socket[bytes]:
    """Return a socket in a new context. It disconnects from a peer after `watchdog_timeout`."""
    node_socket = zmq.Context().socket(socket_type)
    node_socket.hwm = 0  # No limit on queued messages.
    node_socket.curve_publickey = key_pair.public_key
    node_socket.curve_secretkey = key_pair.secret_key
    # ZeroMQ's I/O thread answers heartbeats, so a busy process does not time out.
    node_socket.heartbeat_ivl = HEARTBEAT_INTERVAL_MILLISECONDS
    node_socket.heartbeat_timeout = round(1000 * config.watchdog_timeout)
    return node_socket


class StoreReplica:
    """One node's copy of the rendezvous store, in which gloo and NCCL write each key once.

    The nodes exchange its entries over their connection, because torch's `TCPStore` would let any
    host read and overwrite the ranks' addresses.
    """

    def __init__(self, path: str) -> None:
        self._store = dist.FileStore(path)
        self._replicated_keys: set[str] = set()

    def read_new_entries(self) -> dict[str, bytes]:
        """Return the entries that this node's workers have written since the previous call."""
        new_keys = set(self._store.list_keys()) - self._replicated_keys
        self._replicated_keys |= new_keys
        # `list_keys` includes the store's internal keys, for which `get` would block.
        return {key: self._store.get(key) for key in new_keys if self._store.check([key])}

    def write_entries(self, entries: dict[str, bytes]) -> None:
        for key in entries.keys() - self._replicated_keys:
            self._store.set(key, entries[key])  # type: ignore[arg-type]
            self._replicated_keys.add(key)
