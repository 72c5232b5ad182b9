"""Node 0's end of the connections to the other nodes of an engine."""

import logging
import os
import time
import weakref
from collections.abc import Iterable
from contextlib import suppress
from itertools import groupby

import zmq
from msgspec import structs
from zmq.utils import z85

from rollout.engine.config import EngineConfig
from rollout.engine.distributed.errors import RankError
from rollout.executor import node_protocol
from rollout.executor.node_protocol import (
    Join,
    NodeMessage,
    Ping,
    Start,
    Stop,
    StoreEntries,
    StoreReplica,
    WorkerData,
)
from rollout.executor.serialization import decode_message, encode_message

logger = logging.getLogger("rollout")

# ZeroMQ asks the socket at this address whether to accept each client (its protocol ZAP).
AUTHENTICATOR_ADDRESS = "inproc://zeromq.zap.01"
# The options that may differ between nodes. `placement` is either unset or "workers".
PER_NODE_OPTIONS = frozenset(
    {"node_rank", "placement", "device", "base_gpu_id", "gpu_id_step", "gpu_ids"}
)


class RemoteNodes:
    """Listens on `dist_init_addr`, and waits until the agents of all other nodes have joined.

    Attributes:
        listen_address: Node 0's IP address.
        socket: Call `receive_reply` when it is readable.
    """

    def __init__(self, config: EngineConfig) -> None:
        keys = node_protocol.derive_node_keys()
        self.listen_address, port = node_protocol.resolve_init_address(config)
        self._config = config
        self._client_key = z85.decode(keys.client.public_key)
        self._identities: dict[int, bytes] = {}  # By node rank.
        self._store: StoreReplica | None = None
        self._reported_failure: str | None = None
        self._disconnected_node_rank: int | None = None

        self.socket = node_protocol.create_node_socket(zmq.ROUTER, keys.server, config)
        self.socket.curve_server = True
        self.socket.router_mandatory = True  # A send to a disconnected agent raises.
        # It stays bound: without an authenticator, ZeroMQ accepts any client key.
        self._authenticator = self.socket.context.socket(zmq.REP)
        self._finalizer = weakref.finalize(
            self, _close_socket, os.getpid(), self.socket, self._identities
        )
        try:
            self._authenticator.bind(AUTHENTICATOR_ADDRESS)
            self._bind_socket(port)
            self._wait_for_nodes()
        except BaseException as error:
            self.close(str(error) or repr(error))
            raise

    def start_workers(self, store_path: str) -> None:
        """Start the other nodes' workers, and replicate the store until the first request."""
        self._store = StoreReplica(store_path)
        self._broadcast_message(Start())

    def send_request(self, ranks: Iterable[int], data: bytes) -> None:
        """Send `data` once to each other node that has some of the ascending `ranks`."""
        self._store = None  # All workers have started.
        ranks_per_node = len(self._config.local_ranks)
        for node_rank, node_ranks in groupby(ranks, lambda rank: rank // ranks_per_node):
            if node_rank > 0:
                self._send_message(node_rank, WorkerData(ranks=list(node_ranks)), data)

    def receive_reply(self) -> tuple[int, bytes] | None:
        """Read one message. Return its rank and data if it is a worker's reply."""
        _, header, data = self.socket.recv_multipart()
        match decode_message(header, NodeMessage):
            case WorkerData(ranks=[rank]):
                return rank, data
            case StoreEntries() as message if self._store is not None:
                self._store.write_entries(message.entries)
                self._broadcast_message(message)
            case Stop(failure_reason=failure_reason):
                self._reported_failure = failure_reason
        return None

    def probe_nodes(self) -> None:
        """Detect disconnected nodes and send any new store entries. Call this periodically."""
        entries = {} if self._store is None else self._store.read_new_entries()
        self._broadcast_message(StoreEntries(entries=entries) if entries else Ping())

    def describe_failure(self) -> str | None:
        if self._reported_failure is not None:
            return self._reported_failure
        # An unread message may have the reason for the disconnection.
        if self._disconnected_node_rank is not None and not self.socket.poll(0):
            return f"node {self._disconnected_node_rank} disconnected"
        return None

    def close(self, failure_reason: str | None = None) -> None:
        """Stop the other nodes. With a `failure_reason`, their agents raise `RankError`."""
        if failure_reason is not None and self._finalizer.alive:
            self._broadcast_message(Stop(failure_reason=failure_reason))
        self._finalizer()

    def _bind_socket(self, port: int) -> None:
        try:
            self.socket.bind(f"tcp://{self.listen_address}:{port}")
        except zmq.ZMQError as error:
            raise ValueError(
                f"node 0 cannot listen on dist_init_addr={self._config.dist_init_addr!r}: {error}"
            ) from None

    def _wait_for_nodes(self) -> None:
        config = self._config
        logger.info("Waiting for %d nodes on %s", config.nnodes - 1, config.dist_init_addr)
        deadline = time.monotonic() + config.start_timeout_seconds
        while missing_node_ranks := set(range(1, config.nnodes)) - self._identities.keys():
            remaining_seconds = deadline - time.monotonic()
            if remaining_seconds <= 0:
                raise RankError(
                    f"nodes {sorted(missing_node_ranks)} did not join "
                    f"dist_init_addr={config.dist_init_addr!r} in "
                    f"{config.start_timeout_seconds:g} s: node 0 listened on {self.listen_address}"
                )
            sockets = [self._authenticator, self.socket]
            readable_sockets, _, _ = zmq.select(sockets, [], [], remaining_seconds)
            if self._authenticator in readable_sockets:
                self._authenticate_client()
            if self.socket in readable_sockets:
                self._accept_node()

    def _authenticate_client(self) -> None:
        """Answer one ZAP request. After start-up none is answered, so no handshake completes."""
        version, request_id, *_, client_key = self._authenticator.recv_multipart()
        status_code = b"200" if client_key == self._client_key else b"400"
        self._authenticator.send_multipart([version, request_id, status_code, b"", b"", b""])

    def _accept_node(self) -> None:
        identity, header, _ = self.socket.recv_multipart()
        message: Join | Stop = decode_message(header, Join | Stop)
        if isinstance(message, Stop):
            raise RankError(message.failure_reason)
        node_rank = message.config.node_rank
        if node_rank in self._identities:
            raise ValueError(f"two nodes joined with node_rank={node_rank}")
        self._identities[node_rank] = identity
        expected_options = structs.asdict(self._config)
        for name, value in structs.asdict(message.config).items():
            if name not in PER_NODE_OPTIONS and value != expected_options[name]:
                raise ValueError(
                    f"all nodes need the same options, but {name}={value!r} on node {node_rank} "
                    f"and {expected_options[name]!r} on node 0"
                )

    def _broadcast_message(self, message: NodeMessage) -> None:
        for node_rank in self._identities:
            self._send_message(node_rank, message)

    def _send_message(self, node_rank: int, message: NodeMessage, data: bytes = b"") -> None:
        try:
            self.socket.send_multipart([self._identities[node_rank], encode_message(message), data])
        except zmq.ZMQError:
            self._disconnected_node_rank = node_rank


def _close_socket(owner_pid: int, socket: zmq.Socket[bytes], identities: dict[int, bytes]) -> None:
    if os.getpid() != owner_pid:  # A fork of the owner is exiting.
        return
    for identity in identities.values():
        with suppress(zmq.ZMQError):  # The agent has disconnected.
            socket.send_multipart([identity, encode_message(Stop()), b""])
    socket.context.destroy(linger=node_protocol.LINGER_MILLISECONDS)
