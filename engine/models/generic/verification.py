"""The start-up comparison of the generic backend with transformers' eager implementation.

It uses random weights, so it also covers an engine that gets its weights later from a trainer.
"""

import torch
from torch import Tensor

from rollout.engine.layers.context import Activations, LayerContext
from rollout.engine.layers.weight_table import WeightTable
from rollout.engine.models.generic.model import TransformersModel
from rollout.engine.models.generic.modules import LMHead, create_model
from rollout.engine.models.generic.weights import TransformersWeights
from rollout.kernels.tables import (
    CAUSAL_ANCESTOR_MASK,
    NO_SPLIT,
    AttentionMetadata,
    LayerKV,
    TokenBatch,
)

TOKEN_COUNT = 16  # They fill one page.
PAGE = 1
# The error may be the sum of these. A trainer in this process may have enabled TF32.
BASE_RELATIVE_ERROR = 1e-2
ROUNDING_ERROR_FACTOR = 2
# Small norm weights keep a deep random model from amplifying rounding errors.
VECTOR_MEAN = 0.5
VECTOR_STD = 0.05


def verify_against_eager(
    model: TransformersModel, weights: TransformersWeights, context: LayerContext
) -> None:
    """Overwrite `weights`, and raise ValueError unless `model` gives transformers' logits."""
    table = weights.table
    _fill_with_random_values(table)
    token_ids = torch.arange(TOKEN_COUNT, device=table.device) * 7 % len(weights.embedding.weight)
    try:
        expected = _compute_eager_logits(weights, context, token_ids)
        actual = _compute_paged_logits(model, weights, context, token_ids)[:, : expected.shape[1]]
    except (AttributeError, IndexError, KeyError, TypeError) as error:
        raise ValueError(f"the generic backend cannot run this model: {error!r}") from error
    relative_error = _measure_relative_error(actual, expected)

    # How much a model amplifies rounding errors depends on its depth, its norms and its routers.
    for tensor in table.tensors.values():
        tensor[::2] *= 1 + torch.finfo(table.dtype).eps
    perturbed = _compute_eager_logits(weights, context, token_ids)
    rounding_error = _measure_relative_error(perturbed, expected)
    max_error = BASE_RELATIVE_ERROR + ROUNDING_ERROR_FACTOR * rounding_error
    if not relative_error <= max_error:
        raise ValueError(
            "the generic backend cannot run this model: its logits differ from those of "
            f"transformers by a relative error of {relative_error:.2g}, above {max_error:.2g}"
        )


def _measure_relative_error(logits: Tensor, expected: Tensor) -> float:
    """Return the median over tokens, since rounding may route single tokens to other experts."""
    return float(((logits - expected).std(1) / expected.std(1)).median())


def _fill_with_random_values(table: WeightTable) -> None:
    """Replicated weights are equal on all ranks, since each weight has its own seed."""
    generator = torch.Generator(table.device)
    for seed, (name, tensor) in enumerate(table.tensors.items()):
        generator.manual_seed(seed)
        if tensor.ndim == 2:
            tensor.normal_(0, max(table.shards[name].full_shape) ** -0.5, generator=generator)
        else:
            tensor.normal_(
                0 if name.endswith("bias") else VECTOR_MEAN, VECTOR_STD, generator=generator
            )


def _compute_eager_logits(
    weights: TransformersWeights, context: LayerContext, token_ids: Tensor
) -> Tensor:
    eager_model = create_model(
        weights, context, attention_implementation="eager", experts_implementation="eager"
    )
    lm_head = LMHead(eager_model.get_output_embeddings(), weights.lm_head, context)
    lm_head.out = token_ids.new_empty(TOKEN_COUNT, weights.spec.vocab_size, dtype=torch.float32)
    eager_model.set_submodule(weights.lm_head_name, lm_head)
    logits: Tensor = eager_model(input_ids=token_ids[None], use_cache=False).logits[0]
    return logits


def _compute_paged_logits(
    model: TransformersModel, weights: TransformersWeights, context: LayerContext, token_ids: Tensor
) -> Tensor:
    """Pack the tokens in reverse order, which exposes any mixing of tokens outside attention."""
    spec = weights.spec
    dtype = weights.table.dtype
    device = token_ids.device

    def allocate_zeros(element_type: torch.dtype, /, *shape: int) -> Tensor:
        return torch.zeros(shape, dtype=element_type, device=device)

    positions = torch.arange(TOKEN_COUNT, dtype=torch.int32, device=device).flip(0)
    zeros = torch.zeros_like(positions)
    tokens = TokenBatch(
        token_id=token_ids.flip(0).int(),
        row=zeros,
        position=positions,
        kv_index=positions,
        ancestor_mask=torch.full_like(positions, CAUSAL_ANCESTOR_MASK),
        slot=PAGE * TOKEN_COUNT + positions,
        prefix_hash=zeros.long(),
        parent=zeros,
    )
    work_items = [(index, 1, 0, 0, TOKEN_COUNT - index, NO_SPLIT) for index in range(TOKEN_COUNT)]
    metadata = AttentionMetadata(tile_items=positions.new_tensor(work_items))
    page_table = positions.new_tensor([[PAGE]])

    def run_attention(queries: Tensor, kv: LayerKV, sliding_window: int, out: Tensor) -> None:
        context.ops.run_paged_attention(
            queries, kv, page_table, tokens, metadata, sliding_window, out
        )

    keys, values = allocate_zeros(
        dtype, 2, PAGE + 1, spec.kv_head_count, TOKEN_COUNT, spec.head_size
    )
    kv_caches = [LayerKV(k=keys, v=values)] * spec.layer_count
    activations = Activations.allocate(spec, dtype, TOKEN_COUNT, allocate_zeros)
    model.forward(tokens, kv_caches, activations, run_attention)
    logits = allocate_zeros(torch.float32, TOKEN_COUNT, spec.vocab_size)
    model.compute_logits(activations.normed, logits)
    return logits.flip(0)
