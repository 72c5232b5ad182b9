"""One engine process of `benchmarks.multi_gpu`, which controls it over a pipe.

It may run in a baseline's own environment, so it imports only the engine that it starts. The
options are those of SGLang 0.5.23 and vLLM 0.36.
"""

import json
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any, Protocol

from benchmarks.workloads import ForcedWorkload, TokenIds


@dataclass(frozen=True, kw_only=True)
class ReplicaSettings:
    engine_name: str
    model_path: str
    tp_size: int
    dp_size: int  # The replicas inside this process's engine.
    process_index: int
    process_count: int
    max_running_requests: int  # of each replica
    context_length: int
    memory_fraction: float
    extra_options: dict[str, Any]


class EngineAdapter(Protocol):
    def generate_responses(self, prompts: list[TokenIds], lengths: list[int]) -> list[TokenIds]:
        """Sample exactly `lengths` tokens at temperature 1, with their logprobs."""

    def flush_cache(self) -> None: ...

    def shutdown(self) -> None: ...


class SGLangAdapter:
    """This engine also has SGLang's interface."""

    def __init__(self, engine: Any) -> None:
        self._engine = engine

    def generate_responses(self, prompts: list[TokenIds], lengths: list[int]) -> list[TokenIds]:
        params = [
            {"temperature": 1.0, "max_new_tokens": length, "ignore_eos": True} for length in lengths
        ]
        outputs = self._engine.generate(
            input_ids=prompts, sampling_params=params, return_logprob=True
        )
        return [output["output_ids"] for output in outputs]

    def flush_cache(self) -> None:
        self._engine.flush_cache()

    def shutdown(self) -> None:
        self._engine.shutdown()


class VllmAdapter:
    def __init__(self, settings: ReplicaSettings) -> None:
        import vllm

        options = {
            "model": settings.model_path,
            "dtype": "bfloat16",
            "load_format": "dummy",
            "skip_tokenizer_init": True,
            "tensor_parallel_size": settings.tp_size,
            "max_num_seqs": settings.max_running_requests,
            "max_cudagraph_capture_size": settings.max_running_requests,
            "max_model_len": settings.context_length,
            "gpu_memory_utilization": settings.memory_fraction,
            "enable_prefix_caching": True,
        }
        self._llm = vllm.LLM(**options | settings.extra_options)
        self._make_params = vllm.SamplingParams

    def generate_responses(self, prompts: list[TokenIds], lengths: list[int]) -> list[TokenIds]:
        params = [
            self._make_params(
                temperature=1.0,
                max_tokens=length,
                ignore_eos=True,
                logprobs=0,  # only the sampled token's
                flat_logprobs=True,
                detokenize=False,
            )
            for length in lengths
        ]
        inputs = [{"prompt_token_ids": prompt} for prompt in prompts]
        results = self._llm.generate(inputs, params, use_tqdm=False)
        return [list(result.outputs[0].token_ids) for result in results]

    def flush_cache(self) -> None:
        self._llm.reset_prefix_cache()

    def shutdown(self) -> None:
        del self._llm  # Its finalizer stops the workers.


def _make_sglang_options(settings: ReplicaSettings) -> dict[str, Any]:
    return {
        "model_path": settings.model_path,
        "dtype": "bfloat16",
        "load_format": "dummy",
        "skip_tokenizer_init": True,
        "tp_size": settings.tp_size,
        "max_running_requests": settings.max_running_requests,
        "context_length": settings.context_length,
        "mem_fraction_static": settings.memory_fraction,
    }


def start_sglang(settings: ReplicaSettings) -> EngineAdapter:
    import sglang

    options = _make_sglang_options(settings)
    options["cuda_graph_max_bs_decode"] = settings.max_running_requests
    return SGLangAdapter(sglang.Engine(**options | settings.extra_options))


def start_rollout(settings: ReplicaSettings) -> EngineAdapter:
    import rollout

    options = _make_sglang_options(settings)
    options["dp_size"] = settings.dp_size if settings.dp_size > 1 else None
    options["speculative_algorithm"] = None  # Random weights would accept almost any draft.
    return SGLangAdapter(rollout.Engine(**options | settings.extra_options))


# By the name of each engine's package.
ENGINE_STARTERS: dict[str, Callable[[ReplicaSettings], EngineAdapter]] = {
    "rollout": start_rollout,
    "sglang": start_sglang,
    "vllm": VllmAdapter,
}


def time_share(
    engine: EngineAdapter, workload: ForcedWorkload, settings: ReplicaSettings
) -> tuple[int, float]:
    """Run this process's groups of `workload`. Return the whole token count, and the seconds."""

    def generate(prompts: list[TokenIds], lengths: list[int], ignore_eos: bool) -> list[TokenIds]:
        indices = [
            index
            for index in range(len(prompts))
            if index // workload.group_size % settings.process_count == settings.process_index
        ]
        own_responses = engine.generate_responses(
            [prompts[index] for index in indices], [lengths[index] for index in indices]
        )
        responses = [[0] * length for length in lengths]  # for the other processes' samples
        for index, response in zip(indices, own_responses, strict=True):
            responses[index] = response
        return responses

    engine.flush_cache()
    return workload.run(generate)


def send_json(connection: Connection, value: Any) -> None:
    connection.send_bytes(json.dumps(value).encode())


def serve_workloads(connection: Connection) -> None:
    """Receive the settings, and then reply to each workload with its timing, until `None`."""
    settings = ReplicaSettings(**json.loads(connection.recv_bytes()))
    engine = ENGINE_STARTERS[settings.engine_name](settings)
    try:
        while (fields := json.loads(connection.recv_bytes())) is not None:
            send_json(connection, time_share(engine, ForcedWorkload(**fields), settings))
    finally:
        engine.shutdown()


if __name__ == "__main__":
    descriptor = int(sys.argv[1])
    os.set_inheritable(descriptor, False)  # The pipe must close when this process exits.
    serve_workloads(Connection(descriptor))
