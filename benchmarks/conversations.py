"""Runs a forced workload as asynchronous conversations that do not wait for each other."""

import asyncio
import time

from benchmarks.roofline import record_turns
from benchmarks.throughput import EngineClient
from benchmarks.workloads import ForcedWorkload, Timing


def run_conversations(workload: ForcedWorkload, client: EngineClient, seed: int) -> Timing:
    """The prompts, response lengths and tool outputs are those of `workload.run`."""
    turns = record_turns(workload, seed)

    async def run_conversation(index: int) -> int:
        history: list[int] = []
        token_count = 0
        for turn in turns:
            history = history + turn.prompts[index][len(history) :]
            params = client.make_sampling_params(turn.response_lengths[index], ignore_eos=True)
            result = await client.engine.async_generate(
                input_ids=history, sampling_params=params, return_logprob=True
            )
            history = history + result["output_ids"]
            token_count += len(result["output_ids"])
        return token_count

    async def run_all() -> int:
        return sum(await asyncio.gather(*map(run_conversation, range(len(turns[0].prompts)))))

    start_time = time.perf_counter()
    token_count = asyncio.run(run_all())
    return Timing(token_count=token_count, seconds=time.perf_counter() - start_time)
