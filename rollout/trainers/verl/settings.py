"""Checks verl's configuration and converts it to engine options.

Throughout, `config` is verl's `RolloutConfig` and `model_config` its `HFModelConfig`.
"""

from operator import attrgetter
from typing import Any

from omegaconf import OmegaConf

from rollout.engine.config import parse_engine_config
from rollout.engine.model_loader.hub import read_saved_config
from rollout.engine.models.registry import build_model_spec, parse_hf_config
from rollout.trainers.verl import BACKEND_NAME, VERL

USER_OPTIONS_PATH = f"rollout.engine_kwargs.{BACKEND_NAME}"
PLACEMENT_OPTIONS = frozenset({"placement", "tp_size", "dp_size"})
LOGPROBS_MODES = (None, "processed_logprobs", "raw_logprobs")
# Settings that only tune another engine, and their defaults.
IGNORED_SETTINGS = {
    "cudagraph_capture_sizes": None,
    "enable_chunked_prefill": True,
    "enable_prefix_caching": True,
    "enable_sleep_mode": True,
    "enforce_eager": False,
    "expert_parallel_size": 1,
    "external_kv_cache_invalidation": "reset",
    "prometheus.enable": False,
    "ray_actor_max_concurrency": 1024,
    "scheduling_policy": "fcfs",
}


def check_rollout_config(config: Any) -> None:
    """Raise for unsupported settings that would change results, and warn about ignored ones."""
    if config.data_parallel_size != 1:
        VERL.raise_unsupported(
            "rollout.data_parallel_size",
            config.data_parallel_size,
            "leave it at 1, and verl starts one replica per tensor_model_parallel_size GPUs",
        )
    if config.pipeline_model_parallel_size != 1:
        VERL.raise_unsupported(
            "rollout.pipeline_model_parallel_size",
            config.pipeline_model_parallel_size,
            "use tensor_model_parallel_size",
        )
    # Hydra also accepts a string in place of the `RolloutQuantizationConfig`.
    if isinstance(config.quantization, str) or (
        config.quantization and config.quantization.enabled
    ):
        VERL.raise_unsupported(
            "rollout.quantization",
            config.quantization,
            "verl would send weights in the compressed-tensors format; "
            f"set {USER_OPTIONS_PATH}.quantization=fp8 instead",
        )
    transport_name = config.checkpoint_engine.backend or ""
    if transport_name.startswith("vllm_"):
        VERL.raise_unsupported(
            "rollout.checkpoint_engine.backend", transport_name, "it writes to vLLM's workers"
        )
    _check_logprob_settings(config)

    for name, default in IGNORED_SETTINGS.items():
        value = attrgetter(name)(config)
        if value != default:
            # As a string, because `warn_ignored_settings` skips the value False.
            VERL.warn_ignored_settings({f"rollout.{name}": str(value)})


def _check_logprob_settings(config: Any) -> None:
    if config.logprobs_mode not in LOGPROBS_MODES:
        VERL.raise_unsupported(
            "rollout.logprobs_mode", config.logprobs_mode, "use processed_logprobs or raw_logprobs"
        )
    if config.topk_log_probs and (
        not config.calculate_log_probs or config.logprobs_mode == "raw_logprobs"
    ):
        VERL.raise_unsupported(
            "rollout.topk_log_probs",
            config.topk_log_probs,
            "it needs calculate_log_probs=True and logprobs_mode=processed_logprobs",
        )


def build_engine_options(
    config: Any, model_config: Any, replica_rank: int, device: str
) -> dict[str, Any]:
    """Return the options of a replica in hybrid mode, without the user's overrides."""
    return {
        "model_path": model_config.local_path,
        "json_model_override_args": _get_hf_config_values(model_config.hf_config),
        "tokenizer_path": model_config.local_tokenizer_path,
        "trust_remote_code": model_config.trust_remote_code,
        "skip_tokenizer_init": True,
        "load_format": "dummy" if "dummy" in config.load_format else "auto",
        "placement": "trainer",
        "device": device,
        "dtype": config.dtype,
        "tp_size": config.tensor_model_parallel_size,
        "context_length": config.max_model_len,
        "mem_fraction_static": config.gpu_memory_utilization,
        "max_running_requests": config.max_num_seqs,
        "chunked_prefill_size": config.max_num_batched_tokens,
        "random_seed": config.seed + replica_rank,
        "enable_deterministic_inference": config.full_determinism or None,
        "enable_return_routed_experts": config.enable_rollout_routing_replay or None,
    } | _build_mtp_options(config.mtp)


def _build_mtp_options(mtp_config: Any) -> dict[str, Any]:
    """`mtp_config` is verl's `MtpConfig`, or None for a reward model."""
    if mtp_config is None or not (mtp_config.enable and mtp_config.enable_rollout):
        return {}
    return {
        "load_format": "auto",  # An FSDP trainer never sends the head.
        "speculative_algorithm": "NEXTN",
        "speculative_num_steps": mtp_config.speculative_num_steps,
        "speculative_eagle_topk": mtp_config.speculative_eagle_topk,
        "speculative_num_draft_tokens": mtp_config.speculative_num_draft_tokens,
    }


def _get_hf_config_values(hf_config: Any) -> dict[str, Any]:
    """verl sets overrides on an existing config, so `layer_types` may have too many entries."""
    values: dict[str, Any] = hf_config.to_dict()
    if values.get("layer_types"):
        values["layer_types"] = values["layer_types"][: values["num_hidden_layers"]]
    return values


def get_user_options(config: Any) -> dict[str, Any]:
    """Return the engine options under `engine_kwargs`, which override all derived ones."""
    user_config = OmegaConf.create(config.engine_kwargs.get(BACKEND_NAME) or {})
    user_options: Any = OmegaConf.to_container(user_config)
    for name in user_options.keys() & PLACEMENT_OPTIONS:
        VERL.raise_unsupported(
            f"{USER_OPTIONS_PATH}.{name}", user_options[name], "verl assigns the ranks"
        )
    return user_options


def check_engine_options(config: Any, model_config: Any, engine_options: dict[str, Any]) -> None:
    """Raise the errors that starting the engine would raise, without allocating memory."""
    engine_config = parse_engine_config(engine_options)
    saved_config = read_saved_config(engine_config.model_path, "model.path")
    hf_config = parse_hf_config(saved_config, engine_config.model_overrides)
    model_spec = build_model_spec(hf_config, engine_config.model_impl)
    check_context_length(config, engine_config.context_length or model_spec.max_context_length)

    # FSDP reads `lora_rank`, and Megatron `lora.rank`.
    has_lora = model_config.lora_rank or model_config.lora.get("rank")
    if engine_config.quantization and has_lora and not model_config.lora.get("merge"):
        VERL.raise_unsupported(
            "model.lora.merge",
            False,
            "an adapter cannot be added exactly to FP8 weights; set it to True",
        )


def check_context_length(config: Any, context_length: int) -> None:
    """Raise if responses could reach the end of the context, which would silently truncate them."""
    if config.prompt_length + config.response_length > context_length:
        raise ValueError(
            f"verl's prompt_length {config.prompt_length} plus response_length "
            f"{config.response_length} exceeds the context of {context_length} tokens, which is "
            "the minimum of max_model_len, max_position_embeddings and the KV cache's capacity"
        )


def get_trace_directory(config: Any, replica_rank: int, trainer_profiler: Any) -> str | None:
    """Return the directory for this replica's profiler traces, or None if it records none.

    All ranks of a replica get the same result.
    """
    profiler_config = config.profiler
    if profiler_config is None or not profiler_config.enable:
        return None
    if profiler_config.tool != "torch":
        VERL.warn_ignored_settings({"rollout.profiler.tool": profiler_config.tool})
        return None
    if (
        trainer_profiler is not None
        and trainer_profiler.check_enable()
        and not trainer_profiler.is_discrete_mode()
    ):
        # A process can run only one profiler, and the trainer's runs for the whole step.
        VERL.warn_ignored_settings({"rollout.profiler.enable": True})
        return None
    profiled_replicas = {
        rank // config.tensor_model_parallel_size for rank in profiler_config.ranks or [0]
    }
    if profiler_config.all_ranks or replica_rank in profiled_replicas:
        return profiler_config.save_path or "."
    return None
