"""Finds the GPUs that OpenRLHF reserved for a tensor-parallel engine."""

import os

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from rollout.trainers.openrlhf.settings import OPENRLHF


def get_bundle_gpu_ids() -> list[int]:
    """Return the GPU of each placement group bundle of this engine.

    Ray reveals a bundle's GPU only to a task that runs in that bundle.
    """
    placement_group = ray.util.get_current_placement_group()
    gpu_fraction = float(os.environ["VLLM_RAY_PER_WORKER_GPUS"])
    bundle_indices = os.environ["VLLM_RAY_BUNDLE_INDICES"].split(",")

    # A local function is pickled by value, so the task does not import the engine.
    @ray.remote(max_calls=1, num_cpus=0, num_gpus=gpu_fraction)
    def get_location() -> tuple[str, int]:
        return ray.get_runtime_context().get_node_id(), int(ray.get_gpu_ids()[0])

    tasks = []
    for bundle_index in bundle_indices:
        strategy = PlacementGroupSchedulingStrategy(placement_group, int(bundle_index))
        tasks.append(get_location.options(scheduling_strategy=strategy).remote())
    locations = ray.get(tasks)

    local_node_id = ray.get_runtime_context().get_node_id()
    if any(node_id != local_node_id for node_id, _ in locations):
        OPENRLHF.raise_unsupported(
            "--vllm.tensor_parallel_size",
            len(bundle_indices),
            "all GPUs of one engine must be on one node",
        )
    return [gpu_id for _, gpu_id in locations]


def allow_nccl_across_nodes() -> None:
    """The engine's workers default to the loopback interface, which other nodes cannot reach."""
    if len(ray.nodes()) > 1:
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "^lo,docker")
