"""Turns a drafter's logits into the nodes of each row's draft tree."""

from torch import Tensor

from rollout.engine.distributed.communicator import Communicator
from rollout.engine.scheduler.draft_tree import DraftTreeShape
from rollout.engine.spec_decode.drafter import StepBuffers
from rollout.engine.spec_decode.ngram import NgramBias
from rollout.kernels.ops import get_ops
from rollout.kernels.tables import NgramState, SamplerOutput, TokenBatch
from rollout.kernels.workspace import view_workspace


class TreeBuilder:
    """Applies the n-gram bias and the sampling noise, and adds the best candidates as nodes.

    Tensor-parallel ranks that verified different draft tokens would corrupt the target's
    all-reduce, so the first rank broadcasts its candidates. With `columns`, each rank has only
    those columns of the logits, and all ranks merge the same gathered candidates instead.
    """

    def __init__(
        self,
        *,
        vocab_ids: Tensor,
        candidates: Tensor,
        ngram_state: NgramState | None,
        vocab_limit: int,
        step_buffers: StepBuffers,
        communicator: Communicator | None,
        columns: range | None = None,
    ) -> None:
        self._columns = columns
        self._vocab_ids = vocab_ids if columns is None else vocab_ids[columns.start : columns.stop]
        self.column_count = len(self._vocab_ids)
        self._workspace = step_buffers.workspace
        self._candidates = candidates
        self._vocab_limit = vocab_limit
        self._request_state = step_buffers.request_state
        self._paged_token_ids = step_buffers.paged_token_ids
        self._communicator = communicator
        self._ops = get_ops(candidates.device)
        self.ngram_bias: NgramBias | None = None
        if ngram_state is not None:
            self.ngram_bias = NgramBias(ngram_state, self._request_state, self._paged_token_ids)

    def add_nodes(
        self,
        logits: Tensor,
        tree: DraftTreeShape,
        parent_nodes: range,
        child_nodes: range,
        tokens: TokenBatch,
    ) -> None:
        """Set `child_nodes` in `tokens`. `logits` has a row for each token of `parent_nodes`."""
        row_count = len(tokens.token_id) // tree.node_count
        parent_start = parent_nodes.start * row_count
        parent_end = parent_nodes.stop * row_count
        if self.ngram_bias is not None:
            self.ngram_bias.add_biases(logits, parent_start, tokens, self._columns)
        candidates = self._candidates[parent_start:parent_end]
        parents = tokens.slice_range(parent_start, parent_end)
        self._find_candidates(logits, tree.top_k, parents, candidates)
        self._ops.add_draft_nodes(
            self._candidates, child_nodes, row_count, tokens, self._paged_token_ids
        )

    def record_accepted_tokens(
        self, tree: DraftTreeShape, tokens: TokenBatch, sampled: SamplerOutput
    ) -> None:
        if self.ngram_bias is not None:
            self.ngram_bias.insert_accepted_tokens(tree, tokens, sampled, self._candidates)

    def _find_candidates(
        self, logits: Tensor, top_k: int, parents: TokenBatch, candidates: Tensor
    ) -> None:
        communicator = self._communicator
        requests = self._request_state
        arguments = (logits, self._vocab_ids, self._vocab_limit, top_k, parents, requests)
        if communicator is None or self._columns is None:
            self._ops.find_draft_candidates(*arguments, candidates)
            if communicator is not None:
                communicator.broadcast(candidates)
            return
        shortlists = view_workspace(
            self._workspace, candidates.dtype, communicator.size, *candidates.shape
        )
        local_shortlist = shortlists[communicator.rank]
        self._ops.find_draft_candidates(*arguments, local_shortlist, is_shortlist=True)
        communicator.all_gather(shortlists, local_shortlist)
        self._ops.merge_draft_shortlists(shortlists, top_k, parents, requests, candidates)
