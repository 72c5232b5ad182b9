"""vLLM's option names and their equivalents, for error messages. docs/migration.md lists them."""

from collections.abc import Mapping

ENGINE_OPTION_EQUIVALENTS = {
    "model": "`model_path`",
    "tokenizer": "`tokenizer_path`",
    "tensor_parallel_size": "`tp_size`",
    "enable_expert_parallel": "`ep_size`",
    "data_parallel_size": "`dp_size`",
    "distributed_executor_backend": "`placement`",
    "gpu_memory_utilization": "`mem_fraction_static`",
    "kv_cache_memory_bytes": "`kv_cache_bytes`",
    "max_model_len": "`context_length`",
    "max_num_seqs": "`max_running_requests`",
    "max_num_batched_tokens": "`chunked_prefill_size`",
    "block_size": "`page_size`",
    "hf_overrides": "`json_model_override_args`",
    "max_loras": "`max_loaded_loras`",
    "seed": "`random_seed`",
    "speculative_config": "`speculative_algorithm` and `speculative_draft_model_path`",
    "logprobs_mode": "each call's `logprobs` argument",
    "enable_sleep_mode": "no option, since memory can always be released",
    "enable_prefix_caching": "no option, since prefixes are always cached",
    "enforce_eager": "no option, since a GPU always uses CUDA graphs",
}
SAMPLING_KEY_EQUIVALENTS = {
    "max_tokens": "`max_new_tokens`",
    "min_tokens": "`min_new_tokens`",
    "seed": "`sampling_seed`",
    "include_stop_str_in_output": "`no_stop_trim`",
    "structured_outputs": "`json_schema`, `regex`, `choice`, `ebnf` or `structural_tag`",
    "logprobs": "the call's `top_logprobs_num` argument",
    "prompt_logprobs": "`score`, or `generate` with `return_logprob` and `logprob_start_len`",
}


def reject_vllm_names(
    values: Mapping[str, object], equivalents: Mapping[str, str], description: str
) -> None:
    """Raise a ValueError that gives the equivalent of each vLLM name that is set in `values`."""
    hints = [
        f"for vLLM's `{name}`, use {equivalent}"
        for name, equivalent in equivalents.items()
        if values.get(name) is not None
    ]
    if hints:
        raise ValueError(f"{description}: {'; '.join(hints)}") from None
