"""Creates an engine's rank groups, on process groups that are separate from the trainer's."""

import os
from collections.abc import Sequence

import torch
import torch.distributed as dist

from rollout.engine.config import EngineConfig
from rollout.engine.distributed.communicator import Communicator, OrderedCommunicator
from rollout.engine.distributed.rank_group import RankGroup
from rollout.weight_sync import create_process_group


def create_tp_group(
    store: dist.Store,
    ranks: Sequence[int],
    rank_in_group: int,
    device: torch.device,
    config: EngineConfig,
    listen_address: str | None,
) -> RankGroup:
    """Connect the tensor-parallel `ranks` of one replica through `store`."""

    def create_member_group(store_prefix: str, backend: str) -> dist.ProcessGroup:
        # A blocking NCCL group has no watchdog that could kill the process. It is safe in a CUDA
        # graph because the communicator never waits for NCCL's work.
        return create_process_group(
            dist.PrefixStore(store_prefix, store),
            backend,
            rank_in_group,
            len(ranks),
            config.start_timeout_seconds,
            listen_address=listen_address,
            is_blocking=True,
        )

    is_cuda = device.type == "cuda"
    control_group = create_member_group("control", "gloo")
    step_group = create_member_group("step", "nccl" if is_cuda else "gloo")
    needs_ordered_sums = config.enable_deterministic_inference and len(ranks) > 2
    communicator_class = OrderedCommunicator if needs_ordered_sums else Communicator
    communicator = communicator_class(step_group, device, config.watchdog_timeout)
    if is_cuda:
        # NCCL would register the physical memory of each captured collective's tensors, which a
        # release frees. It reads this variable once, at the process's first captured collective.
        os.environ.setdefault("NCCL_GRAPH_REGISTER", "0")
        # NCCL allocates its buffers at first use, which must happen before the KV cache is sized.
        with torch.cuda.device(device):
            communicator.all_reduce(torch.zeros(1, device=device))
            parts, output = torch.zeros(2, len(ranks), device=device)
            communicator.all_to_all(output, parts)
            torch.cuda.current_stream().synchronize()
    return RankGroup(
        ranks=ranks,
        rank_in_group=rank_in_group,
        control_group=control_group,
        communicator=communicator,
        timeout_seconds=config.start_timeout_seconds,
    )


def create_world_group(
    store: dist.Store, rank: int, config: EngineConfig, listen_address: str
) -> RankGroup:
    """Connect the workers of all replicas. They exchange command errors, and nothing in a step."""
    control_group = create_process_group(
        dist.PrefixStore("world", store),
        "gloo",
        rank,
        config.rank_count,
        config.start_timeout_seconds,
        listen_address=listen_address,
    )
    return RankGroup(
        ranks=range(config.rank_count),
        rank_in_group=rank,
        control_group=control_group,
        timeout_seconds=config.watchdog_timeout,
    )
