"""Device-independent descriptions of a decoder-only model and of each of its layers."""

from dataclasses import dataclass, replace
from typing import Literal, Self

import torch

from rollout.engine.layers.mtp_spec import MtpSpec
from rollout.engine.layers.pooling import PoolingSpec
from rollout.engine.layers.vision_spec import VisionSpec
from rollout.kernels.layer_options import Activation
from rollout.kernels.moe import ClampedSwiGLU, SigmoidRouting

# The LM head GEMM needs each rank's vocabulary shard to be a multiple of this.
VOCAB_SHARD_ALIGNMENT = 8


@dataclass(frozen=True, kw_only=True)
class AttentionSpec:
    """The attention settings of one layer. Head counts are in `ModelSpec`."""

    sliding_window: int = 0  # 0 means full attention
    use_rope: bool = True
    has_qkv_bias: bool = False
    has_output_bias: bool = False
    has_qk_norm: bool = False
    qk_norm_scope: Literal["head", "all_heads"] = "head"  # the channels that one norm spans
    softmax_scale: float | None = None  # multiplies the scores; None means 1 / sqrt(head_size)
    has_sinks: bool = False  # a learned score for each head joins the softmax's denominator


@dataclass(frozen=True, kw_only=True)
class LatentSpec:
    """Multi-head latent attention. It has one KV head, of `kv_rank` plus the rotary channels."""

    kv_rank: int
    query_rank: int  # 0 if the queries have no latent
    nope_size: int  # the channels of each query and expanded key that RoPE does not rotate
    value_size: int
    softmax_scale: float


@dataclass(frozen=True, kw_only=True)
class GatedDeltaSpec:
    """Gated DeltaNet, which replaces attention in the recurrent layers of a hybrid model."""

    key_head_count: int
    value_head_count: int
    head_size: int  # of keys and of values
    conv_tap_count: int
    is_interleaved: bool  # the input projections are fused, with their rows grouped by key head

    @property
    def key_size(self) -> int:
        return self.key_head_count * self.head_size

    @property
    def value_size(self) -> int:
        return self.value_head_count * self.head_size

    @property
    def projection_size(self) -> int:
        """The total output size of the input projections."""
        return 2 * (self.key_size + self.value_size + self.value_head_count)

    def shard_for_tp(self, tp_size: int) -> Self:
        if self.key_head_count % tp_size:
            raise ValueError(
                f"tp_size={tp_size} must divide linear_num_key_heads={self.key_head_count}"
            )
        return replace(
            self,
            key_head_count=self.key_head_count // tp_size,
            value_head_count=self.value_head_count // tp_size,
        )


@dataclass(frozen=True, kw_only=True)
class MLPSpec:
    """A dense gated feed-forward network."""

    intermediate_size: int
    has_bias: bool = False
    activation: Activation = "silu"

    def shard_for_tp(self, tp_size: int) -> Self:
        return replace(self, intermediate_size=_shard_size(self.intermediate_size, tp_size, "MLP"))


@dataclass(frozen=True, kw_only=True)
class MoESpec:
    """A mixture of SwiGLU experts with a top-k router."""

    expert_count: int
    top_k: int
    intermediate_size: int  # of each expert
    renormalize: bool  # whether the top-k routing weights are rescaled to sum to 1
    sigmoid_routing: SigmoidRouting | None = None  # None for a softmax router
    shared_expert: MLPSpec | None = None  # runs for every token, beside the selected experts
    # If set, the modules are `shared_expert` and `shared_expert_gate`, whose sigmoid scales the
    # expert's output. Otherwise the module is `shared_experts`.
    has_shared_expert_gate: bool = False
    # If set, the layer is gpt-oss's: it also has biases, and transposed expert weights.
    clamped_swiglu: ClampedSwiGLU | None = None
    ep_size: int = 1  # the number of groups of tensor-parallel ranks that divide the experts

    @property
    def expert_id_dtype(self) -> torch.dtype:
        return torch.uint8 if self.expert_count <= 256 else torch.int16

    def shard_for_tp(self, tp_size: int) -> Self:
        width_shard_count = max(tp_size // self.ep_size, 1)
        option = "tp_size" if self.ep_size == 1 else "tp_size/ep_size"
        return replace(
            self,
            intermediate_size=_shard_size(
                self.intermediate_size, width_shard_count, "experts", option
            ),
            shared_expert=self.shared_expert and self.shared_expert.shard_for_tp(tp_size),
        )


@dataclass(frozen=True, kw_only=True)
class NormNames:
    """The module name of the RMS norm at each position in a layer, or None if there is none.

    An output norm applies before the output is added to the residual.
    """

    attention_input: str | None = "input_layernorm"
    attention_output: str | None = None
    ffn_input: str | None = "post_attention_layernorm"
    ffn_output: str | None = None


@dataclass(frozen=True, kw_only=True)
class LayerSpec:
    """One decoder layer: attention followed by a feed-forward network."""

    attention: AttentionSpec
    ffn: MLPSpec | MoESpec
    norm_names: NormNames = NormNames()
    residual_scale: float = 1.0  # multiplies each output that is added to the residual
    is_recurrent: bool = False  # if set, `ModelSpec.gated_delta` replaces `attention`


@dataclass(frozen=True, kw_only=True)
class RopeSpec:
    """Rotary position embedding, with any RoPE scaling already applied."""

    frequencies: tuple[float, ...]  # radians per position, one for each rotated channel pair
    scale: float  # multiplies cos and sin (YaRN's attention factor)
    is_interleaved: bool = False  # a pair is two adjacent channels, not one from each half
    pair_axes: tuple[int, ...] = ()  # under M-RoPE, the position axis that rotates each pair

    @property
    def rotary_size(self) -> int:
        """The number of rotated channels, which are the first of each head."""
        return 2 * len(self.frequencies)


@dataclass(frozen=True, kw_only=True)
class WeightNaming:
    """How the names in a family's checkpoints and trainers differ from the weight table's."""

    # (old, new) substring replacements, applied in order. Applying them twice must change nothing.
    renames: tuple[tuple[str, str], ...] = ()
    # Tensors whose renamed name starts with one of these are accepted and discarded.
    ignored_prefixes: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    """A whole model or, after `shard_for_tp`, the part that one tensor-parallel rank runs.

    All layers have the same head counts, because they share one KV cache layout.
    """

    vocab_size: int
    hidden_size: int
    intermediate_size: int  # the config's value, even if every layer is a mixture of experts
    head_count: int
    kv_head_count: int
    head_size: int
    rms_norm_eps: float
    tie_word_embeddings: bool
    max_context_length: int
    rope: RopeSpec
    layers: tuple[LayerSpec, ...]
    sliding_rope: RopeSpec | None = None  # replaces `rope` in layers with a sliding window
    norm_weight_offset: float = 0.0  # RMS norms multiply by their weight plus this
    has_attention_gate: bool = False  # `q_proj` also gives a sigmoid gate on each head's output
    gated_delta: GatedDeltaSpec | None = None
    latent: LatentSpec | None = None  # if set, every layer has latent attention
    embedding_scale: float = 1.0
    logit_scale: float = 1.0  # applied to the final hidden states, which the LM head reads
    weight_naming: WeightNaming = WeightNaming()
    vision: VisionSpec | None = None
    mtp: MtpSpec | None = None  # An engine's spec has it only if the engine drafts with it.
    is_quantized: bool = False  # whether the layers' weight matrices are stored in FP8
    has_block_scales: bool = False  # whether they have a scale for each block of a row
    kv_dtype: torch.dtype | None = None  # an FP8 format, or None for the model's dtype
    has_kv_scales: bool = False  # whether an FP8 KV cache takes calibrated scales
    tp_size: int = 1
    pooling: PoolingSpec | None = None  # set for a model without an LM head
    # The contents of config.json, if transformers' modules run the model. The other fields then
    # only size the buffers and give each layer's sliding window.
    transformers_config: str | None = None

    @property
    def layer_count(self) -> int:
        return len(self.layers)

    @property
    def attention_layers(self) -> list[LayerSpec]:
        """The layers that have a KV cache."""
        return [layer for layer in self.layers if not layer.is_recurrent]

    @property
    def query_size(self) -> int:
        return self.head_count * self.head_size

    @property
    def kv_size(self) -> int:
        return self.kv_head_count * self.head_size

    @property
    def qkv_size(self) -> int:
        """The largest output size of a GEMM that computes queries, keys or values."""
        if self.latent is not None:
            query_size = self.head_count * (self.latent.nope_size + self.rope.rotary_size)
            return max(query_size, self.latent.query_rank) + self.head_size
        return self.query_size + self.attention_gate_size + 2 * self.kv_size

    @property
    def attention_gate_size(self) -> int:
        return self.query_size if self.has_attention_gate else 0

    @property
    def dense_intermediate_size(self) -> int:
        """The largest intermediate size of a dense MLP or shared expert, or 0 if there is none."""
        ffns = [layer.ffn for layer in self.layers]
        mlps = [ffn.shared_expert if isinstance(ffn, MoESpec) else ffn for ffn in ffns]
        return max((mlp.intermediate_size for mlp in mlps if mlp is not None), default=0)

    @property
    def moe(self) -> MoESpec | None:
        """The spec that all MoE layers share, or None for a dense model."""
        return next((layer.ffn for layer in self.layers if isinstance(layer.ffn, MoESpec)), None)

    @property
    def sliding_windows(self) -> list[int]:
        """The window of each of `attention_layers`, with 0 for full attention."""
        return [layer.attention.sliding_window for layer in self.attention_layers]

    @property
    def has_sliding_window(self) -> bool:
        return any(layer.attention.sliding_window for layer in self.layers)

    @property
    def has_plain_attention(self) -> bool:
        """Whether attention is a causal softmax over all keys, with values of the keys' size."""
        has_sinks = any(layer.attention.has_sinks for layer in self.layers)
        return not (self.has_sliding_window or has_sinks or self.latent)

    def get_layer_rope(self, attention: AttentionSpec) -> RopeSpec:
        if attention.sliding_window and self.sliding_rope is not None:
            return self.sliding_rope
        return self.rope

    def shard_for_tp(self, tp_size: int) -> Self:
        """Return the spec with one rank's head counts and intermediate sizes.

        `vocab_size` stays that of the whole model, padded so that all ranks hold equal shards.
        If `tp_size` exceeds `kv_head_count`, adjacent ranks replicate a KV head.
        """
        if tp_size == 1:
            return self
        self._check_tp_size(tp_size)
        layers = [replace(layer, ffn=layer.ffn.shard_for_tp(tp_size)) for layer in self.layers]
        return replace(
            self,
            vocab_size=pad_vocab_size(self.vocab_size, tp_size),
            intermediate_size=self.intermediate_size // tp_size,
            head_count=self.head_count // tp_size,
            kv_head_count=max(self.kv_head_count // tp_size, 1),
            layers=tuple(layers),
            gated_delta=self.gated_delta and self.gated_delta.shard_for_tp(tp_size),
            tp_size=tp_size,
        )

    def partition_experts(self, ep_size: int) -> Self:
        """Return the spec whose experts `shard_for_tp` divides among `ep_size` groups of ranks."""
        if ep_size == 1:
            return self
        if self.moe is None:
            raise ValueError(f"ep_size={ep_size} needs a model with experts, in a native family")
        if self.moe.expert_count % ep_size:
            raise ValueError(f"ep_size={ep_size} must divide the {self.moe.expert_count} experts")
        moe = replace(self.moe, ep_size=ep_size)
        layers = [
            replace(layer, ffn=moe) if isinstance(layer.ffn, MoESpec) else layer
            for layer in self.layers
        ]
        return replace(self, layers=tuple(layers))

    def _check_tp_size(self, tp_size: int) -> None:
        if self.head_count % tp_size:
            raise ValueError(f"tp_size={tp_size} must divide num_attention_heads={self.head_count}")
        if self.kv_head_count % tp_size and tp_size % self.kv_head_count:
            raise ValueError(
                f"tp_size={tp_size} must divide num_key_value_heads={self.kv_head_count} "
                "or be a multiple of it"
            )


def _shard_size(
    intermediate_size: int, shard_count: int, module: str, option: str = "tp_size"
) -> int:
    if intermediate_size % shard_count:
        raise ValueError(
            f"{option}={shard_count} must divide the intermediate size of the {module}, "
            f"{intermediate_size}"
        )
    return intermediate_size // shard_count


def pad_vocab_size(vocab_size: int, tp_size: int) -> int:
    """Round `vocab_size` up so that it splits into `tp_size` aligned shards."""
    if tp_size == 1:
        return vocab_size
    return vocab_size + -vocab_size % (tp_size * VOCAB_SHARD_ALIGNMENT)
