"""The engine's options."""

import json
import logging
from typing import Annotated, Any, Literal

import torch
from msgspec import Meta, Struct, structs

from rollout.engine.request import MAX_SAMPLE_COUNT
from rollout.engine.resolved_config import MAX_DRAFT_DEPTH
from rollout.engine.validation import parse_struct
from rollout.engine.vllm_names import ENGINE_OPTION_EQUIVALENTS, reject_vllm_names
from rollout.kernels.lora import MIN_LORA_RANK
from rollout.kernels.tables import MAX_TREE_NODE_COUNT

logger = logging.getLogger("rollout")

PositiveInt = Annotated[int, Meta(ge=1)]

MIN_START_TIMEOUT_SECONDS = 900.0  # Startup may include a model download.
MAX_WORKER_COUNT = 64

# SGLang options that only tune its internals. They cannot change a result, so they are accepted.
IGNORED_OPTIONS = frozenset(
    {
        "attention_backend",
        "cuda_graph_bs",
        "cuda_graph_max_bs",
        "disable_cuda_graph",
        "disable_overlap_schedule",
        "disable_radix_cache",
        "enable_draft_weights_cpu_backup",
        "enable_fp32_lm_head",
        "enable_memory_saver",
        "enable_metrics",
        "enable_mixed_chunk",
        "enable_torch_compile",
        "log_level",
        "lora_backend",
        "max_loras_per_batch",
        "max_prefill_tokens",
        "mm_attention_backend",
        "nccl_port",
        "sampling_backend",
        "schedule_conservativeness",
        "schedule_policy",
        "skip_server_warmup",
    }
)
# SGLang features that are not implemented. Only the value that disables each one is accepted.
UNSUPPORTED_OPTIONS: dict[str, Any] = {
    "pp_size": 1,
    "allow_auto_truncate": False,
}


class EngineConfig(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The options that a caller passes to `Engine`, under SGLang's names where it has them."""

    model_path: str
    revision: Annotated[str, Meta(min_length=1)] | None = None
    tokenizer_path: str | None = None
    skip_tokenizer_init: bool = False
    trust_remote_code: bool = False
    load_format: Literal["auto", "safetensors", "pt", "dummy", "none"] = "auto"
    json_model_override_args: str | dict[str, Any] = "{}"
    model_impl: Literal["auto", "transformers"] = "auto"
    is_embedding: bool = False
    dtype: Literal["auto", "bfloat16", "float16", "half", "float32", "float"] = "auto"
    quantization: Literal["fp8"] | None = None
    kv_cache_dtype: Literal["auto", "fp8_e4m3", "fp8_e5m2"] = "auto"
    device: str | None = None
    base_gpu_id: Annotated[int, Meta(ge=0)] | None = None
    gpu_id_step: PositiveInt = 1
    gpu_ids: tuple[Annotated[int, Meta(ge=0)], ...] | None = None
    placement: Literal["local", "workers", "trainer"] | None = None
    tp_size: PositiveInt = 1
    ep_size: PositiveInt = 1
    disable_custom_all_reduce: bool = False
    dp_size: PositiveInt | None = None
    nnodes: PositiveInt = 1
    node_rank: Annotated[int, Meta(ge=0)] = 0
    dist_init_addr: str | None = None
    watchdog_timeout: Annotated[float, Meta(ge=1, le=1e6)] = 300.0
    weight_bucket_bytes: Annotated[int, Meta(ge=1024)] = 1 << 30
    context_length: PositiveInt | None = None
    mem_fraction_static: Annotated[float, Meta(gt=0, le=1)] | None = None
    max_total_tokens: PositiveInt | None = None
    kv_cache_bytes: PositiveInt | None = None
    host_kv_cache_bytes: Annotated[int, Meta(ge=0)] | None = None
    max_running_requests: Annotated[int, Meta(ge=1, le=16384)] | None = None
    max_queued_requests: PositiveInt = MAX_SAMPLE_COUNT
    chunked_prefill_size: PositiveInt | None = None
    page_size: Literal[1, 2, 4, 8, 16, 32, 64, 128, 256] = 16
    random_seed: int | None = None
    enable_deterministic_inference: bool = False
    enable_weights_cpu_backup: bool = False
    enable_return_routed_experts: bool = False
    weight_version: str | None = None
    enable_lora: bool = False
    max_loaded_loras: Annotated[int, Meta(ge=1, le=256)] = 8
    max_lora_rank: Annotated[int, Meta(ge=1, le=256)] = 32
    language_model_only: bool = False
    allowed_local_media_path: Annotated[str, Meta(min_length=1)] | None = None
    allowed_media_domains: tuple[str, ...] = ()
    # `parse_engine_config` replaces "none" by None, and chooses the default by the device.
    speculative_algorithm: (
        Literal["auto", "none", "EAGLE", "EAGLE3", "NEXTN", "DFLASH", "DSPARK"] | None
    ) = None
    speculative_allow_fallback: bool = False
    speculative_draft_model_path: str | None = None
    speculative_num_steps: Annotated[int, Meta(ge=1, le=MAX_DRAFT_DEPTH)] | None = None
    speculative_eagle_topk: Annotated[int, Meta(ge=1, le=8)] | None = None
    speculative_num_draft_tokens: Annotated[int, Meta(ge=2, le=MAX_TREE_NODE_COUNT)] | None = None
    speculative_disable_ngram_bias: bool = False
    speculative_training_share: Annotated[float, Meta(ge=0, le=1)] = 0.5
    speculative_draft_cache: Annotated[str, Meta(min_length=1)] | None = None

    def __post_init__(self) -> None:
        self._validate_nodes()
        self._validate_placement()
        self._validate_speculation()
        if self.enable_lora and self.enable_deterministic_inference:
            raise ValueError("enable_lora is not supported with enable_deterministic_inference")
        top_k = self.speculative_eagle_topk or 1
        if self.enable_deterministic_inference and top_k > 1:
            raise ValueError(
                f"enable_deterministic_inference needs speculative_eagle_topk 1, but got {top_k}"
            )

    def _validate_nodes(self) -> None:
        if self.node_rank >= self.nnodes:
            raise ValueError(f"node_rank={self.node_rank} must be less than nnodes={self.nnodes}")
        if self.nnodes == 1:
            return
        if self.rank_count % self.nnodes:
            raise ValueError(
                f"nnodes={self.nnodes} must divide tp_size * dp_size, which is {self.rank_count}"
            )
        if self.resolved_placement != "workers" or self.dist_init_addr is None:
            raise ValueError(f"nnodes={self.nnodes} needs placement 'workers' and dist_init_addr")

    def _validate_placement(self) -> None:
        placement = self.resolved_placement
        sizes = f"tp_size={self.tp_size} with dp_size={self.dp_size or 1}"
        if self.tp_size % self.ep_size:
            raise ValueError(f"ep_size={self.ep_size} must divide tp_size={self.tp_size}")
        if placement == "local" and self.rank_count > 1:
            raise ValueError(f"{sizes} needs placement 'workers' or 'trainer'")
        if placement == "workers" and self.rank_count > MAX_WORKER_COUNT:
            raise ValueError(f"{sizes} needs more than the limit of {MAX_WORKER_COUNT} workers")
        if self.gpu_ids is None:
            return
        if placement != "workers" or len(self.gpu_ids) != len(self.local_ranks):
            raise ValueError(
                "gpu_ids needs placement 'workers', and one id for each of the "
                f"{len(self.local_ranks)} ranks of this node, but got "
                f"gpu_ids={list(self.gpu_ids)} with placement={placement!r}"
            )

    def _validate_speculation(self) -> None:
        algorithm = self.speculative_algorithm
        draft_model_path = self.speculative_draft_model_path
        if algorithm in (None, "none") and draft_model_path is not None:
            raise ValueError(
                "speculative_draft_model_path needs speculative_algorithm 'EAGLE', 'EAGLE3', "
                "'DFLASH', 'DSPARK' or 'auto'"
            )
        if algorithm == "NEXTN" and not self.uses_mtp_head:
            raise ValueError(
                "speculative_algorithm='NEXTN' drafts with the MTP head at model_path, but "
                f"speculative_draft_model_path is {draft_model_path!r}: omit it"
            )
        needs_draft_model_path = algorithm not in (None, "none", "auto") and not self.uses_mtp_head
        if needs_draft_model_path and draft_model_path is None:
            raise ValueError(
                f"speculative_algorithm={algorithm!r} needs speculative_draft_model_path"
            )
        node_count = self.speculative_num_draft_tokens or MAX_TREE_NODE_COUNT
        depth = self.speculative_num_steps or 0
        if node_count <= depth:
            raise ValueError(
                "speculative_num_draft_tokens must exceed speculative_num_steps, but got "
                f"{node_count} and {depth}"
            )

    @property
    def checkpoint_path(self) -> str:
        """`model_path` with `revision`, in the form that `model_loader.hub` reads."""
        return self.model_path if self.revision is None else f"{self.model_path}@{self.revision}"

    @property
    def uses_mtp_head(self) -> bool:
        """As in SGLang, "EAGLE" without a draft checkpoint of its own is the same as "NEXTN"."""
        has_draft_checkpoint = self.speculative_draft_model_path not in (None, self.model_path)
        return self.speculative_algorithm in ("NEXTN", "EAGLE") and not has_draft_checkpoint

    @property
    def device_name(self) -> str:
        return self.device or ("cuda" if torch.cuda.is_available() else "cpu")

    @property
    def resolved_placement(self) -> str:
        return self.placement or ("local" if self.rank_count == 1 else "workers")

    @property
    def replica_count(self) -> int:
        """Data-parallel replicas behind this engine. In a trainer, each has its own engines."""
        return 1 if self.placement == "trainer" else self.dp_size or 1

    @property
    def rank_count(self) -> int:
        return self.tp_size * self.replica_count

    @property
    def local_ranks(self) -> range:
        """The ranks that run on this node."""
        ranks_per_node = self.rank_count // self.nnodes
        return range(self.node_rank * ranks_per_node, (self.node_rank + 1) * ranks_per_node)

    @property
    def padded_lora_rank(self) -> int:
        """The kernels need a power of two."""
        return max(1 << (self.max_lora_rank - 1).bit_length(), MIN_LORA_RANK)

    @property
    def start_timeout_seconds(self) -> float:
        return max(self.watchdog_timeout, MIN_START_TIMEOUT_SECONDS)

    @property
    def max_training_seconds(self) -> float:
        """The longest draft training interval. A rank does not reply while it trains."""
        return self.watchdog_timeout / 2

    @property
    def model_overrides(self) -> dict[str, Any]:
        """`json_model_override_args` as a dict."""
        overrides = self.json_model_override_args
        if isinstance(overrides, str):
            try:
                overrides = json.loads(overrides)
            except json.JSONDecodeError as error:
                raise ValueError(f"json_model_override_args is not JSON: {error}") from None
        if not isinstance(overrides, dict):
            raise ValueError(
                f"json_model_override_args must be a JSON object, not {type(overrides).__name__}"
            )
        return overrides


def parse_engine_config(raw_options: dict[str, Any]) -> EngineConfig:
    """Validate a caller's keyword arguments.

    None selects an option's default, except that it disables `speculative_algorithm`.
    """
    options = {name: value for name, value in raw_options.items() if value is not None}
    reject_vllm_names(options, ENGINE_OPTION_EQUIVALENTS, "options")
    for name in IGNORED_OPTIONS & options.keys():
        value = options.pop(name)
        logger.info("%s=%r has no effect on this engine", name, value)
    for name in UNSUPPORTED_OPTIONS.keys() & options.keys():
        value = options.pop(name)
        if value != UNSUPPORTED_OPTIONS[name]:
            raise ValueError(f"options: {name}={value!r} is not supported")
    config = parse_struct(options, EngineConfig, "options")
    if config.speculative_algorithm == "none":
        return structs.replace(config, speculative_algorithm=None)
    # With a fixed KV cache size, the draft model would take memory that the caller did not grant.
    has_fixed_kv_size = config.max_total_tokens is not None or config.kv_cache_bytes is not None
    is_gpu = config.device_name.startswith("cuda")
    if "speculative_algorithm" not in raw_options and is_gpu and not has_fixed_kv_size:
        return structs.replace(
            config, speculative_algorithm="auto", speculative_allow_fallback=True
        )
    return config
