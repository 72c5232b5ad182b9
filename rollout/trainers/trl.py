"""Replaces the vLLM backend of TRL's GRPO, RLOO and distillation trainers with the engine."""

import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

from torch import Tensor

from rollout import Engine
from rollout.engine.request import SamplingParams, parse_sampling_params
from rollout.trainers.support import TrainerCompatibility, logger
from rollout.trainers.vllm_sampling import convert_sampling_params
from rollout.vllm_sampling import choose_logprob_kind
from rollout.weight_sync.policy import iter_persistent_buffers

TRL = TrainerCompatibility("TRL", tested_version="1.21.1")
TRAINER_CLASS_NAMES = ("GRPOTrainer", "RLOOTrainer", "DistillationTrainer")
REQUIRED_TRAINER_ATTRIBUTES = (
    "use_vllm",
    "eos_token_ids",
    "_generate",
    "_metrics",
    "_tokenizer",
    "_is_vlm",
    "_tp_size",
    "_dist.is_zero3",
)
# Settings that only tune another backend, and their defaults. Not every trainer has all of them.
IGNORED_SETTINGS = {
    "vllm_model_impl": "vllm",
    "use_transformers_continuous_batching": False,
    "cache_implementation": None,
}


def attach(trainer: Any, **options: Any) -> Engine:
    """Make `trainer` generate on a new engine, which releases its memory between steps.

    `trainer` is a `GRPOTrainer`, `RLOOTrainer` or `DistillationTrainer` that was built with
    `use_vllm=False`. `options` are engine options, and override those derived from `trainer.args`.
    Every rank must make this call.
    """
    _check_trainer(trainer)
    _check_settings(trainer)
    args = trainer.args
    sampling_params = _build_sampling_params(args)
    # An invalid value raises here, before the engine starts.
    parsed_params = parse_sampling_params(sampling_params)
    return_sampling_mask = _needs_sampling_mask(trainer, parsed_params)
    if return_sampling_mask and parsed_params.top_k <= 0:
        logger.warning(
            "TRL pads every token's sampling mask to the largest in the batch, which top_p and "
            "min_p do not limit: if the trainer runs out of memory, also set top_k, such as 512"
        )

    engine_options = _build_engine_options(trainer) | options
    engine = _start_engine(trainer, engine_options)
    engine.release_memory_occupation()

    trainer.use_vllm = True
    trainer.vllm_generation = GenerationBackend(engine, sampling_params, return_sampling_mask)
    trainer._last_loaded_step = -1
    trainer._generate = partial(_generate_while_awake, trainer, engine, trainer._generate)
    # If this is above 1, TRL's tool loop makes the same number of calls on every rank.
    args.vllm_tensor_parallel_size = engine_options["tp_size"]
    return engine


class GenerationOutput(NamedTuple):
    """The tuple that `VLLMGeneration.generate` returns. Each list has one entry per prompt."""

    prompt_ids: list[list[int]]
    completion_ids: list[list[int]]
    logprobs: list[list[list[float]]]  # [prompt][token][0]
    logprob_token_ids: None  # no trainer reads these
    sampling_mask: list[list[list[int]]] | None  # the ids that each token was sampled from


class GenerationBackend:
    """Implements the part of TRL's `VLLMGeneration` that the trainers use."""

    def __init__(
        self, engine: Engine, sampling_params: dict[str, Any], return_sampling_mask: bool
    ) -> None:
        self._engine = engine
        self._sampling_params = sampling_params
        self._return_sampling_mask = return_sampling_mask
        # The trainer normalizes its logprobs over the sampling mask if it gets one.
        self._logprob_kind = (
            "sampled" if return_sampling_mask else choose_logprob_kind(sampling_params)
        )
        # TRL's tool loop reads `llm.llm_engine.model_config.max_model_len`.
        model_config = SimpleNamespace(max_model_len=engine.context_length)
        self.llm = SimpleNamespace(llm_engine=SimpleNamespace(model_config=model_config))

    def sync_weights(self) -> None:
        """Do nothing: `_generate_while_awake` has already copied the weights."""

    def sleep(self) -> None:
        """Do nothing: `_generate_while_awake` releases the memory, also after an exception."""

    def generate(
        self,
        prompts: list[list[int]],
        images: list[Any] | None,
        num_generations: int,
        profiler: AbstractContextManager[Any] | None = None,
    ) -> GenerationOutput:
        """Sample one completion per prompt, since TRL repeats each `num_generations` times."""
        with profiler or nullcontext():
            batch = self._engine.rollout(
                prompts,
                self._sampling_params,
                image_data=images,
                logprobs=self._logprob_kind,
                return_kept_set=self._return_sampling_mask,
            )

        completion_ids = []
        logprobs = []
        for row, length in enumerate(batch.response_mask.sum(dim=1).tolist()):
            if length == 0:
                raise ValueError(
                    f"a prompt fills the context of {self._engine.context_length} tokens: "
                    "shorten it or increase vllm_max_model_length"
                )
            completion_ids.append(batch.response_ids[row, :length].tolist())
            logprobs.append(batch.logprobs[row, :length, None].tolist())

        sampling_mask = None
        if batch.kept_sets is not None:
            sampling_mask = [
                [token_ids.tolist() for token_ids in kept_sets or ()]
                for kept_sets in batch.kept_sets
            ]
        return GenerationOutput(
            prompt_ids=prompts,
            completion_ids=completion_ids,
            logprobs=logprobs,
            logprob_token_ids=None,
            sampling_mask=sampling_mask,
        )


def _generate_while_awake(
    trainer: Any, engine: Engine, original_generate: Callable[..., Any], prompts: list[Any]
) -> Any:
    """Run the trainer's `_generate` inside one `engine.awake` block.

    One block covers all tool turns of a batch, because the turns share cached prefixes, and
    because copying sharded weights is a collective while ranks may take unequal numbers of turns.
    """
    start_time = time.perf_counter()
    policy = _gather_zero3_weights(trainer) if trainer._dist.is_zero3 else trainer.model
    with engine.awake(policy):
        awake_time = time.perf_counter()
        result = original_generate(prompts)
        rollout_seconds = time.perf_counter() - awake_time
    total_seconds = time.perf_counter() - start_time

    metrics = trainer._metrics["train" if trainer.model.training else "eval"]
    metrics["engine/rollout_seconds"].append(rollout_seconds)
    metrics["engine/switch_seconds"].append(total_seconds - rollout_seconds)
    return result


def _gather_zero3_weights(trainer: Any) -> Iterator[tuple[str, Tensor]]:
    """Yield full copies of the parameters that ZeRO-3 has partitioned, one at a time."""
    for name, parameter in trainer.model.named_parameters():
        with trainer._dist.gather_params([parameter]):
            full_tensor = parameter.detach().clone()
        yield name, full_tensor
    yield from iter_persistent_buffers(trainer.model)


def _check_trainer(trainer: Any) -> None:
    installed_version = TRL.resolve_name("trl:__version__")
    TRL.require_supported_version(installed_version)
    TRL.warn_if_newer_version(installed_version)
    if not any(_is_trainer_class(trainer, name) for name in TRAINER_CLASS_NAMES):
        raise ValueError(
            f"trainer must be one of {', '.join(TRAINER_CLASS_NAMES)}, not {type(trainer).__name__}"
        )
    TRL.resolve_name("trl.generation.vllm_generation:VLLMGeneration.sync_weights")
    for name in REQUIRED_TRAINER_ATTRIBUTES:
        TRL.resolve_name(name, trainer)


def _is_trainer_class(trainer: Any, class_name: str) -> bool:
    return isinstance(trainer, TRL.resolve_name(f"trl:{class_name}"))


def _uses_importance_sampling(trainer: Any) -> bool:
    return (
        _is_trainer_class(trainer, "GRPOTrainer")
        and trainer.args.vllm_importance_sampling_correction
    )


def _needs_sampling_mask(trainer: Any, sampling_params: SamplingParams) -> bool:
    """TRL takes no mask from a `rollout_func`, and then normalizes over the whole vocabulary."""
    return (
        sampling_params.has_truncation
        and _uses_importance_sampling(trainer)
        and trainer.rollout_func is None
    )


def _check_settings(trainer: Any) -> None:
    args = trainer.args
    if trainer.use_vllm:
        TRL.raise_unsupported("use_vllm", True, "this trainer already has an engine")
    if args.vllm_mode != "colocate":
        TRL.raise_unsupported("vllm_mode", args.vllm_mode, "the engine runs on the trainer's GPUs")
    # TRL makes this check only if it starts vLLM itself.
    if _uses_importance_sampling(trainer) and args.loss_type == "vespo":
        mode = args.vllm_importance_sampling_mode
        if not mode.startswith("token_"):
            TRL.raise_unsupported(
                "vllm_importance_sampling_mode",
                mode,
                "loss_type='vespo' needs 'token_truncate' or 'token_mask'",
            )
    if trainer._tp_size > 1:
        TRL.raise_unsupported(
            "parallelism_config.tp_size",
            trainer._tp_size,
            "its ranks need identical completions, but each rank samples independently",
        )
    if trainer._dist.is_zero3 and hasattr(trainer.model, "peft_config"):
        TRL.raise_unsupported("zero_stage", 3, "train a PEFT model with ZeRO-2 or FSDP")
    TRL.warn_ignored_settings(
        {
            name: value
            for name, value in vars(args).items()
            if name in IGNORED_SETTINGS and value != IGNORED_SETTINGS[name]
        }
    )


def _build_sampling_params(args: Any) -> dict[str, Any]:
    vllm_params = {
        "temperature": args.temperature,
        "top_p": args.top_p,
        "top_k": args.top_k,
        "min_p": args.min_p,
        "repetition_penalty": args.repetition_penalty,
        "max_tokens": args.max_completion_length,
    }
    vllm_params |= args.generation_kwargs or {}
    if args.vllm_structured_outputs_regex is not None:
        vllm_params["structured_outputs"] = {"regex": args.vllm_structured_outputs_regex}
    if vllm_params.get("seed") is not None:
        TRL.raise_unsupported(
            "generation_kwargs['seed']",
            vllm_params["seed"],
            "all samples of a prompt would be equal; use the config's seed instead",
        )
    return convert_sampling_params(vllm_params, TRL)


def _build_engine_options(trainer: Any) -> dict[str, Any]:
    args = trainer.args
    return {
        "load_format": "dummy",
        "json_model_override_args": {"eos_token_id": trainer.eos_token_ids},
        "placement": "trainer" if trainer.accelerator.num_processes > 1 else None,
        "device": str(trainer.accelerator.device),
        "tp_size": args.vllm_tensor_parallel_size,
        "mem_fraction_static": args.vllm_gpu_memory_utilization,
        "context_length": args.vllm_max_model_length,
        "random_seed": args.seed,
        "enable_deterministic_inference": args.full_determinism,
        "trust_remote_code": args.trust_remote_code,
    }


def _start_engine(trainer: Any, engine_options: dict[str, Any]) -> Engine:
    """Start from the config and tokenizer in memory, since the model may match no checkpoint."""
    with tempfile.TemporaryDirectory(prefix="rollout-trl-") as model_directory:
        hf_config = trainer.model.config
        hf_config.to_json_file(Path(model_directory, "config.json"), use_diff=False)
        trainer._tokenizer.save_pretrained(model_directory)
        processor = trainer.processing_class if trainer._is_vlm else None
        return Engine(model_directory, processor=processor, **engine_options)
