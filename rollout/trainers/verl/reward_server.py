"""The Ray actor that serves one of verl's reward models, which verl calls over HTTP."""

import asyncio
import threading
from ipaddress import ip_network
from typing import Any

import ray
from verl.experimental.reward_loop.reward_loop import RewardLoopWorker
from verl.utils.device import get_device_name

from rollout import Engine
from rollout.server.config import ServerConfig
from rollout.server.http_server import HttpServer, open_listening_socket, raise_open_file_limit
from rollout.trainers.verl.settings import build_engine_options, get_user_options


class RewardServer:
    """Owns an engine on the GPUs of one replica, for a classifier or for a generative judge.

    verl sends no API key, so the server admits the cluster's nodes, and has no route that changes
    the engine.
    """

    def __init__(self, config: Any, model_config: Any, replica_rank: int) -> None:
        host = ray.util.get_node_ip_address().strip("[]")
        node_addresses = {node["NodeManagerAddress"].strip("[]") for node in ray.nodes()}
        server_config = ServerConfig(
            served_model_name=model_config.path,
            host=host,
            allowed_clients=tuple(ip_network(address) for address in node_addresses),
            has_only_public_routes=True,
        )
        listening_socket = open_listening_socket(server_config, port=0)
        port = listening_socket.getsockname()[1]
        self._address = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"

        options = build_engine_options(config, model_config, replica_rank, get_device_name())
        options |= {
            "placement": None,
            "load_format": "auto",
            "skip_tokenizer_init": False,
            "enable_weights_cpu_backup": config.free_cache_engine,
        }
        self._engine = Engine(**options | get_user_options(config))
        self._releases_memory = config.free_cache_engine
        raise_open_file_limit()
        server = HttpServer(self._engine, server_config)
        threading.Thread(
            target=server.run, args=([listening_socket],), name="rollout-http", daemon=True
        ).start()

    async def get_address(self) -> str:
        return self._address

    async def sleep(self) -> None:
        if self._releases_memory:
            await asyncio.to_thread(self._engine.release_memory_occupation)

    async def wake_up(self) -> None:
        await asyncio.to_thread(self._engine.resume_memory_occupation)


class EngineRewardLoopWorker(RewardLoopWorker):
    """verl's own worker scores with a classifier only for the backends that it knows by name."""

    async def compute_score_disrm(self, data: Any) -> dict[str, float]:
        body = {"input": await self._preprocess_reward_inputs(data), "use_activation": False}
        response = await self._post_request(body, "classify")
        return {"reward_score": response["data"][0]["probs"][-1]}
