"""The parts of a decoder layer, for autograd.

They must compute the same functions as `rollout.engine.layers` does with the inference kernels.
"""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from rollout.engine.layers.latent_attention import LATENT_NORM_EPS
from rollout.engine.layers.spec import AttentionSpec, ModelSpec, RopeSpec
from rollout.kernels.reference.norm_rope import compute_rope_cos_sin

# Maps queries, keys and values [tokens, heads, head_size] to an output of the queries' shape.
AttentionFunction = Callable[[Tensor, Tensor, Tensor], Tensor]


class NetworkWeights:
    """Applies weights by their module's name."""

    def __init__(self, tensors: dict[str, Tensor], spec: ModelSpec) -> None:
        self.tensors = tensors
        self._eps = spec.rms_norm_eps
        self._norm_weight_offset = spec.norm_weight_offset

    def apply_norm(self, x: Tensor, module: str, eps: float | None = None) -> Tensor:
        weight = self.tensors[f"{module}.weight"]
        if self._norm_weight_offset:
            weight = weight + self._norm_weight_offset
        return functional.rms_norm(x, x.shape[-1:], weight, eps or self._eps)

    def make_linear(self, *modules: str) -> Callable[[Tensor], Tensor]:
        """Return one linear function whose output concatenates those of `modules`."""
        weight = torch.cat([self.tensors[f"{module}.weight"] for module in modules])
        if f"{modules[0]}.bias" not in self.tensors:
            return lambda x: functional.linear(x, weight)
        bias = torch.cat([self.tensors[f"{module}.bias"] for module in modules])
        return lambda x: functional.linear(x, weight) + bias


class RopeRotation:
    """Rotates heads [tokens, heads, head_size] by a prefix of `positions`."""

    def __init__(
        self, rope: RopeSpec, frequencies: Tensor, positions: Tensor, dtype: torch.dtype
    ) -> None:
        self._rotary_size = rope.rotary_size
        # Channels are viewed as `_pair_shape`, in which a pair lies along `_pair_dim`.
        self._pair_shape = (-1, 2) if rope.is_interleaved else (2, -1)
        self._pair_dim = 3 if rope.is_interleaved else 2
        cos_sin = frequencies.new_empty(len(positions), rope.rotary_size)
        compute_rope_cos_sin(positions, frequencies, rope.scale, cos_sin)
        cos, sin = cos_sin.to(dtype)[:, None].chunk(2, dim=2)
        self._cos = torch.stack([cos, cos], self._pair_dim).flatten(2)
        self._signed_sin = torch.stack([-sin, sin], self._pair_dim).flatten(2)

    def rotate_heads(self, x: Tensor) -> Tensor:
        if x.shape[2] > self._rotary_size:
            rotary, unrotated = x.tensor_split([self._rotary_size], dim=2)
            return torch.cat([self.rotate_heads(rotary), unrotated], dim=2)
        swapped_pairs = x.unflatten(2, self._pair_shape).flip(self._pair_dim).flatten(2)
        return torch.addcmul(x * self._cos[: len(x)], swapped_pairs, self._signed_sin[: len(x)])


class RopeFrequencies:
    """Holds the frequencies on the device, since a CUDA graph cannot copy them there."""

    def __init__(self, rope: RopeSpec, device: torch.device) -> None:
        self._rope = rope
        self._frequencies = torch.tensor(rope.frequencies, dtype=torch.float32, device=device)

    def compute_rotation(self, positions: Tensor, dtype: torch.dtype) -> RopeRotation:
        return RopeRotation(self._rope, self._frequencies, positions, dtype)


class TrainableAttention:
    """Grouped-query attention, from the QKV projection to the output projection."""

    def __init__(
        self, weights: NetworkWeights, module: str, spec: ModelSpec, attention_spec: AttentionSpec
    ) -> None:
        self._weights = weights
        self._module = module
        self._spec = spec
        self._attention_spec = attention_spec
        self._qkv_proj = weights.make_linear(*(f"{module}.{name}_proj" for name in "qkv"))
        self._o_proj = weights.make_linear(f"{module}.o_proj")

    def forward(self, x: Tensor, rotation: RopeRotation, attend: AttentionFunction) -> Tensor:
        spec = self._spec
        heads = self._qkv_proj(x).unflatten(1, (-1, spec.head_size))
        query_count = heads.shape[1] - 2 * spec.kv_head_count
        head_counts = [query_count, spec.kv_head_count, spec.kv_head_count]
        queries, keys, values = heads.split(head_counts, dim=1)
        gates = None
        if spec.has_attention_gate:
            queries, gates = queries.unflatten(1, (-1, 2)).unbind(2)
        queries = self._normalize_and_rotate(queries, "q_norm", rotation)
        keys = self._normalize_and_rotate(keys, "k_norm", rotation)
        output = attend(queries, keys, values)
        if gates is not None:
            output = output * gates.sigmoid()
        return self._o_proj(output.flatten(1))

    def project_kv(self, x: Tensor, rotation: RopeRotation) -> tuple[Tensor, Tensor]:
        """Return the keys and values of tokens that have no queries."""
        kv_proj = self._weights.make_linear(f"{self._module}.k_proj", f"{self._module}.v_proj")
        keys, values = kv_proj(x).unflatten(1, (-1, self._spec.head_size)).chunk(2, dim=1)
        return self._normalize_and_rotate(keys, "k_norm", rotation), values

    def _normalize_and_rotate(self, x: Tensor, norm_name: str, rotation: RopeRotation) -> Tensor:
        if self._attention_spec.has_qk_norm:
            x = self._weights.apply_norm(x, f"{self._module}.{norm_name}")
        return rotation.rotate_heads(x) if self._attention_spec.use_rope else x


class TrainableLatentAttention:
    """Multi-head latent attention, with the KV up-projection absorbed into queries and outputs."""

    def __init__(self, weights: NetworkWeights, module: str, spec: ModelSpec) -> None:
        assert spec.latent is not None
        self._weights = weights
        self._module = module
        self._spec = spec
        self._latent = spec.latent
        self._q_proj = weights.make_linear(
            f"{module}.q_a_proj" if spec.latent.query_rank else f"{module}.q_proj"
        )
        self._kv_proj = weights.make_linear(f"{module}.kv_a_proj_with_mqa")
        self._o_proj = weights.make_linear(f"{module}.o_proj")
        kv_up = weights.tensors[f"{module}.kv_b_proj.weight"].unflatten(0, (spec.head_count, -1))
        self._key_up, self._value_up = kv_up.tensor_split([spec.latent.nope_size], dim=1)

    def forward(self, x: Tensor, rotation: RopeRotation, attend: AttentionFunction) -> Tensor:
        kv_rank = self._latent.kv_rank
        latents, rotary_keys = self._kv_proj(x)[:, None].tensor_split([kv_rank], dim=2)
        latents = self._apply_latent_norm(latents, "kv_a_layernorm")
        keys = torch.cat([latents, rotation.rotate_heads(rotary_keys)], dim=2)
        output_latents = attend(self._compute_queries(x, rotation), keys, keys)[..., :kv_rank]
        output = torch.einsum("thr,hvr->thv", output_latents, self._value_up)
        return self._o_proj(output.flatten(1))

    def _compute_queries(self, x: Tensor, rotation: RopeRotation) -> Tensor:
        queries = self._q_proj(x)
        if self._latent.query_rank:
            q_b_proj = self._weights.make_linear(f"{self._module}.q_b_proj")
            queries = q_b_proj(self._apply_latent_norm(queries, "q_a_layernorm"))
        heads = queries.unflatten(1, (self._spec.head_count, -1))
        unrotated, rotary = heads.tensor_split([self._latent.nope_size], dim=2)
        absorbed = torch.einsum("thn,hnr->thr", unrotated, self._key_up)
        # Attention divides the scores by sqrt(head_size).
        scale: float = self._latent.softmax_scale * self._spec.head_size**0.5
        return torch.cat([absorbed, rotation.rotate_heads(rotary)], dim=2) * scale

    def _apply_latent_norm(self, x: Tensor, norm_name: str) -> Tensor:
        return self._weights.apply_norm(x, f"{self._module}.{norm_name}", LATENT_NORM_EPS)


class TrainableMLP:
    """Computes `down_proj(silu(gate_proj(x)) * up_proj(x))`."""

    def __init__(self, weights: NetworkWeights, module: str) -> None:
        self._gate_proj = weights.make_linear(f"{module}.gate_proj")
        self._up_proj = weights.make_linear(f"{module}.up_proj")
        self._down_proj = weights.make_linear(f"{module}.down_proj")

    def forward(self, x: Tensor) -> Tensor:
        return self._down_proj(functional.silu(self._gate_proj(x)) * self._up_proj(x))
