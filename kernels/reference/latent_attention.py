"""The projections around multi-head latent attention."""

import torch
from torch import Tensor

from rollout.kernels.layer_options import LatentWeights
from rollout.kernels.reference.norm_rope import add_partial_sums, apply_rms_norm, apply_rope
from rollout.kernels.tables import LayerKV


def store_latent_kv(
    partial_sums: Tensor,
    weights: LatentWeights,
    cos_sin: Tensor,
    slots: Tensor,
    kv: LayerKV,
    query_latents: Tensor,
) -> None:
    _, _, page_size, head_size = kv.k.shape
    projection = add_partial_sums(partial_sums, None)
    latents, rotary_keys = projection[:, None, -head_size:].tensor_split([kv.v.shape[3]], dim=2)
    latents = apply_rms_norm(latents, weights.kv_norm, weights.eps)
    rotary_keys = apply_rope(rotary_keys, cos_sin, weights.is_rope_interleaved)
    keys = torch.cat([latents, rotary_keys], dim=2)
    kv.k[slots // page_size, :, slots % page_size] = keys.to(kv.k.dtype)
    if weights.query_norm is not None:
        unnormalized = projection[:, :-head_size]
        query_latents.copy_(apply_rms_norm(unnormalized, weights.query_norm, weights.eps))


def absorb_queries(
    partial_sums: Tensor, weights: LatentWeights, cos_sin: Tensor, queries: Tensor
) -> None:
    head_count, nope_size, _ = weights.key_up.shape
    query_size = head_count * (nope_size + cos_sin.shape[1])
    heads = add_partial_sums(partial_sums, None)[:, :query_size].unflatten(1, (head_count, -1))
    nope_queries, rotary_queries = heads.tensor_split([nope_size], dim=2)
    absorbed = torch.einsum("thn,hnl->thl", nope_queries, weights.key_up.float())
    rotary_queries = apply_rope(rotary_queries, cos_sin, weights.is_rope_interleaved)
    queries.copy_(torch.cat([absorbed, rotary_queries], dim=2) * weights.query_scale)


def expand_values(latent_outputs: Tensor, weights: LatentWeights, out: Tensor) -> None:
    out.copy_(torch.einsum("thl,hvl->thv", latent_outputs.float(), weights.value_up.float()))
