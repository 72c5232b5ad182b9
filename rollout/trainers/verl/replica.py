"""The handle on one replica that verl's driver process holds."""

import asyncio
import uuid
from typing import Any

import ray
import verl
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy
from verl.plugin.platform import get_platform
from verl.utils.device import get_resource_name, get_visible_devices_keyword
from verl.workers.rollout.replica import RolloutReplica

from rollout.trainers.verl import BACKEND_NAME, VERL
from rollout.trainers.verl.server import ReplicaServer
from rollout.trainers.verl.worker_calls import connect_worker

# Queued requests count toward Ray's limit on an actor's concurrent calls. If they reached it, they
# would block the `resume_generation` call that they wait for.
MAX_CONCURRENT_CALLS = 1 << 30


class EngineReplica(RolloutReplica):
    """`tensor_model_parallel_size` workers that run one engine, and their server actor."""

    async def launch_servers(self) -> None:
        # Only the driver warns, so that a run logs one warning and not one per worker.
        VERL.warn_if_newer_version(verl.__version__)
        if self.is_reward_model:
            await self._launch_reward_server()
            return
        node_id = await self.workers[0].__ray_call__.remote(_get_node_id)
        server_class = ray.remote(ReplicaServer).options(
            num_cpus=0,
            max_concurrency=MAX_CONCURRENT_CALLS,
            enable_task_events=False,
            scheduling_strategy=NodeAffinitySchedulingStrategy(node_id, soft=False),
        )
        server = server_class.remote(self.config, self.workers)
        connections = [
            worker.__ray_call__.remote(connect_worker, server, self.rollout_mode)
            for worker in self.workers
        ]
        await asyncio.gather(*connections)
        self.servers = [server]
        self._server_handle = server
        # There is no HTTP server, and verl needs only a unique string.
        self._server_address = f"{BACKEND_NAME}:{uuid.uuid4().hex}"

    async def _launch_reward_server(self) -> None:
        """The workers only reserve the GPUs, on which the server actor starts its own engine."""
        # Imported here because the HTTP server's packages are an optional extra.
        from rollout.trainers.verl.reward_server import EngineRewardLoopWorker, RewardServer

        if self.nnodes > 1:
            VERL.raise_unsupported(
                "reward.reward_model.rollout.tensor_model_parallel_size",
                self.config.tensor_model_parallel_size,
                "a reward model's replica must fit on one node",
            )
        node_id = await self.workers[0].__ray_call__.remote(_get_node_id)
        gpu_ids = await asyncio.gather(
            *(worker.__ray_call__.remote(_get_gpu_id) for worker in self.workers)
        )
        # Otherwise Ray hides all GPUs from an actor that reserves none.
        environment = dict.fromkeys(get_platform().ray_noset_envvars(), "1")
        environment[get_visible_devices_keyword()] = ",".join(gpu_ids)
        server_class = ray.remote(RewardServer).options(
            num_cpus=0,
            runtime_env={"env_vars": environment},
            scheduling_strategy=NodeAffinitySchedulingStrategy(node_id, soft=False),
        )
        server = server_class.remote(self.config, self.model_config, self.replica_rank)
        self.servers = [server]
        self._server_handle = server
        self._server_address = await server.get_address.remote()
        # verl creates the workers of its reward loop after the replicas, from this name.
        reward_loop = VERL.resolve_name("verl.experimental.reward_loop.reward_loop")
        reward_loop.RewardLoopWorker = EngineRewardLoopWorker


def _get_gpu_id(_worker: Any) -> str:
    return str(ray.get_runtime_context().get_accelerator_ids()[get_resource_name()][0])


def _get_node_id(_worker: Any) -> str:
    return str(ray.get_runtime_context().get_node_id())
