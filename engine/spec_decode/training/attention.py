"""Differentiable attention over the packed windows of a training batch."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from rollout.engine.spec_decode.training.feature_buffer import TrainingBatch
from rollout.engine.spec_decode.training.replay_buffer import MAX_WINDOW_TOKEN_COUNT

QUERY_BLOCK_SIZE = 128  # divides MAX_WINDOW_TOKEN_COUNT
MASKED_LOGIT = -1e4
# A step unrolls one draft pass for each entry, on the batch's first tokens: their count is the
# batch size divided by the entry. Seven passes thus cost as much as three on the whole batch.
PASS_BATCH_DIVISORS = (1, 2, 2, 4, 4, 4, 4)
UNROLLED_TOKEN_RATIO = sum(1 / divisor for divisor in PASS_BATCH_DIVISORS)


def get_pass_token_counts(batch: TrainingBatch) -> list[int]:
    return [len(batch.positions) // divisor for divisor in PASS_BATCH_DIVISORS]


class AttentionBands:
    """Splits queries into blocks, and gives each block the band of keys that its windows can hold.

    The block size divides `token_count_divisor`.
    """

    def __init__(self, batch: TrainingBatch, token_count_divisor: int) -> None:
        token_count = len(batch.positions)
        self._batch = batch
        self._dtype = batch.aux_hidden_states.dtype
        self._block_size = math.gcd(token_count, token_count_divisor, QUERY_BLOCK_SIZE)
        self._lookback = min(MAX_WINDOW_TOKEN_COUNT, token_count - self._block_size)
        band_size = self._lookback + self._block_size
        band_indices = torch.arange(band_size, device=batch.positions.device)
        # The query's batch index minus the key's, for the keys of a band and of the block itself.
        self.distances = band_indices[self._lookback :, None] - band_indices
        self.block_distances = self.distances[:, self._lookback :]

    def compute_band_bias(self, window_starts: Tensor, min_positions: Tensor | None) -> Tensor:
        """Return a bias [blocks, block_size, band_size], which is not causal.

        It masks the keys before each query's entry of `window_starts` and of `min_positions`.
        """
        batch = self._batch
        indices = torch.arange(len(window_starts), device=window_starts.device)
        is_visible = self.distances <= self.split_blocks(indices - window_starts)[..., None]
        if min_positions is not None:
            key_positions = self.split_bands(batch.positions)
            is_visible &= self.split_blocks(min_positions)[..., None] <= key_positions[:, None]
        # A key that represents n tokens gets n times the attention weight.
        log_weights = batch.importance_weights.float().log().to(self._dtype)
        return self.split_bands(log_weights)[:, None] + self.convert_mask(~is_visible)

    def convert_mask(self, is_masked: Tensor) -> Tensor:
        """Return the bias that hides the masked keys."""
        return is_masked.to(self._dtype) * MASKED_LOGIT

    def split_blocks(self, x: Tensor) -> Tensor:
        """[tokens, ...] to [blocks, block_size, ...]."""
        return x.unflatten(0, (-1, self._block_size))

    def split_bands(self, x: Tensor) -> Tensor:
        """[tokens, ...] to [blocks, lookback + block_size, ...], with zeros before token 0."""
        padded = torch.cat([x.new_zeros(self._lookback, *x.shape[1:]), x])
        band_size = self._lookback + self._block_size
        return padded.unfold(0, band_size, self._block_size).movedim(-1, 1)

    def run_attention(self, queries: Tensor, block_kv: Tensor, bias: Tensor) -> Tensor:
        """Return an output of the shape of `queries`, which is [tokens, heads, head_size].

        `block_kv` is [blocks, keys, 2 * kv_heads, head_size], with the values after the keys.
        """
        _, head_count, head_size = queries.shape
        block_keys, block_values = block_kv.transpose(1, 2).chunk(2, dim=1)
        block_count, kv_head_count = block_keys.shape[:2]
        # The query heads of a GQA group are folded into the token dimension.
        gqa_group_size = head_count // kv_head_count
        block_queries = self.split_blocks(queries).transpose(1, 2)
        block_queries = block_queries.reshape(block_count, kv_head_count, -1, head_size)
        output = functional.scaled_dot_product_attention(
            block_queries, block_keys, block_values, bias.repeat(1, gqa_group_size, 1)[:, None]
        )
        output = output.unflatten(2, (gqa_group_size, -1)).permute(0, 3, 1, 2, 4)
        return output.reshape(queries.shape)


class UnrolledAttention:
    """One layer's attention in EAGLE-3's training-time test, called for each draft pass in order.

    A pass may cover only a prefix of the previous pass's tokens.

    In pass d, the token at index i attends to the keys of pass 0 up to index i - d, where drafting
    started, and to one key from each later pass. That is what it sees during inference.
    """

    def __init__(self, batch: TrainingBatch, sliding_window: int) -> None:
        self._bands = AttentionBands(batch, get_pass_token_counts(batch)[-1])
        min_positions = batch.positions - (sliding_window - 1) if sliding_window else None
        self._band_bias = self._bands.compute_band_bias(batch.window_starts, min_positions)
        # Keys and values, concatenated on the head dimension.
        self._first_pass_kv: Tensor | None = None
        self._later_pass_kvs: list[Tensor] = []

    def run_next_pass(self, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        bands = self._bands
        token_count = len(queries)
        block_count = len(bands.split_blocks(queries))
        kv = torch.cat([keys, values], dim=1)
        if self._first_pass_kv is None:
            self._first_pass_kv = bands.split_bands(kv)
        else:
            # Shift the earlier passes like the hidden states, so that each stays on the diagonal.
            self._later_pass_kvs = [
                earlier_kv[:token_count].roll(1, 0) for earlier_kv in self._later_pass_kvs
            ]
            self._later_pass_kvs.append(kv)
        depth = len(self._later_pass_kvs)
        later_blocks = [bands.split_blocks(later_kv) for later_kv in self._later_pass_kvs]
        block_kv = torch.cat([self._first_pass_kv[:block_count], *later_blocks], dim=1)

        diagonal_bias = bands.convert_mask(bands.block_distances != 0).expand(block_count, -1, -1)
        causal_bias = self._band_bias[:block_count] + bands.convert_mask(bands.distances < depth)
        bias = torch.cat([causal_bias, *[diagonal_bias] * depth], dim=2)
        return bands.run_attention(queries, block_kv, bias)
