"""Options of the norm, RoPE and activation kernels. The defaults compute a Llama layer."""

from typing import Literal, NamedTuple

from torch import Tensor

from rollout.kernels.peer_buffers import PeerBuffers

# The function that a gated MLP applies to its gate projection.
Activation = Literal["silu", "gelu_tanh"]


class NormOptions(NamedTuple):
    """Variants of `apply_add_rms_norm`. The addend is the sum of the partial sums and the bias."""

    weight_offset: float = 0.0  # added to `weight` and to `addend_norm_weight`, in fp32
    addend_norm_weight: Tensor | None = None  # if set, the addend is RMS-normalized first
    addend_scale: float = 1.0
    output_scale: float = 1.0
    # If set, the rows that all ranks have just published replace this rank's partial sums.
    peers: PeerBuffers | None = None


class QKOptions(NamedTuple):
    """Variants of the query and key transformations of `apply_rope_and_store_kv`."""

    norm_weight_offset: float = 0.0  # added to `qk_norm_weights`, in fp32
    # [token_count, 2], from `compute_qk_mean_squares`. If set, each norm spans all heads.
    mean_squares: Tensor | None = None
    is_rope_interleaved: bool = False  # RoPE pairs adjacent channels, not the two halves
    query_scale: float = 1.0
    # [token_count, query_size]. If given, each query head of the projection is followed by its
    # output gate, which is written here.
    output_gates: Tensor | None = None


class DraftInputOptions(NamedTuple):
    """Variants of `prepare_draft_inputs`."""

    norm_weight_offset: float = 0.0  # added to `norm_weights`, in fp32
    is_hidden_state_first: bool = False  # swaps the two halves of `out`


class LatentWeights(NamedTuple):
    """The weights and options of the kernels around one layer's multi-head latent attention."""

    # Views of the KV up-projection. Each head's matrix is contiguous.
    key_up: Tensor  # [head_count, size of the key's part without RoPE, latent_size]
    value_up: Tensor  # [head_count, value_size, latent_size]
    kv_norm: Tensor  # [latent_size]
    query_norm: Tensor | None  # None unless the queries also have a latent
    eps: float
    is_rope_interleaved: bool
    query_scale: float


DEFAULT_DRAFT_INPUT_OPTIONS = DraftInputOptions()
DEFAULT_NORM_OPTIONS = NormOptions()
DEFAULT_QK_OPTIONS = QKOptions()
