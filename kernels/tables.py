"""Records of the tensors that kernels read and write.

Triton kernels take these named tuples as arguments and access their fields by name.
"""

from enum import IntEnum
from typing import NamedTuple

from torch import Tensor

# Padding tokens write their KV to this page, and nothing reads it.
NULL_PAGE = 0
# The `row` and `kv_index` of a padding token. Finished rows also produce padding tokens.
PADDING_INDEX = -1
# The `ancestor_mask` of a token that attends to every earlier token: all bits are set.
CAUSAL_ANCESTOR_MASK = -1
MAX_TREE_NODE_COUNT = 16
MAX_CANDIDATE_COUNT = 8  # the candidate children of one draft tree node
# The estimated probability that the target samples a candidate is
# CANDIDATE_CONFIDENCE * softmax(the candidates' noisy scores).
CANDIDATE_CONFIDENCE = 0.95
# Each length has two lookups: in the row's own text, and in that of all rows with its prompt.
NGRAM_LENGTHS = (1, 2, 3, 4, 6, 8, 12, 16)
NGRAM_LOOKUP_COUNT = 2 * len(NGRAM_LENGTHS)
# An entry of the n-gram table has a tag, from the n-gram's hash, above the next token's id.
NGRAM_TOKEN_ID_BITS = 19
NGRAM_TAG_BITS = 12
# The split index of an attention work item that covers all of its tokens' KV and needs no merge.
NO_SPLIT = -1
# The int32 fields of an attention work item, which `AttentionMetadata` lists.
WORK_ITEM_FIELD_COUNT = 6
# The sampler's result when the logits are not finite or allow no token.
INVALID_TOKEN_ID = -1
# The fp32 fields that summarize one rank's logits for a token: the best noisy score, its token id,
# the maximum logit, sum(exp(z)), sum(z * exp(z)), and the logit of that token id. Here z is
# (logit - maximum) / temperature.
SHARD_SUMMARY_FIELD_COUNT = 6


class RequestStatus(IntEnum):
    """Whether a request is running, or why it finished."""

    RUNNING = 0
    STOP = 1
    LENGTH = 2
    FAILED = 3


class RequestState(NamedTuple):
    """Device state of the running requests, indexed by row. Lengths include the prompt."""

    status: Tensor
    last_token_id: Tensor  # the next step writes this token's KV
    length: Tensor
    prompt_length: Tensor
    min_length: Tensor
    max_length: Tensor
    seed: Tensor  # int64
    prefix_hash: Tensor  # int64, the hash of all `length` tokens
    temperature: Tensor  # 0 selects greedy decoding
    top_k: Tensor  # 0 disables top-k
    top_p: Tensor
    min_p: Tensor
    repetition_penalty: Tensor
    presence_penalty: Tensor
    frequency_penalty: Tensor
    step_count: Tensor  # decode steps run so far
    renormalize_logprobs: Tensor  # nonzero: normalize over the tokens that pass top-k/top-p/min-p
    raw_logprobs: Tensor  # nonzero: compute logprobs at temperature 1
    bias_count: Tensor
    bias_ids: Tensor  # [row_count, max_bias_count]
    bias_values: Tensor  # [row_count, max_bias_count]
    stop_ids: Tensor  # [row_count, max_stop_id_count], padded with -1
    # Ring buffers that the host reads: [row_count, ring_size], indexed by position % ring_size.
    recent_token_ids: Tensor
    recent_logprobs: Tensor
    recent_entropies: Tensor


class TokenBatch(NamedTuple):
    """The flattened tokens of one step. Every field has the shape [token_count].

    In a decode step, each row has a tree of tokens. Node 0 is the row's last token, and the other
    nodes are draft tokens, each after its parent. The order is node-major: node 0 of every row,
    then node 1 of every row, and so on.
    """

    token_id: Tensor
    row: Tensor
    position: Tensor
    # Index of the token's KV within its row. It exceeds `position` only in a draft tree, where
    # siblings have the same position.
    kv_index: Tensor
    # Bit b is set if the token at `kv_index - b` is this token or one of its ancestors. Bit 31 is
    # always set and covers all earlier tokens.
    ancestor_mask: Tensor
    slot: Tensor  # page * page_size + offset
    prefix_hash: Tensor  # int64, the hash of the sequence up to and including this token
    # The previous token's index in this batch or, if it is not in the batch, ~(its KV page).
    parent: Tensor

    def slice_first(self, token_count: int) -> "TokenBatch":
        return self.slice_range(0, token_count)

    def slice_range(self, start: int, end: int) -> "TokenBatch":
        return TokenBatch(*(column[start:end] for column in self))


class LayerKV(NamedTuple):
    """The paged KV cache of one layer."""

    k: Tensor  # [page_count, kv_head_count, page_size, head_size]
    v: Tensor  # in latent attention, a view of the first channels of `k`
    # FP8 only: [page_count, kv_head_count, page_size, 2], the absolute maximum of each key and
    # each value. The largest number of the FP8 format represents it.
    amax: Tensor | None = None
    # FP8 only: from this pair of RoPE channels on, keys are stored with their bias subtracted.
    first_centered_pair: int | None = None
    # FP8 only: [kv_head_count, 2], fp32, a lower bound on the scale of each key and each value.
    min_scales: Tensor | None = None
    # [head_count]. Each query head also attends to a zero value, with this score.
    sinks: Tensor | None = None
    # Only in a window group, which has its own pages: its page table, and the slots of the step's
    # tokens. Callers pass them to the kernels in place of those of the first cache group.
    page_table: Tensor | None = None
    slots: Tensor | None = None

    def select_slots(self, token_slots: Tensor) -> Tensor:
        """Return this layer's slots, given the step's `TokenBatch.slot`."""
        return token_slots if self.slots is None else self.slots[: len(token_slots)]


class PagedTokenIds(NamedTuple):
    """The token ids of every row, paged like the KV cache."""

    page_table: Tensor  # [row_count, pages_per_row]
    token_ids: Tensor  # [page_count, page_size], the token whose KV is in each slot


class SplitKVOutputs(NamedTuple):
    """Partial attention outputs of tokens whose KV is split over several work items."""

    split_counts: Tensor  # [batch_size], the number of work items that contain each row
    outputs: Tensor  # [token_count, max_split_count, head_count, head_size], fp32
    # [token_count, max_split_count, head_count], fp32, the log-sum-exp of each partial output.
    # Batch-invariant attention stores two values for each head instead: row_max and sum_exp.
    lse: Tensor


class AttentionMetadata(NamedTuple):
    """The attention of one step, as a list of work items.

    In a work item, consecutive batch entries attend to one range of a row's KV. A batch entry is
    one token in a prefill, and the `node_count` tokens of one row in a decode step. The fields of
    an item are: first batch index, entry count, row, KV start, KV end, split index. Unused items
    come last and have an entry count of 0.
    """

    # Items with many entries: prefill tiles, or rows with a shared prefix (cascade attention).
    tile_items: Tensor
    row_items: Tensor | None = None  # decode only: items with a single entry
    split_outputs: SplitKVOutputs | None = None
    node_count: int = 1
    first_kv_index: int = 0  # 1 for a draft model, which has no KV at a row's first position


class SamplerOutput(NamedTuple):
    """The sampler's result for each token of a step. Every field is [token_count]."""

    token_id: Tensor
    logprob: Tensor
    entropy: Tensor
    logit_threshold: Tensor  # the smallest logit that passes top-k, top-p and min-p
    accepted_slot: Tensor  # the final KV slot of an accepted token, and -1 for other tokens
    # int64. For the last accepted token in a page, that page; NULL_PAGE for other tokens.
    last_in_page: Tensor


class DraftFeatures(NamedTuple):
    """The target model's values from which a draft model learns, with one row per token."""

    token_ids: Tensor
    embeddings: Tensor
    aux_hidden_states: Tensor  # the input of the draft model's `fc`
    final_hidden_states: Tensor  # the input of the target's LM head


class NgramState(NamedTuple):
    """A lossy hash table from n-grams to the token that last followed them."""

    table: Tensor  # int32, and a power of two long; any contents are valid
    prompt_hashes: Tensor  # int64 [row_count], each row's `prefix_hash` when it started
    biases: Tensor  # fp32 [NGRAM_LOOKUP_COUNT], added to the logit of each lookup's token
    draft_columns: Tensor  # [vocab_size], each id's column in the draft logits, or -1
    matches: Tensor  # [token_count, NGRAM_LOOKUP_COUNT], the id that each lookup found, or -1
