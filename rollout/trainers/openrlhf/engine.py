"""The vLLM classes that OpenRLHF's rollout actor uses, implemented on the engine."""

import asyncio
from collections.abc import AsyncIterator, Callable
from types import SimpleNamespace
from typing import Any, NamedTuple, Self

import torch

from rollout import Engine
from rollout.trainers.openrlhf.placement import allow_nccl_across_nodes, get_bundle_gpu_ids
from rollout.trainers.openrlhf.settings import OPENRLHF, LaunchSettings
from rollout.trainers.openrlhf.weights import WeightReceiver
from rollout.trainers.vllm_sampling import convert_sampling_params
from rollout.vllm_sampling import choose_logprob_kind

# The engine option for each of vLLM's engine arguments.
ENGINE_OPTION_NAMES = {
    "model": "model_path",
    "tensor_parallel_size": "tp_size",
    "seed": "random_seed",
    "max_model_len": "context_length",
    "dtype": "dtype",
    "trust_remote_code": "trust_remote_code",
    "gpu_memory_utilization": "mem_fraction_static",
    # OpenRLHF also wakes the engine without sending weights.
    "enable_sleep_mode": "enable_weights_cpu_backup",
}
IGNORED_ARGUMENTS = ("enforce_eager", "enable_prefix_caching")  # set by users, so they are logged
INTERNAL_ARGUMENTS = (
    "worker_extension_cls",
    "distributed_executor_backend",
    "max_logprobs",
    "limit_mm_per_prompt",  # vLLM sizes its memory by it
)


class SamplingParams(SimpleNamespace):
    """Agents read and set these as attributes. The defaults are vLLM's."""

    def __init__(self, **params: Any) -> None:
        defaults: dict[str, Any] = {
            "temperature": 1.0,
            "top_p": 1.0,
            "top_k": 0,
            "max_tokens": 16,
            "min_tokens": 0,
            "logprobs": None,
            "stop": [],
            "stop_token_ids": [],
        }
        super().__init__(**defaults | params)


class Logprob(NamedTuple):
    logprob: float


class CompletionOutput(NamedTuple):
    token_ids: list[int]
    text: str
    finish_reason: str
    logprobs: list[dict[int, Logprob]] | None  # each dict has only the sampled token


class RequestOutput(NamedTuple):
    request_id: str
    prompt_token_ids: list[int]
    outputs: list[CompletionOutput]


class AsyncLLMEngine:
    """The methods of vLLM's class of this name that OpenRLHF calls."""

    def __init__(self, engine: Engine, gpu_ids: list[int]) -> None:
        self.engine = engine
        self.output_processor = SimpleNamespace(
            get_num_unfinished_requests=self._count_unfinished_requests
        )
        self._weight_receiver = WeightReceiver(engine, gpu_ids)
        self._released_tags: set[str] = set()

    @classmethod
    def from_engine_args(cls, engine_args: SimpleNamespace) -> Self:
        options = _convert_engine_args(engine_args)
        if options["tp_size"] > 1:
            options["gpu_ids"] = get_bundle_gpu_ids()
            allow_nccl_across_nodes()
        options |= LaunchSettings.from_environment().engine_options
        # Without tensor parallelism, Ray makes only this actor's GPU visible.
        return cls(Engine(**options), gpu_ids=options.get("gpu_ids", [0]))

    async def generate(
        self, prompt: dict[str, Any], sampling_params: SamplingParams, request_id: str
    ) -> AsyncIterator[RequestOutput]:
        """Yield only the finished sample, since OpenRLHF discards intermediate outputs."""
        media = prompt.get("multi_modal_data", {})
        for modality in media.keys() - {"image"}:
            OPENRLHF.raise_unsupported("multi_modal_data", modality)
        vllm_params = dict(vars(sampling_params))
        return_logprob = vllm_params.pop("logprobs") is not None
        engine_params = convert_sampling_params(vllm_params, OPENRLHF)
        result = await self.engine.async_generate(
            input_ids=prompt["prompt_token_ids"],
            image_data=media.get("image"),
            sampling_params=engine_params,
            return_logprob=return_logprob,
            logprobs=choose_logprob_kind(engine_params) if return_logprob else "temperature",
            rid=request_id,
        )

        meta_info = result["meta_info"]
        finish_reason = meta_info["finish_reason"]
        # OpenRLHF would train on an aborted sample as if it were complete.
        if finish_reason["type"] == "abort":
            raise RuntimeError(f"request {request_id} failed: {finish_reason.get('message')}")
        logprobs = None
        if return_logprob:
            logprobs = [
                {token_id: Logprob(logprob)}
                for logprob, token_id, _ in meta_info["output_token_logprobs"]
            ]
        completion = CompletionOutput(
            token_ids=result["output_ids"],
            text=result["text"],
            finish_reason=finish_reason["type"],
            logprobs=logprobs,
        )
        yield RequestOutput(
            request_id=request_id, prompt_token_ids=prompt["prompt_token_ids"], outputs=[completion]
        )

    async def collective_rpc(self, method: str, args: tuple[Any, ...] = ()) -> None:
        handlers: dict[str, Callable[..., None]] = {
            "init_process_group": self._weight_receiver.init_process_group,
            "update_weight": self._weight_receiver.update_weight,
            "update_weight_cuda_ipc": self._weight_receiver.update_weight_cuda_ipc,
        }
        if method not in handlers:
            OPENRLHF.raise_unsupported(
                "collective_rpc", method, f"the adapter was tested with {OPENRLHF.tested_version}"
            )
        await asyncio.to_thread(handlers[method], *args)

    async def reset_prefix_cache(self) -> None:
        """Do nothing: OpenRLHF calls this only with a weight update, which resets the cache."""

    async def pause_generation(self, mode: str) -> None:
        """Running requests keep their tokens. On resuming, the new weights recompute their KV."""
        if mode != "keep":
            OPENRLHF.raise_unsupported("pause_generation mode", mode)
        await asyncio.to_thread(self.engine.pause_generation, "retract")

    async def resume_generation(self) -> None:
        """OpenRLHF also calls this after its side of a weight update has failed."""
        await asyncio.to_thread(self._weight_receiver.abort_unfinished_update)
        await asyncio.to_thread(self.engine.continue_generation)

    async def is_sleeping(self) -> bool:
        return bool(self._released_tags)

    async def sleep(self, level: int = 1) -> None:
        await asyncio.to_thread(self._weight_receiver.abort_unfinished_update)
        await asyncio.to_thread(self.engine.release_memory_occupation)
        # The trainer is another process, and cannot use memory that torch caches in this one.
        torch.cuda.empty_cache()
        self._released_tags = {"weights", "kv_cache"}

    async def wake_up(self, tags: list[str] | None = None) -> None:
        await asyncio.to_thread(self._weight_receiver.abort_unfinished_update)
        await asyncio.to_thread(self.engine.resume_memory_occupation, tags)
        self._released_tags = self._released_tags.difference(tags) if tags else set()

    def _count_unfinished_requests(self) -> int:
        load = self.engine.load()
        return load.running + load.waiting


def _convert_engine_args(engine_args: SimpleNamespace) -> dict[str, Any]:
    options: dict[str, Any] = {"device": "cuda"}
    for name, value in vars(engine_args).items():
        is_default_logprobs_mode = name == "logprobs_mode" and value == "processed_logprobs"
        if name in ENGINE_OPTION_NAMES:
            options[ENGINE_OPTION_NAMES[name]] = value
        elif name in IGNORED_ARGUMENTS:
            OPENRLHF.warn_ignored_settings({name: value})
        elif name not in INTERNAL_ARGUMENTS and not is_default_logprobs_mode:
            OPENRLHF.raise_unsupported(name, value)
    return options
