"""Times a workload as one Python call, and as verl's one call per sample to a replica.

python -m benchmarks.through_verl
"""

import argparse
import asyncio
from pathlib import Path
from typing import Any

from benchmarks.engines import DEVICE, BenchmarkModel, start_engine
from benchmarks.local_ray import keep_ray_local
from benchmarks.throughput import EngineClient, measure_best_seconds
from benchmarks.workloads import FORCED_WORKLOADS, SHAPE_DIRECTORY, ForcedWorkload, TokenIds
from rollout.cli.flags import parse_positive_int
from rollout.trainers.verl import BACKEND_NAME

MEMORY_FRACTION = 0.4  # for each of the two engines


class VerlClient:
    """Generates on a standalone replica, which has the same server and adapter as a hybrid one."""

    def __init__(self, model_directory: Path, max_running_requests: int) -> None:
        # verl imports Ray, which must happen after `keep_ray_local`.
        from verl.workers.config import HFModelConfig, RolloutConfig
        from verl.workers.rollout.replica import get_rollout_replica_class

        config = RolloutConfig(
            name=BACKEND_NAME,
            tensor_model_parallel_size=1,
            gpu_memory_utilization=MEMORY_FRACTION,
            max_num_seqs=max_running_requests,
            engine_kwargs={BACKEND_NAME: {"load_format": "dummy"}},
        )
        model_config = HFModelConfig(path=str(model_directory), load_tokenizer=False)
        replica_class = get_rollout_replica_class(BACKEND_NAME)
        self._replica = replica_class(0, config, model_config, gpus_per_node=1)
        asyncio.run(self._replica.init_standalone())

    def __call__(
        self, prompts: list[TokenIds], max_new_tokens: list[int], ignore_eos: bool
    ) -> list[TokenIds]:
        async def generate_sample(index: int) -> TokenIds:
            sampling_params = {
                "temperature": 1.0,
                "logprobs": True,
                "max_tokens": max_new_tokens[index],
                "ignore_eos": ignore_eos,
            }
            output = await self._replica.server_handle.generate.remote(
                request_id=str(index),
                prompt_ids=prompts[index],
                sampling_params=sampling_params,
                image_data=None,
                video_data=None,
            )
            return output.token_ids

        async def generate_all_samples() -> list[TokenIds]:
            return await asyncio.gather(*map(generate_sample, range(len(prompts))))

        return asyncio.run(generate_all_samples())

    def flush_cache(self) -> None:
        asyncio.run(self._replica.clear_kv_cache())


def measure_time_ratio(workload: ForcedWorkload, model_directory: Path, repeat_count: int) -> float:
    """Return the time through verl divided by the time of a direct call. Ray must be running."""
    sample_count = workload.prompt_count * workload.group_size
    verl_client = VerlClient(model_directory, max_running_requests=sample_count)
    engine_options: dict[str, Any] = {"max_running_requests": sample_count}
    if DEVICE == "cuda":
        engine_options["mem_fraction_static"] = MEMORY_FRACTION
    model = BenchmarkModel(path=str(model_directory), random_weights=True)
    with start_engine(model, engine_options) as engine:
        direct_client = EngineClient(engine=engine, interface="generate", sampling={})
        direct_seconds = measure_best_seconds(
            "Python", workload, direct_client, engine, repeat_count
        )
    verl_seconds = measure_best_seconds("verl", workload, verl_client, verl_client, repeat_count)
    return verl_seconds / direct_seconds


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.through_verl", description=__doc__.splitlines()[0]
    )
    parser.add_argument(
        "name",
        nargs="?",
        choices=FORCED_WORKLOADS,
        default="short-1.5b",
        help="the workload (default: short-1.5b)",
    )
    parser.add_argument(
        "--repeats",
        type=parse_positive_int,
        default=2,
        help="number of timed runs, of which the fastest counts (default: 2)",
    )
    args = parser.parse_args()
    workload = FORCED_WORKLOADS[args.name]

    keep_ray_local()
    import ray

    ray.init()
    model_directory = SHAPE_DIRECTORY / workload.shape
    time_ratio = measure_time_ratio(workload, model_directory, args.repeats)
    print(f"{args.name} takes {time_ratio - 1:+.1%} longer through verl")


if __name__ == "__main__":
    main()
