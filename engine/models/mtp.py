"""The weights of a checkpoint's multi-token prediction (MTP) head."""

from dataclasses import replace

import torch

from rollout.engine.config import EngineConfig
from rollout.engine.layers.decoder_layer import DecoderLayer
from rollout.engine.layers.norm import RMSNorm
from rollout.engine.layers.spec import ModelSpec
from rollout.engine.layers.weight_table import ShardSpec, WeightTable
from rollout.engine.memory.region import Allocate


class MtpWeights:
    """An unsharded head with uninitialized weights. `spec` comes from `build_mtp_head_spec`."""

    def __init__(self, spec: ModelSpec, dtype: torch.dtype, allocate: Allocate) -> None:
        mtp = spec.mtp
        assert mtp is not None
        hidden_size = spec.hidden_size
        self.spec = spec
        self.table = WeightTable(dtype, allocate)
        norm_shards = {
            f"{mtp.embedding_norm_module}.weight": ShardSpec.replicate(hidden_size),
            f"{mtp.hidden_norm_module}.weight": ShardSpec.replicate(hidden_size),
        }
        self.input_norm_weights = self.table.allocate_fused(norm_shards).view(2, hidden_size)
        self.projection = self.table.allocate_replicated(
            f"{mtp.projection_module}.weight", hidden_size, 2 * hidden_size
        )
        self.layer = DecoderLayer(self.table, mtp.layer_module, spec, spec.layers[0])
        self.final_norm = RMSNorm(
            self.table,
            f"{mtp.final_norm_module}.weight",
            hidden_size,
            spec.rms_norm_eps,
            weight_offset=spec.norm_weight_offset,
        )


def build_mtp_head_spec(spec: ModelSpec) -> ModelSpec:
    """Return the spec of the model's head: one attention layer, which is never quantized."""
    return replace(
        spec,
        vocab_size=0,  # It uses the model's embedding and LM head.
        layers=(replace(spec.layers[-1], is_recurrent=False),),
        gated_delta=None,
        vision=None,
        is_quantized=False,
        has_block_scales=False,
        kv_dtype=None,
    )


def select_mtp_head(spec: ModelSpec, config: EngineConfig) -> ModelSpec:
    """Return a spec that keeps its MTP head only if `config` drafts with it."""
    if not config.uses_mtp_head:
        return replace(spec, mtp=None)
    if spec.mtp is None:
        raise ValueError(
            f"speculative_algorithm={config.speculative_algorithm!r} without "
            "speculative_draft_model_path needs an MTP head, but model_path "
            f"{config.model_path!r} has none that model_impl={config.model_impl!r} supports: "
            "use speculative_algorithm='auto'"
        )
    return spec
