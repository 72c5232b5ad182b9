"""The process on each node but node 0. It relays messages between node 0 and its own workers."""

import socket
from contextlib import closing

import zmq

from rollout.engine.config import EngineConfig
from rollout.engine.device.selection import resolve_worker_devices
from rollout.engine.distributed.errors import RankError
from rollout.executor import node_protocol
from rollout.executor.local_workers import LocalWorkers, get_store_path
from rollout.executor.node_protocol import (
    NODE_KEY_VARIABLE,
    Join,
    NodeMessage,
    Start,
    Stop,
    StoreEntries,
    StoreReplica,
    WorkerData,
)
from rollout.executor.serialization import decode_message, encode_message
from rollout.executor.worker_pool import HEALTH_CHECK_INTERVAL_SECONDS

# ZeroMQ may report a disconnection before it delivers the last message.
LAST_MESSAGE_TIMEOUT_MILLISECONDS = 200


class NodeAgent:
    """Runs the workers of `config.node_rank` for the engine at `config.dist_init_addr`."""

    def __init__(self, config: EngineConfig) -> None:
        keys = node_protocol.derive_node_keys()
        address, port = node_protocol.resolve_init_address(config)
        self._config = config
        self._devices = resolve_worker_devices(config)
        self._listen_address = _get_source_address(address, port)
        self._store: StoreReplica | None = None
        self._socket = node_protocol.create_node_socket(zmq.DEALER, keys.client, config)
        self._socket.curve_serverkey = keys.server.public_key
        self._disconnect_monitor = self._socket.get_monitor_socket(zmq.EVENT_DISCONNECTED)
        self._socket.connect(f"tcp://{address}:{port}")  # It retries until node 0 listens.

    def serve_until_shutdown(self) -> None:
        """Return when node 0 shuts the engine down. Raise `RankError` if the engine fails."""
        try:
            self._join_engine()
            with closing(
                LocalWorkers(self._config, self._devices, self._listen_address)
            ) as workers:
                self._store = StoreReplica(get_store_path(workers.socket_directory))
                self._relay_messages(workers)
        except BaseException as error:
            reason = str(error)
            if not isinstance(error, RankError):
                reason = f"node {self._config.node_rank} stopped: {error!r}"
            self._send_message(Stop(failure_reason=reason))
            raise
        finally:
            self._socket.context.destroy(linger=node_protocol.LINGER_MILLISECONDS)

    def _join_engine(self) -> None:
        config = self._config
        node_name = f"node 0 at dist_init_addr={config.dist_init_addr!r}"
        self._send_message(Join(config=config))
        sockets = [self._socket, self._disconnect_monitor]
        readable_sockets, _, _ = zmq.select(sockets, [], [], config.start_timeout_seconds)
        if not readable_sockets:
            raise RankError(f"{node_name} did not start in {config.start_timeout_seconds:g} s")
        if not self._socket.poll(LAST_MESSAGE_TIMEOUT_MILLISECONDS):
            raise RankError(
                f"{node_name} closed the connection: check that {NODE_KEY_VARIABLE} is the same "
                "on all nodes"
            )
        header, _ = self._socket.recv_multipart()
        message: Start | Stop = decode_message(header, Start | Stop)
        if isinstance(message, Stop):
            raise RankError(message.failure_reason)

    def _relay_messages(self, workers: LocalWorkers) -> None:
        sockets = [self._socket, self._disconnect_monitor, workers.socket]
        while True:
            readable_sockets, _, _ = zmq.select(sockets, [], [], HEALTH_CHECK_INTERVAL_SECONDS)
            if workers.socket in readable_sockets:
                self._forward_reply(workers)
            if self._socket in readable_sockets:
                if not self._process_message(workers):
                    return
            elif self._disconnect_monitor in readable_sockets:
                self._check_last_message()
            self._send_store_entries()
            failure_reason = workers.describe_dead_worker()
            if failure_reason is not None:
                raise RankError(failure_reason)

    def _forward_reply(self, workers: LocalWorkers) -> None:
        received = workers.receive_reply()
        if received is not None:
            rank, data = received
            self._send_message(WorkerData(ranks=[rank]), data)

    def _process_message(self, workers: LocalWorkers) -> bool:
        """Handle one message from node 0, and return whether the engine is still running."""
        header, data = self._socket.recv_multipart()
        match decode_message(header, NodeMessage):
            case WorkerData(ranks=ranks):
                self._store = None  # All workers have started.
                workers.send_request(ranks, data)
            case StoreEntries(entries=entries) if self._store is not None:
                self._store.write_entries(entries)
            case Stop(failure_reason=None):
                return False
            case Stop(failure_reason=failure_reason):
                raise RankError(failure_reason)
        return True

    def _check_last_message(self) -> None:
        """After a disconnection, raise `RankError` unless a message remains to be read."""
        if not self._socket.poll(LAST_MESSAGE_TIMEOUT_MILLISECONDS):
            raise RankError("node 0 disconnected")

    def _send_store_entries(self) -> None:
        entries = {} if self._store is None else self._store.read_new_entries()
        if entries:
            self._send_message(StoreEntries(entries=entries))

    def _send_message(self, message: NodeMessage, data: bytes = b"") -> None:
        # After a failed handshake the socket has no peer, and a send would block forever.
        if self._socket.poll(0, zmq.POLLOUT):
            self._socket.send_multipart([encode_message(message), data])


def _get_source_address(address: str, port: int) -> str:
    """Return this node's IP address on the route to `address`. No packet is sent."""
    with socket.socket(type=socket.SOCK_DGRAM) as udp_socket:
        udp_socket.connect((address, port))
        source_address: str = udp_socket.getsockname()[0]
    return source_address
