"""One of two trainer ranks on one GPU, with the all-reduce that is fused into the norm kernel.

Rank 1 kills itself in the last step, and rank 0 exits normally.
"""

import os
import signal
import sys
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist

from rollout import Engine, RankError
from rollout.engine.model_runner.all_reduce_selection import AllReduceTrial
from tests.utils.assertions import compute_response_logprobs, get_responses, get_samples
from tests.utils.models import SMALL_ENGINE_OPTIONS, make_random_prompts, make_tiny_model
from tests.utils.stepping import get_core

OPTIONS = SMALL_ENGINE_OPTIONS | {
    "device": "cuda",
    "dtype": "bfloat16",
    "placement": "trainer",
    "tp_size": 2,
    "watchdog_timeout": 90,
    "speculative_algorithm": None,
}
SAMPLING = {"n": 4, "max_new_tokens": 16, "ignore_eos": True, "sampling_seed": 1}
# The mean errors of two equally precise paths differ by chance, over 256 logprobs.
MAX_ERROR_RATIO = 1.25
SHORT_TIMEOUT_SECONDS = 3


def compute_mean_error(engine, batch, model):
    """Return the mean distance of the logprobs from those of `model`, in fp32 on the CPU."""
    errors = [
        compute_response_logprobs(model, prompt, response, engine.vocab_limit)
        - torch.tensor(logprobs)
        for prompt, response, logprobs in get_samples(batch)
    ]
    return torch.cat(errors).abs().mean().item()


def main(checkpoint, store_path, rank):
    dist.init_process_group("gloo", f"file://{store_path}", rank=rank, world_size=2)
    model = make_tiny_model()
    prompts = make_random_prompts(5, 20, 40, 70, seed=rank)
    with Engine(checkpoint, **OPTIONS, disable_custom_all_reduce=True) as engine:
        assert get_core(engine).tp_group.communicator.fused_all_reduce is None
        nccl_error = compute_mean_error(engine, engine.rollout(prompts, **SAMPLING), model)

    # The processes take turns on the GPU, so the timing runs but must not decide.
    find_max_token_count = AllReduceTrial.find_max_token_count
    with patch.object(
        AllReduceTrial,
        "find_max_token_count",
        lambda trial, peers: max(find_max_token_count(trial, peers), 512),
    ):
        engine = Engine(checkpoint, **OPTIONS)
    communicator = get_core(engine).tp_group.communicator
    counters = communicator.fused_all_reduce.peers.local_counters
    batches = []
    for _ in range(2):  # The second rollout only replays graphs.
        previous_count = counters[0, rank].item()
        engine.release_memory_occupation()
        with engine.awake(model):
            batches.append(engine.rollout(prompts, **SAMPLING))
        assert counters[0, rank].item() > previous_count
    assert get_responses(batches[0]) == get_responses(batches[1])
    fused_error = compute_mean_error(engine, batches[1], model)
    assert fused_error <= MAX_ERROR_RATIO * nccl_error, (fused_error, nccl_error)

    # Rank 0 is then past the step's first NCCL collective, and waits inside the norm kernel.
    def kill_process(_token_count):
        torch.cuda.synchronize()
        os.kill(os.getpid(), signal.SIGKILL)

    with pytest.raises(RankError, match=r"^rank 1 "), engine.awake(model):
        communicator.timeout_seconds = SHORT_TIMEOUT_SECONDS
        if rank == 1:
            communicator.get_peer_buffers = kill_process
        engine.rollout(make_random_prompts(200), max_new_tokens=2)  # a new shape, so no replay
    torch.cuda.synchronize()  # No kernel is still waiting, and the context is intact.
    engine.shutdown()


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], int(sys.argv[3]))
