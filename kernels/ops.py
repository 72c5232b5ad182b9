"""The kernel interface, and the selection of its implementation for a device."""

from typing import Protocol

import torch
from torch import Tensor

from rollout.kernels.fp8 import QuantizedTensor
from rollout.kernels.gated_delta import (
    GatedDeltaActivations,
    GatedDeltaMetadata,
    GatedDeltaWeights,
    RecurrentState,
)
from rollout.kernels.grammar import GrammarState
from rollout.kernels.layer_options import (
    DEFAULT_DRAFT_INPUT_OPTIONS,
    DEFAULT_NORM_OPTIONS,
    DEFAULT_QK_OPTIONS,
    Activation,
    DraftInputOptions,
    LatentWeights,
    NormOptions,
    QKOptions,
)
from rollout.kernels.logprob_details import LogprobDetails
from rollout.kernels.lora import LoraBatch, LoraWeights
from rollout.kernels.moe import MoEWeights
from rollout.kernels.peer_buffers import PeerBuffers
from rollout.kernels.tables import (
    AttentionMetadata,
    DraftFeatures,
    LayerKV,
    NgramState,
    PagedTokenIds,
    RequestState,
    SamplerOutput,
    TokenBatch,
)
from rollout.kernels.tuned_configs import NO_TUNED_CONFIGS, TunedConfigs

# An input or weight of a linear layer: a QuantizedTensor for quantized ops, otherwise a Tensor.
GemmOperand = Tensor | QuantizedTensor


class KernelOps(Protocol):
    """The operations of a step. `gpu` implements them in Triton, and `reference` in torch.

    `workspace` is a byte buffer for temporary tensors. A returned tensor may be a view of it, and
    is then valid only until the next op that uses the workspace.
    """

    def run_linear(self, x: GemmOperand, weight: GemmOperand, workspace: Tensor) -> Tensor:
        """Return the partial sums of `x @ weight.T`, [split_k, M, N]. The next op adds them."""

    def run_swiglu_linear(
        self,
        x: GemmOperand,
        weight: GemmOperand,
        bias: Tensor | None,
        workspace: Tensor,
        out: Tensor,
        activation: Activation = "silu",
    ) -> None:
        """Write `activation(gate) * up` to `out`. `weight` has the gate rows, then the up rows."""

    def add_lora_delta(
        self, x: Tensor, weights: LoraWeights, batch: LoraBatch, partial_sums: Tensor
    ) -> None:
        """Add each token's `x @ a.T @ b.T` to the result of the `run_linear` just before."""

    def apply_lora_swiglu(
        self,
        x: Tensor,
        weights: LoraWeights,
        batch: LoraBatch,
        partial_sums: Tensor,
        bias: Tensor | None,
        out: Tensor,
        activation: Activation,
    ) -> None:
        """Complete the `run_linear` just before as `run_swiglu_linear` would, with the adapters."""

    def compute_logits(self, x: Tensor, weight: Tensor, out: Tensor) -> None:
        """Write `x @ weight.T` to `out`, without rounding the result below fp32."""

    def run_fused_moe(
        self,
        x: Tensor,
        weights: MoEWeights,
        slots: Tensor,
        page_size: int,
        routed_experts: Tensor | None,
        workspace: Tensor,
    ) -> Tensor:
        """Return each token's weighted expert outputs, [top_k, token_count, hidden_size].

        Experts are in order of descending selection score. Their ids are written to each token's
        slot in `routed_experts`, [slot_count, top_k]. Padding tokens use no expert and get zeros.
        The result may be a view of the start of `workspace`.
        """

    def add_shared_expert_output(
        self, partial_sums: Tensor, x: Tensor, gate_weight: Tensor | None, out: Tensor
    ) -> None:
        """Add `partial_sums` to `out`, multiplied by `sigmoid(x @ gate_weight.T)` if it is set."""

    def publish_partial_sums(self, partial_sums: Tensor, peers: PeerBuffers) -> None:
        """Start an all-reduce. An `apply_add_rms_norm` with `options.peers` must complete it."""

    def apply_add_rms_norm(
        self,
        partial_sums: Tensor | None,
        bias: Tensor | None,
        residual: Tensor,
        weight: Tensor | None,
        eps: float,
        out: GemmOperand,
        options: NormOptions = DEFAULT_NORM_OPTIONS,
    ) -> None:
        """Add `partial_sums` and `bias` to `residual` in place, and write its RMS norm to `out`.

        With `weight=None`, `out` gets the new residual without normalization.
        """

    def compute_qk_mean_squares(
        self,
        partial_sums: Tensor,
        bias: Tensor | None,
        query_size: int,
        scale: float,
        out: Tensor,
    ) -> None:
        """Write the mean square of Q and that of K, times `scale`, to `out`, [token_count, 2].

        `partial_sums` and `bias` are those of a QKV projection with `query_size` query columns.
        """

    def compute_rope_cos_sin(
        self, positions: Tensor, inv_freq: Tensor, scale: float, out: Tensor
    ) -> None:
        """Write each position's cosines, then its sines, to `out`, multiplied by `scale`."""

    def apply_rope_and_store_kv(
        self,
        partial_sums: Tensor,
        bias: Tensor | None,
        qk_norm_weights: Tensor | None,
        eps: float,
        cos_sin: Tensor | None,
        slots: Tensor,
        kv: LayerKV,
        queries: Tensor,
        options: QKOptions = DEFAULT_QK_OPTIONS,
    ) -> None:
        """Split a QKV projection, apply RoPE, write Q to `queries`, and store K and V at `slots`.

        `qk_norm_weights` is [2, head_size]: the RMS norm weight of Q, then that of K. With
        `options.mean_squares`, it has a row for each query head, then for each key head.
        RoPE rotates the first `cos_sin.shape[1]` channels of a head, or none if `cos_sin=None`.
        """

    def store_latent_kv(
        self,
        partial_sums: Tensor,
        weights: LatentWeights,
        cos_sin: Tensor,
        slots: Tensor,
        kv: LayerKV,
        query_latents: Tensor,
    ) -> None:
        """Store the last columns of `partial_sums` at `slots`, as [normalized latent, rotated key].

        With `weights.query_norm`, the other columns are normalized and written to `query_latents`.
        """

    def absorb_queries(
        self, partial_sums: Tensor, weights: LatentWeights, cos_sin: Tensor, queries: Tensor
    ) -> None:
        """Map the heads in the first columns of `partial_sums` to `queries` for the stored keys.

        A head's first part is multiplied by `weights.key_up`, and RoPE rotates the rest.
        """

    def expand_values(self, latent_outputs: Tensor, weights: LatentWeights, out: Tensor) -> None:
        """Multiply each head's attention output by its `weights.value_up`."""

    def get_max_tile_tokens(self, gqa_group_size: int, is_prefill: bool) -> int:
        """Return the maximum number of tokens in one attention work item."""

    def run_paged_attention(
        self,
        queries: Tensor,
        kv: LayerKV,
        page_table: Tensor,
        tokens: TokenBatch,
        metadata: AttentionMetadata,
        sliding_window: int,
        out: Tensor,
    ) -> None:
        """Attend from each token to itself and its ancestors. `sliding_window=0` is unlimited."""

    def compute_window_slots(
        self,
        page_tables: Tensor,
        rows: Tensor,
        kv_indices: Tensor,
        slots: Tensor,
        page_size: int,
        out: Tensor,
    ) -> None:
        """Write the slot of token t in `page_tables[g]` to `out[g, t]`.

        `slots` are those of the first cache group. One that is -1 or in the null page is copied.
        """

    def apply_output_gate(self, gates: Tensor, output: Tensor) -> None:
        """Multiply `output` by `sigmoid(gates)` in place."""

    def prepare_gated_delta_tiles(
        self, tokens: TokenBatch, row_slots: Tensor, tiles: Tensor
    ) -> None:
        """Describe each row's chain in a decode step as one tile of `GatedDeltaMetadata`."""

    def run_gated_delta(
        self,
        partial_sums: Tensor,
        weights: GatedDeltaWeights,
        state: RecurrentState,
        metadata: GatedDeltaMetadata,
        activations: GatedDeltaActivations,
        workspace: Tensor,
    ) -> None:
        """Compute `activations.output` from a layer's input projection, and extend its `state`."""

    def fold_gated_delta_state(
        self, state: RecurrentState, tiles: Tensor, token_rows: Tensor, row_lengths: Tensor
    ) -> None:
        """Advance all layers' matrices of each row whose accepted tokens complete an interval."""

    def prepare_decode_tokens(
        self,
        batch_rows: Tensor,
        requests: RequestState,
        history: PagedTokenIds,
        node_count: int,
        tokens: TokenBatch,
    ) -> None:
        """Fill `tokens` with a chain for each of `batch_rows`, rooted at the row's last token.

        `add_draft_nodes` then chooses the id and the parent of each draft token. Finished rows,
        padding rows, and draft tokens beyond a row's `max_length` become padding tokens.
        """

    def advance_grammar_states(
        self,
        tokens: TokenBatch,
        root_count: int,
        requests: RequestState,
        history: PagedTokenIds,
        grammars: GrammarState,
        vocab_size: int,
    ) -> None:
        """Write each token's `token_state`, and advance the rows to their roots.

        The first `root_count` tokens are roots. Tokens without an automaton get the dead state.
        """

    def apply_grammar_masks(
        self, logits: Tensor, tokens: TokenBatch, grammars: GrammarState
    ) -> None:
        """Set the logits of the ids that lead from `token_state` to the dead state to -inf."""

    def apply_token_bitmasks(self, logits: Tensor, token_indices: Tensor, bitmasks: Tensor) -> None:
        """Set the logits of `token_indices[i]` to -inf where `bitmasks[i]` has a zero bit."""

    def apply_penalties_and_bias(
        self,
        logits: Tensor,
        tokens: TokenBatch,
        requests: RequestState,
        history: PagedTokenIds,
        workspace: Tensor,
    ) -> None:
        """Apply the logit bias, the penalties and `min_length` to `logits`, in that order.

        Penalties count the generated tokens among each token and its ancestors.
        """

    def compute_top_k_top_p_thresholds(
        self,
        logits: Tensor,
        tokens: TokenBatch,
        requests: RequestState,
        workspace: Tensor,
        out: Tensor,
    ) -> None:
        """Write the smallest logit that passes top-k, then top-p, then min-p. Ties pass too."""

    def sample_tokens(
        self,
        logits: Tensor,
        tokens: TokenBatch,
        requests: RequestState,
        workspace: Tensor,
        sampled: SamplerOutput,
    ) -> None:
        """Sample `argmax(logits / temperature + Gumbel noise)`, with its logprob and the entropy.

        Logits below `sampled.logit_threshold` are excluded.
        """

    def summarize_logits_shard(
        self,
        logits: Tensor,
        token_ids: range,
        tokens: TokenBatch,
        requests: RequestState,
        workspace: Tensor,
        sampled: SamplerOutput,
        summaries: Tensor,
    ) -> None:
        """Run the part of `sample_tokens` that reads the logits, for one shard of the vocabulary.

        The first columns of `logits` belong to `token_ids`, whose start is a multiple of 4, and the
        rest is ignored. `summaries` is [token_count, SHARD_SUMMARY_FIELD_COUNT].
        """

    def sample_from_summaries(
        self, summaries: Tensor, tokens: TokenBatch, requests: RequestState, sampled: SamplerOutput
    ) -> None:
        """Complete `sample_tokens` from the stacked summaries of all shards, in token id order."""

    def accept_and_append_tokens(
        self,
        tokens: TokenBatch,
        sampled: SamplerOutput,
        requests: RequestState,
        history: PagedTokenIds,
        node_count: int,
    ) -> None:
        """Append each row's sampled tokens, starting at the root of its tree, and check for stops.

        If a node's sampled token equals the draft token of one of its children, that child is
        accepted and its sampled token is appended next.
        """

    def record_logprob_details(
        self,
        logits: Tensor,
        tokens: TokenBatch,
        requests: RequestState,
        sampled: SamplerOutput,
        selection: Tensor,
        workspace: Tensor,
        out: LogprobDetails,
    ) -> None:
        """Write the top logprobs and the sampling mask of each accepted token to `out`.

        `selection` says which of them each row of the batch needs. Top logprobs are of the same
        distribution as `sampled.logprob`, in descending order of logit, then of id.
        """

    def prepare_draft_inputs(
        self,
        tokens: TokenBatch,
        embedding: Tensor,
        batch_hidden_states: Tensor,
        page_hidden_states: Tensor,
        norm_weights: Tensor | None,
        eps: float,
        residual: Tensor,
        out: Tensor,
        options: DraftInputOptions = DEFAULT_DRAFT_INPUT_OPTIONS,
    ) -> None:
        """Write each parent's hidden state to `residual`, and [embedding, that state] to `out`.

        `tokens.parent` selects a row of `batch_hidden_states` or `page_hidden_states`. The first
        token of a sequence gets zeros. `norm_weights` is [2, hidden_size]: the RMS norm weights of
        the embedding and of the state.
        """

    def gather_block_logits(
        self,
        block_logits: Tensor,
        positions: Tensor,
        first_parent: int,
        accumulate: bool,
        out: Tensor,
    ) -> None:
        """Write to `out`, or add if `accumulate`, the logits for each parent's row and depth.

        `positions` is that of a decode step's `TokenBatch`, and `out` has a row for each token from
        `first_parent` on. `block_logits` is [depths, batch_size, columns], and may have more
        columns than `out`. Both are contiguous. A padding token gets the logits of depth 0.
        """

    def find_draft_candidates(
        self,
        logits: Tensor,
        vocab_ids: Tensor,
        vocab_limit: int,
        top_k: int,
        parents: TokenBatch,
        requests: RequestState,
        candidates: Tensor,
        is_shortlist: bool = False,
    ) -> None:
        """Find the `top_k` best next tokens of `parents`, using the target model's sampling noise.

        `logits` has a row for each parent, and a column for each of `vocab_ids`. Ids at or above
        `vocab_limit` are never selected. `candidates` is fp32 [parents, MAX_CANDIDATE_COUNT, 2]. It
        gets each candidate's id, and the probability that the target samples it (-1 past `top_k`).
        A shortlist has `logit + temperature * noise` instead of that probability, or -inf.
        """

    def merge_draft_shortlists(
        self,
        shortlists: Tensor,
        top_k: int,
        parents: TokenBatch,
        requests: RequestState,
        candidates: Tensor,
    ) -> None:
        """Complete `find_draft_candidates` from the stacked shortlists of vocabulary shards."""

    def add_draft_nodes(
        self,
        candidates: Tensor,
        nodes: range,
        batch_size: int,
        tokens: TokenBatch,
        history: PagedTokenIds,
    ) -> None:
        """Set `nodes` of each row's tree to the unused candidates with the most probable paths.

        `candidates` has an entry for each token of the earlier nodes.
        """

    def move_accepted_kv(
        self, kv: Tensor, tokens: TokenBatch, sampled: SamplerOutput, node_count: int
    ) -> None:
        """Move the KV of accepted tokens to `sampled.accepted_slot`, which makes it contiguous.

        `kv` is [plane_count, page_count, kv_head_count, page_size, head_size]. A plane is the keys
        or the values of one layer.
        """

    def insert_prompt_ngrams(
        self,
        rows: Tensor,
        token_count: int,
        requests: RequestState,
        history: PagedTokenIds,
        ngrams: NgramState,
    ) -> None:
        """Insert the last `token_count` tokens of each of `rows`, which have just started."""

    def insert_accepted_ngrams(
        self,
        tokens: TokenBatch,
        sampled: SamplerOutput,
        requests: RequestState,
        history: PagedTokenIds,
        ngrams: NgramState,
        candidates: Tensor,
        parent_count: int,
        learning_rate: float,
    ) -> None:
        """Insert a step's new tokens, and take a gradient step on `ngrams.biases`.

        The first `parent_count` tokens have `candidates`. A lookup's bias grows if it found the
        sampled token, and shrinks if it found the best candidate. The best candidate is a sample
        of the biased draft distribution, so this is an unbiased gradient of the log-likelihood.
        """

    def add_ngram_biases(
        self,
        logits: Tensor,
        first_parent: int,
        tokens: TokenBatch,
        requests: RequestState,
        history: PagedTokenIds,
        ngrams: NgramState,
        shard_columns: range | None = None,
    ) -> None:
        """Bias draft `logits`, which have a row for each token from index `first_parent` on.

        With `shard_columns`, `logits` has only those columns of the draft vocabulary.
        """

    def select_recorded_tokens(
        self,
        tokens: TokenBatch,
        sampled: SamplerOutput,
        ranges: Tensor,
        capacity: int,
        copies: Tensor,
    ) -> None:
        """Write the `copies` for `store_draft_features` that save the accepted tokens in `ranges`.

        `ranges` is int32 [row_count, 3]: a row's first position to save, the number of positions,
        and the first of their consecutive slots in a ring buffer of `capacity` slots.
        """

    def store_draft_features(
        self, copies: Tensor, embedding_ids: Tensor, source: DraftFeatures, target: DraftFeatures
    ) -> None:
        """Copy features of a step's tokens to slots of `target`.

        `copies` is int32 [count, 3]: a token index, the slot for its embedding and final hidden
        state, and the slot for its auxiliary hidden state, which is that of the next token. A slot
        of -1 is skipped. `source.embeddings` is a table that `embedding_ids` index.
        """

    def compute_draft_loss(
        self,
        logits: Tensor,
        target_probs: Tensor,
        token_weights: Tensor,
        cross_entropy_weight: Tensor,
        logit_gradients: Tensor,
    ) -> Tensor:
        """Return [2, token_count]: the cross-entropy and the overlap with `target_probs`.

        The overlap is `sum(min(probs, target_probs))`. With `w = cross_entropy_weight`,
        `logit_gradients` gets the gradient of
        `token_weights * (w * cross_entropy - (1 - w) * overlap)`.
        """

    def quantize_rows(self, x: Tensor, out: QuantizedTensor) -> None:
        """Scale each row's absolute maximum to the largest FP8 number, and round to nearest."""

    def dequantize_kv_pages(self, kv: LayerKV, pages: Tensor, out: Tensor) -> None:
        """Write the keys of the FP8 `pages` to `out[0]`, and their values to `out[1]`."""


def get_ops(
    device: torch.device,
    batch_invariant: bool = False,
    quantized: bool = False,
    tuned_configs: TunedConfigs = NO_TUNED_CONFIGS,
) -> KernelOps:
    """Return the kernels for `device`.

    With `batch_invariant`, a token's results do not depend on the other tokens of its step. With
    `quantized`, linear layers take FP8 operands. The FP8 GEMMs have no batch-invariant variant, so
    `quantized` takes precedence. `tuned_configs` applies only on a GPU, and without either.
    """
    # Imported here because the CPU path must work where Triton cannot be installed.
    if device.type == "cuda":
        from rollout.kernels.gpu.ops import BatchInvariantTritonOps, QuantizedTritonOps, TritonOps
        from rollout.kernels.gpu.tuned_ops import TunedTritonOps

        if quantized:
            return QuantizedTritonOps()
        if batch_invariant:
            return BatchInvariantTritonOps()
        return TunedTritonOps(tuned_configs) if tuned_configs.entries else TritonOps()

    from rollout.kernels.reference.ops import (
        BatchInvariantReferenceOps,
        QuantizedReferenceOps,
        ReferenceOps,
    )

    if quantized:
        return QuantizedReferenceOps()
    return BatchInvariantReferenceOps() if batch_invariant else ReferenceOps()
