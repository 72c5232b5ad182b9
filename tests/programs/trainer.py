"""Four trainer ranks under torchrun, which run two replicas of two ranks each.

The last check kills ranks 1 and 3. Ranks 0 and 2 then each write a file to report success.
"""

import asyncio
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard

from rollout import Engine, RankError
from tests.utils import weight_transports
from tests.utils.adapters import make_lora_adapter
from tests.utils.assertions import GREEDY, assert_close, assert_matches, get_responses
from tests.utils.models import (
    HIDDEN_SIZE,
    NORM,
    SMALL_ENGINE_OPTIONS,
    make_random_prompts,
    make_tiny_model,
)
from tests.utils.parity import assert_same_seeded_samples
from tests.utils.stepping import get_core

WORLD_SIZE = 4
TP_SIZE = 2

checkpoint, output_directory = sys.argv[1:]
dist.init_process_group("gloo")
rank = dist.get_rank()
is_second_rank = rank % TP_SIZE == 1  # Of its replica.
prompts = make_random_prompts(*range(5, 15 + 10 * rank, 10), seed=rank)


def start_engine(**options):
    return Engine(checkpoint, **(SMALL_ENGINE_OPTIONS | options), placement="trainer")


def gather_from_all_ranks(value):
    values = [None] * WORLD_SIZE
    dist.all_gather_object(values, value)
    return values


def check_seeded_samples_match_a_local_engine(engine):
    with Engine(checkpoint, **SMALL_ENGINE_OPTIONS) as local_engine:
        assert_same_seeded_samples(
            engine, local_engine, prompts, max_new_tokens=12, sampling_seed=3
        )
    local_prompts = prompts if is_second_rank else []
    assert len(engine.generate(input_ids=local_prompts)) == len(local_prompts)


def check_async_calls_pair_up_whenever_they_arrive(engine):
    long_sample_count = 8

    async def generate_pause_and_cancel():
        long_params = {"max_new_tokens": 400, "ignore_eos": True, "n": long_sample_count}
        long_prompts = [] if is_second_rank else [[1]]
        long_task = asyncio.create_task(engine.async_generate(None, long_params, long_prompts))
        await asyncio.sleep(0.2 if is_second_rank else 0)
        results = await engine.async_generate(None, GREEDY | {"max_new_tokens": 5}, prompts)
        await asyncio.to_thread(engine.pause_generation, "retract")
        long_task.cancel()
        await asyncio.to_thread(engine.continue_generation)
        return [result["output_ids"] for result in results]

    responses = asyncio.run(generate_pause_and_cancel())
    expected = assert_matches(engine, make_tiny_model(), prompts, max_new_tokens=5)
    assert responses == get_responses(expected)

    per_prompt_params = [{"max_new_tokens": 2 + 9 * rank}, {"max_new_tokens": 400}]
    batch = engine.rollout([[1], [2]], per_prompt_params, enough=1, ignore_eos=True)
    assert len(batch.unfinished) == 1
    assert engine.load().running == 0
    assert engine.load().aborted == (1 if is_second_rank else 1 + long_sample_count)


def check_unseeded_samples_differ_between_ranks(engine):
    with start_engine() as single_rank_engine:
        for tested_engine in (engine, single_rank_engine):
            batch = tested_engine.rollout([1], max_new_tokens=12, ignore_eos=True)
            [response] = get_responses(batch)
            assert len(set(gather_from_all_ranks(tuple(response)))) == WORLD_SIZE


def check_ranks_use_the_smallest_kv_cache():
    with start_engine(tp_size=WORLD_SIZE, max_total_tokens=64 << rank) as engine:
        assert engine.context_length == 64
        assert_matches(engine, make_tiny_model(), prompts)


def check_each_transport_updates_the_weights(engine):
    transports = list(weight_transports.WEIGHT_TRANSPORTS)
    transports.remove(weight_transports.send_by_broadcast)  # It needs one group for all ranks.
    for seed, send_weights in enumerate(transports, start=1):
        with engine.awake():
            model = make_tiny_model(seed=seed)
            send_weights(engine, model, TP_SIZE, Path(output_directory, str(rank)))
            assert_matches(engine, model, prompts)
            engine.release_memory_occupation()


def check_fsdp_policy_and_adapter_update_the_weights(engine):
    policy = make_tiny_model(seed=9)
    for module in (*policy.model.layers, policy):
        fully_shard(module, mesh=dist.init_device_mesh("cpu", (WORLD_SIZE,)))
    with engine.awake(policy, verify=True):
        _, adapter, merged = make_lora_adapter(make_tiny_model(seed=9), 0, ["k_proj", "down_proj"])
        engine.update_weights_from_adapter(*adapter)
        assert_matches(engine, merged, prompts)


def check_engine_starts_from_an_fsdp_model():
    policy = make_tiny_model(seed=11)
    fully_shard(policy, mesh=dist.init_device_mesh("cpu", (WORLD_SIZE,)))
    options = SMALL_ENGINE_OPTIONS | {"placement": "trainer", "tp_size": TP_SIZE}
    with Engine(policy, tokenizer_path=checkpoint, **options) as engine:
        batch = assert_matches(engine, make_tiny_model(seed=11), prompts)
        assert batch.weight_version == "0"
        assert_close(asyncio.run(engine.async_score(batch)).logprobs, batch.logprobs)


def check_one_broadcast_updates_both_replicas(engine):
    """Rank 0 is also the broadcasting trainer, in a second thread."""
    model = make_tiny_model(seed=10)
    group_size = 1 + WORLD_SIZE
    store = weight_transports.make_loopback_store(group_size) if rank == 0 else None
    port = gather_from_all_ranks(store.port if rank == 0 else None)[0]
    with engine.awake(), ThreadPoolExecutor(1) as pool:
        if rank == 0:
            group_future = pool.submit(weight_transports.join_as_trainer, store, "gloo", group_size)
        engine.init_weights_update_group(
            "127.0.0.1",
            port,
            rank_offset=1 + rank - rank % TP_SIZE,
            world_size=group_size,
            group_name=weight_transports.GROUP_NAME,
            backend="gloo",
        )
        if rank == 0:
            weight_transports.broadcast_weights(engine, group_future.result(), model.state_dict())
        else:
            weight_transports.receive_weights(engine, model.state_dict())
        assert_matches(engine, model, prompts)
        dist.barrier()


def check_error_on_one_rank_raises_on_both(engine):
    def raise_out_of_memory(tags):
        raise torch.OutOfMemoryError("injected error")

    memory_manager = get_core(engine)._memory
    with pytest.MonkeyPatch.context() as patch, pytest.raises(torch.OutOfMemoryError):
        if is_second_rank:
            patch.setattr(memory_manager, "check_free_memory", raise_out_of_memory)
        engine.resume_memory_occupation()
    assert memory_manager.get_released_tags(["weights", "kv_cache"]) == ["weights", "kv_cache"]

    policy = {} if is_second_rank else make_tiny_model()
    with pytest.raises(ValueError, match="no weights"), engine.awake(policy):
        pass

    with engine.awake(make_tiny_model()):
        with pytest.raises(ValueError, match="token id -1"):
            engine.rollout([-1 if is_second_rank else 0])
        assert_matches(engine, make_tiny_model(), prompts)
        norm_weight = torch.ones(1 if is_second_rank else HIDDEN_SIZE)
        with pytest.raises(ValueError, match="shape"):
            engine.update_weights_from_tensor({NORM: norm_weight})
        with pytest.raises(RuntimeError, match="missing"):
            engine.rollout([1])


def check_dead_or_hung_rank_is_named_in_the_error():
    """Rank 1 exits at its first step, and rank 3 hangs for longer than the timeout."""

    def exit_instead_of_stepping():
        time.sleep(10 if rank == 3 else 0)
        os._exit(0)

    engine = start_engine(tp_size=TP_SIZE)
    core = get_core(engine)
    # A watchdog_timeout this short could expire while a loaded machine starts the engine.
    core.tp_group.timeout_seconds = 3
    core.tp_group.communicator.timeout_seconds = 3
    dist.barrier()
    if is_second_rank:
        core.step = exit_instead_of_stepping
    start_time = time.monotonic()
    for _ in range(2):
        with pytest.raises(RankError, match=f"rank {rank + 1} "):
            engine.rollout(prompts)
    assert time.monotonic() - start_time < (2 if rank == 0 else 8)
    engine.shutdown()


def main():
    engine = start_engine(tp_size=TP_SIZE, dp_size=2, watchdog_timeout=60)
    check_seeded_samples_match_a_local_engine(engine)
    check_async_calls_pair_up_whenever_they_arrive(engine)
    check_unseeded_samples_differ_between_ranks(engine)
    check_ranks_use_the_smallest_kv_cache()
    check_each_transport_updates_the_weights(engine)
    check_fsdp_policy_and_adapter_update_the_weights(engine)
    check_engine_starts_from_an_fsdp_model()
    check_one_broadcast_updates_both_replicas(engine)
    check_error_on_one_rank_raises_on_both(engine)
    check_dead_or_hung_rank_is_named_in_the_error()
    Path(output_directory, f"passed {rank}").touch()
    os._exit(0)  # The default process group has lost members, so it cannot be destroyed normally.


main()
