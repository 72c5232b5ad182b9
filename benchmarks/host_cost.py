"""Measures the CPU time of scheduling, rank synchronization and data-parallel dispatch.

Run it as `python -m benchmarks.host_cost`. It needs no GPU.
"""

import asyncio
import json
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np
import torch.distributed as dist

from rollout import Engine
from rollout.engine.distributed.rank_group import RankGroup
from rollout.engine.request import OutputOptions, Request, Sample, SamplingParams
from rollout.engine.resolved_config import TOKEN_RING_SIZE, ResolvedConfig
from rollout.engine.scheduler.output import DecodeBatch, RequestStateSnapshot, StepOutput
from rollout.engine.scheduler.scheduler import Scheduler
from rollout.engine.scheduler.stop_checker import StopChecker
from rollout.executor import data_parallel, worker_pool
from rollout.executor.serialization import decode_message
from rollout.kernels.tables import RequestStatus
from rollout.kernels.tuning import H100_PROFILE
from rollout.weight_sync import create_process_group

GROUP_SIZE = 8
VOCAB_SIZE = 1000
TIMEOUT_SECONDS = 60
TINY_MODEL_CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "vocab_size": VOCAB_SIZE,
    "max_position_embeddings": 8192,
}
H100_CONFIG = ResolvedConfig(
    max_running_requests=1024,
    max_prefill_tokens=8192,
    max_decode_tokens=1024,
    context_length=4096,
    page_count=100_000,
    page_size=16,
    device_profile=H100_PROFILE,
    use_cuda_graphs=True,
    multi_step_token_budget=0,
    decode_tile_tokens=10,
    prefill_tile_tokens=10,
    parallel_row_item_count=198,
    parallel_prefix_item_count=132,
)
RNG = np.random.default_rng(0)

GenerateFunction = Callable[[list[list[int]], dict[str, Any]], object]


class CallCost(NamedTuple):
    cpu_seconds: float  # In the parent process.
    reply_count: int  # Messages from the workers.


def make_samples(sample_count: int, prompt_length: int = 500) -> list[Sample]:
    shape = (sample_count // GROUP_SIZE, prompt_length)
    prompts = RNG.integers(VOCAB_SIZE, size=shape, dtype=np.int32)
    samples = []
    for index in range(sample_count):
        request = Request(
            request_id=index,
            prompt_token_ids=prompts[index // GROUP_SIZE],
            sampling_params=SamplingParams(),
            output_options=OutputOptions(),
            seed=index,
            max_length=H100_CONFIG.context_length,
            stop_token_ids=(),
        )
        samples.append(Sample(request=request, token_ids=request.prompt_token_ids))
    return samples


def measure_scheduler_seconds(row_count: int, batch_count: int = 1000) -> float:
    """Return the time to schedule one decode step and process its output, without a device."""
    scheduler = Scheduler(H100_CONFIG, StopChecker(None, VOCAB_SIZE))
    scheduler.add_samples(make_samples(row_count))
    max_row_count = H100_CONFIG.max_running_requests
    state = RequestStateSnapshot(
        status=np.full(max_row_count, RequestStatus.RUNNING, np.int32),
        length=np.zeros(max_row_count, np.int32),
        step_count=np.zeros(max_row_count, np.int32),
        recent_token_ids=np.zeros((max_row_count, TOKEN_RING_SIZE), np.int32),
        recent_logprobs=np.zeros((max_row_count, TOKEN_RING_SIZE), np.float32),
    )
    durations: list[float] = []
    while len(durations) < batch_count:
        state.length += 1
        start = time.process_time()
        batch = scheduler.schedule()
        assert batch is not None
        scheduler.update_from_output(batch, StepOutput(device_seconds=0.0, request_state=state))
        scheduler.collect_stream_updates()
        if isinstance(batch, DecodeBatch):
            durations.append(time.process_time() - start)
        else:
            state.length -= 1  # A prefill adds no token.
            for new_request in batch.new_requests:
                state.length[new_request.row] = new_request.length
    return float(np.mean(durations))


def measure_all_gather_seconds(rank_count: int, call_count: int = 5) -> float:
    """Return one rank's time for one control message all-gather. Each rank is a thread."""
    store = dist.HashStore()

    def join_group(rank: int) -> RankGroup:
        return RankGroup(
            ranks=range(rank_count),
            rank_in_group=rank,
            control_group=create_process_group(store, "gloo", rank, rank_count, TIMEOUT_SECONDS),
            timeout_seconds=TIMEOUT_SECONDS,
        )

    def run_all_gathers(rank_group: RankGroup) -> None:
        for _ in range(call_count):
            rank_group.all_gather_object("steps", 0.0, float, reset_timeout=True)

    durations = []
    with ThreadPoolExecutor(rank_count) as executor:
        rank_groups = list(executor.map(join_group, range(rank_count)))
        for _ in range(100):
            start = time.process_time()
            list(executor.map(run_all_gathers, rank_groups))
            durations.append(time.process_time() - start)
    # The minimum, because gloo spins while it waits for a descheduled thread.
    return min(durations) / rank_count / call_count


def measure_call(
    generate: GenerateFunction, sample_count: int, prompt_length: int, output_length: int
) -> CallCost:
    """Time one call in which each sample is passed as a separate prompt."""
    distinct_prompts = RNG.integers(VOCAB_SIZE, size=(sample_count // GROUP_SIZE, prompt_length))
    prompts = distinct_prompts.repeat(GROUP_SIZE, axis=0).tolist()
    reply_count = 0

    def count_and_decode(*args: Any) -> Any:
        nonlocal reply_count
        reply_count += 1
        return decode_message(*args)

    with patch.object(worker_pool, "decode_message", count_and_decode):
        start = time.process_time()
        generate(prompts, {"max_new_tokens": output_length, "ignore_eos": True})
        return CallCost(cpu_seconds=time.process_time() - start, reply_count=reply_count)


def generate_batch(engine: Engine, prompts: list[list[int]], params: dict[str, Any]) -> None:
    engine.generate(input_ids=prompts, sampling_params=params, return_logprob=True)


def generate_concurrently(engine: Engine, prompts: list[list[int]], params: dict[str, Any]) -> None:
    async def gather_results() -> None:
        calls = [
            engine.async_generate(input_ids=prompt, sampling_params=params, return_logprob=True)
            for prompt in prompts
        ]
        await asyncio.gather(*calls)

    asyncio.run(gather_results())


def measure_parent_seconds(engine: Engine) -> dict[str, float]:
    """Return the parent process's time per worker reply, and its additional time per sample."""
    measure_call(engine.rollout, sample_count=16, prompt_length=100, output_length=16)  # Warm-up.
    cost = measure_call(engine.rollout, sample_count=16, prompt_length=100, output_length=1000)
    reply_seconds = cost.cpu_seconds / cost.reply_count
    results = {"worker reply": reply_seconds}
    functions: dict[str, GenerateFunction] = {
        "rollout": engine.rollout,
        "generate": partial(generate_batch, engine),
        "async_generate": partial(generate_concurrently, engine),
    }
    for name, function in functions.items():
        for sample_count, prompt_length in ((512, 100), (256, 4000)):
            cost = measure_call(function, sample_count, prompt_length, output_length=256)
            sample_seconds = (cost.cpu_seconds - cost.reply_count * reply_seconds) / sample_count
            results[f"{name}, {prompt_length} + 256 tokens"] = sample_seconds
    return results


def main() -> None:
    results = {}
    for row_count in (8, 64, 256, 1024):
        results[f"decode batch of {row_count} rows"] = measure_scheduler_seconds(row_count)
    for rank_count in (2, 4, 8):
        results[f"all-gather among {rank_count} ranks"] = measure_all_gather_seconds(rank_count)
    # CPU steps are slow. A longer wait avoids idle wake-ups, which a busy parent would not have.
    with (
        tempfile.TemporaryDirectory() as model_directory,
        patch.object(data_parallel, "STEP_WAIT_SECONDS", 0.1),
    ):
        Path(model_directory, "config.json").write_text(json.dumps(TINY_MODEL_CONFIG))
        with Engine(
            model_directory,
            load_format="dummy",
            device="cpu",
            skip_tokenizer_init=True,
            dp_size=2,
            max_running_requests=256,
            max_total_tokens=1 << 18,
        ) as engine:
            results |= measure_parent_seconds(engine)
    for name, seconds in results.items():
        print(f"{name:40}{seconds * 1e6:8.0f} µs")


if __name__ == "__main__":
    main()
