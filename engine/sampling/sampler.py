"""Samples a token from each row of logits, inside the decode graph."""

from torch import Tensor

from rollout.kernels.ops import KernelOps
from rollout.kernels.tables import PagedTokenIds, RequestState, SamplerOutput, TokenBatch


class Sampler:
    """Takes `argmax(logits / temperature + noise)` over the token ids that truncation keeps.

    The Gumbel noise is keyed by the request's seed, the hash of the prefix and the token id. So
    batching, chunking, preemption, tensor parallelism and speculation change a seeded sample only
    through rounding.
    """

    def __init__(
        self, ops: KernelOps, request_state: RequestState, paged_token_ids: PagedTokenIds
    ) -> None:
        self._ops = ops
        self._request_state = request_state
        self._paged_token_ids = paged_token_ids

    def sample_tokens(
        self, logits: Tensor, tokens: TokenBatch, output: SamplerOutput, workspace: Tensor
    ) -> None:
        """Apply biases and penalties to `logits` in place, and fill `output`."""
        self._ops.apply_penalties_and_bias(
            logits, tokens, self._request_state, self._paged_token_ids, workspace
        )
        self._ops.compute_top_k_top_p_thresholds(
            logits, tokens, self._request_state, workspace, output.logit_threshold
        )
        self._ops.sample_tokens(logits, tokens, self._request_state, workspace, output)
