"""The settings that must be equal for `rollout generate` to resume an earlier run."""

import hashlib
import random
from argparse import Namespace
from typing import TYPE_CHECKING, Any

import msgspec

from rollout.cli.flags import format_flag, get_struct_arguments
from rollout.engine.config import EngineConfig, parse_engine_config
from rollout.engine.request import SamplingParams, parse_sampling_params

if TYPE_CHECKING:
    from rollout import Engine

PROMPT_OPTIONS = (
    "prompt_key",
    "image_key",
    "video_key",
    "apply_chat_template",
    "chat_template_kwargs",
)
# These do not change the sampling distribution, so a run can resume on other hardware or with less
# memory. The same holds for all speculative decoding options.
RESOURCE_OPTIONS = frozenset(
    {
        "allowed_media_domains",
        "base_gpu_id",
        "chunked_prefill_size",
        "device",
        "disable_custom_all_reduce",
        "dist_init_addr",
        "dp_size",
        "ep_size",
        "gpu_id_step",
        "gpu_ids",
        "host_kv_cache_bytes",
        "kv_cache_bytes",
        "max_queued_requests",
        "max_running_requests",
        "max_total_tokens",
        "mem_fraction_static",
        "nnodes",
        "node_rank",
        "page_size",
        "placement",
        "tp_size",
        "watchdog_timeout",
        "weight_bucket_bytes",
    }
)
MAX_DIGEST_WEIGHT_COUNT = 512


def collect_run_settings(
    arguments: Namespace, engine: "Engine", prompts_digest: str
) -> dict[str, Any]:
    """Return everything that determines the samples, keyed by the names that errors show."""
    sampling_params = parse_sampling_params(get_struct_arguments(arguments, SamplingParams))
    engine_config = parse_engine_config(get_struct_arguments(arguments, EngineConfig))
    options = {name: vars(arguments)[name] for name in PROMPT_OPTIONS}
    options |= msgspec.structs.asdict(sampling_params)
    for name, value in msgspec.structs.asdict(engine_config).items():
        if name not in RESOURCE_OPTIONS and not name.startswith("speculative_"):
            options[name] = value
    options["context_length"] = engine.context_length  # the KV cache size can limit it
    return {
        "the prompts file": prompts_digest,
        "the model's weights": _compute_weights_digest(engine),
        "the chat template": None if engine.tokenizer is None else engine.tokenizer.chat_template,
        **{format_flag(name): value for name, value in options.items()},
    }


def _compute_weights_digest(engine: "Engine") -> str:
    """Detect another checkpoint at the same path from the first row of each weight.

    Copying whole weights to the host, or visiting every expert, would take too long.
    """
    names = sorted(engine.weight_shapes)
    digest = hashlib.sha256()
    for name in random.Random(0).sample(names, min(len(names), MAX_DIGEST_WEIGHT_COUNT)):
        digest.update(msgspec.msgpack.encode(engine.get_weights_by_name(name, truncate_size=1)))
    return digest.hexdigest()
