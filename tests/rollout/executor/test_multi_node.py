"""One engine on two nodes, which are two loopback addresses. Node 1's agent runs in a thread."""

import os
import signal
import socket
import uuid
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import zmq

from rollout import Engine, RankError
from rollout.cli.flags import format_flag
from rollout.cli.generate import main as run_generate
from rollout.cli.partial_output import PartialOutput
from rollout.cli.serve import main as run_serve
from rollout.engine.config import parse_engine_config
from rollout.engine.model_loader.model_info import read_model_info
from rollout.executor import local_workers, node_protocol, process_groups
from rollout.executor.commands import SaveDraft
from rollout.executor.data_parallel import DataParallelExecutor
from rollout.executor.node_agent import NodeAgent
from rollout.executor.node_protocol import NODE_KEY_VARIABLE, Join
from rollout.executor.remote_nodes import RemoteNodes
from rollout.executor.serialization import encode_message
from tests.utils.assertions import assert_matches
from tests.utils.models import SMALL_ENGINE_OPTIONS, make_random_prompts
from tests.utils.parity import assert_same_seeded_samples
from tests.utils.processes import LOOPBACK_ADDRESS, get_listening_addresses, is_running, wait_until
from tests.utils.rank_threads import run_in_rank_threads

NODE_0_HOST = "127.0.0.2"  # The route to it starts at 127.0.0.1, which is node 1's address.
NODE_0_ADDRESS = "0200007F"  # As /proc/net/tcp writes it.
TIMEOUT_SECONDS = 30


@pytest.fixture
def node_options(monkeypatch, checkpoint):
    monkeypatch.setenv(NODE_KEY_VARIABLE, "0123456789abcdef" * 2)
    monkeypatch.setattr("rollout.engine.config.MIN_START_TIMEOUT_SECONDS", 0)
    with socket.create_server((NODE_0_HOST, 0)) as listener:
        _, port = listener.getsockname()
    return {
        "model_path": str(checkpoint),
        "device": "cpu",
        "tp_size": 2,
        "nnodes": 2,
        "dist_init_addr": f"{NODE_0_HOST}:{port}",
        "watchdog_timeout": 120,
    }


@pytest.fixture
def thread_pool():
    with ThreadPoolExecutor(2) as pool:
        yield pool


@pytest.fixture
def worker_processes(monkeypatch):
    """Records the worker process of each rank."""
    processes = {}
    launch_worker = local_workers.LocalWorkers._launch_worker

    def launch_and_record(workers, arguments, environment):
        launch_worker(workers, arguments, environment)
        processes[arguments.rank] = workers.processes[-1]

    monkeypatch.setattr(local_workers.LocalWorkers, "_launch_worker", launch_and_record)
    return processes


@pytest.fixture
def idle_workers(monkeypatch, worker_processes):
    """Workers that only sleep, which saves their imports."""
    start_process = local_workers.subprocess.Popen
    monkeypatch.setattr(
        local_workers.subprocess,
        "Popen",
        lambda _, **options: start_process(["sleep", str(TIMEOUT_SECONDS)], **options),
    )
    return worker_processes


def create_agent(options):
    return NodeAgent(parse_engine_config(options | {"node_rank": 1}))


@pytest.mark.slow
def test_two_nodes_match_one_rank_take_updates_and_stop_together(
    node_options, thread_pool, worker_processes, engine, other_policy
):
    options = SMALL_ENGINE_OPTIONS | node_options | {"weight_bucket_bytes": 100_000}
    flags = [f"{format_flag(name)}={value}" for name, value in options.items()]
    node_1 = thread_pool.submit(run_serve, [*flags, "--node-rank=1"])
    with Engine(**options) as node_0:
        assert get_listening_addresses(worker_processes[0].pid) == {NODE_0_ADDRESS}
        assert get_listening_addresses(worker_processes[1].pid) == {LOOPBACK_ADDRESS}
        assert_same_seeded_samples(node_0, engine, make_random_prompts(3, 40), max_new_tokens=8)
        node_0.release_memory_occupation()
        with node_0.awake(other_policy, verify=True):
            assert_matches(node_0, other_policy)
        with pytest.raises(ValueError, match="not supported with nnodes=2"):
            node_0.update_weights_from_buffer({}, [])
    with pytest.raises(SystemExit, match=r"^0$"):
        node_1.result(TIMEOUT_SECONDS)
    assert not any(is_running(process.pid) for process in worker_processes.values())


def test_trainer_ranks_with_different_host_names_use_the_gloo_interface(
    monkeypatch, checkpoint, policy
):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setattr(
        "rollout.executor.trainer.socket", SimpleNamespace(gethostname=lambda: uuid.uuid4().hex)
    )
    create_group = Mock(wraps=process_groups.create_process_group)
    monkeypatch.setattr(process_groups, "create_process_group", create_group)

    def check_rank():
        with Engine(checkpoint, **SMALL_ENGINE_OPTIONS, placement="trainer", tp_size=2) as engine:
            assert_matches(engine, policy, make_random_prompts(9), max_new_tokens=2)

    run_in_rank_threads(2, check_rank)
    assert {call.kwargs["listen_address"] for call in create_group.call_args_list} == {None}


@pytest.mark.parametrize("rank", [0, 1])
def test_worker_exit_fails_both_nodes_and_names_the_rank(
    node_options, thread_pool, idle_workers, rank
):
    nodes = [
        thread_pool.submit(Engine, **node_options, node_rank=node_rank) for node_rank in range(2)
    ]
    assert wait_until(lambda: len(idle_workers) == 2, TIMEOUT_SECONDS)
    os.kill(idle_workers[rank].pid, signal.SIGKILL)
    for node in nodes:
        with pytest.raises(RankError, match=f"^rank {rank} died: Killed"):
            node.result(TIMEOUT_SECONDS)
    assert not any(is_running(process.pid) for process in idle_workers.values())


@pytest.mark.parametrize("node_rank", [0, 1])
def test_disconnection_without_a_stop_message_fails_the_other_node(
    node_options, thread_pool, idle_workers, tmp_path, node_rank
):
    if node_rank == 0:
        other_node = thread_pool.submit(Engine, **node_options, node_rank=1)
        remote_nodes = RemoteNodes(parse_engine_config(node_options))
        remote_nodes.start_workers(str(tmp_path / "store"))
        node_socket = remote_nodes.socket
    else:
        other_node = thread_pool.submit(Engine, **node_options)
        agent = create_agent(node_options)
        agent._join_engine()
        node_socket = agent._socket
    assert wait_until(lambda: len(idle_workers) == 1, TIMEOUT_SECONDS)
    node_socket.context.destroy(linger=0)
    with pytest.raises(RankError, match=f"^node {node_rank} disconnected"):
        other_node.result(TIMEOUT_SECONDS)


def test_only_a_node_with_the_key_joins_and_different_options_fail_both_nodes(
    monkeypatch, node_options, thread_pool
):
    keys = node_protocol.derive_node_keys()
    node_0 = thread_pool.submit(RemoteNodes, parse_engine_config(node_options))
    # If node 0 accepted any of these clients, it would not report the last one's `page_size`.
    join = Join(config=parse_engine_config(node_options | {"node_rank": 1}))
    for server_key in (None, keys.server.public_key):
        with zmq.Context() as context, context.socket(zmq.DEALER) as client:
            client.linger = 0
            if server_key is not None:
                client.curve_serverkey = server_key
                client.curve_publickey, client.curve_secretkey = zmq.curve_keypair()
            with client.get_monitor_socket(zmq.EVENT_DISCONNECTED) as monitor:
                client.connect(f"tcp://{node_options['dist_init_addr']}")
                client.send_multipart([encode_message(join), b""])
                assert monitor.poll(1000 * TIMEOUT_SECONDS)
    with monkeypatch.context() as patch:
        patch.setenv(NODE_KEY_VARIABLE, "another key" * 3)
        with pytest.raises(RankError, match=f"check that {NODE_KEY_VARIABLE} is the same"):
            create_agent(node_options).serve_until_shutdown()

    message = "page_size=4 on node 1 and 16 on node 0"
    with pytest.raises(RankError, match=message):
        create_agent(node_options | {"page_size": 4}).serve_until_shutdown()
    with pytest.raises(ValueError, match=message):
        node_0.result(TIMEOUT_SECONDS)


def test_generate_on_node_1_opens_no_file_of_node_0(
    node_options, thread_pool, idle_workers, tmp_path
):
    options = node_options | {"watchdog_timeout": 5, "node_rank": 1}
    flags = [f"{format_flag(name)}={value}" for name, value in options.items()]
    output_path = tmp_path / "samples.jsonl"
    with PartialOutput(output_path, prompt_count=1):  # Node 0's lock, on a shared file system.
        node_1 = thread_pool.submit(run_generate, ["missing.jsonl", str(output_path), *flags])
        remote_nodes = RemoteNodes(parse_engine_config(options | {"node_rank": 0}))
        remote_nodes.start_workers(str(tmp_path / "store"))
        remote_nodes.close()
        with pytest.raises(SystemExit, match=r"^0$"):
            node_1.result(TIMEOUT_SECONDS)


def test_draft_model_is_saved_by_a_replica_that_starts_on_node_0(monkeypatch, node_options):
    worker_pool = Mock(processes=[], has_awaited_responses=False)
    monkeypatch.setattr("rollout.executor.multiproc.WorkerPool", Mock(return_value=worker_pool))
    config = parse_engine_config(node_options | {"dp_size": 3})
    executor = DataParallelExecutor(config, read_model_info(config))
    executor.generated_token_counts = [1, 2, 3]
    executor._statuses = dict.fromkeys(range(3), Mock())
    command = SaveDraft(path="draft")
    executor.execute_command(command)
    worker_pool.send_command.assert_called_once_with(command, [1])


def test_missing_node_times_out(node_options):
    with pytest.raises(RankError, match=rf"nodes \[1\] did not join .* on {NODE_0_HOST}$"):
        Engine(**node_options | {"watchdog_timeout": 1})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"node_rank": 2}, "node_rank=2 must be less than nnodes=2"),
        ({"nnodes": 3}, "nnodes=3 must divide tp_size"),
        ({"dist_init_addr": None}, "needs placement 'workers' and dist_init_addr"),
        ({"placement": "trainer"}, "needs placement 'workers' and dist_init_addr"),
        ({"dist_init_addr": NODE_0_HOST}, "must be HOST:PORT"),
        ({"gpu_ids": [0, 1]}, "each of the 1 ranks of this node"),
    ],
)
def test_invalid_node_options_raise(node_options, options, message):
    with pytest.raises(ValueError, match=message):
        Engine(**node_options | options)


def test_wildcard_address_short_key_and_model_in_memory_raise(monkeypatch, node_options, policy):
    config = parse_engine_config(node_options | {"dist_init_addr": "0.0.0.0:1"})
    with pytest.raises(ValueError, match="not the wildcard address"):
        node_protocol.resolve_init_address(config)
    with pytest.raises(ValueError, match="a checkpoint that every node can read"):
        Engine(**node_options | {"model_path": policy})
    monkeypatch.setenv(NODE_KEY_VARIABLE, "short")
    with pytest.raises(ValueError, match=f"needs {NODE_KEY_VARIABLE}"):
        Engine(**node_options)
