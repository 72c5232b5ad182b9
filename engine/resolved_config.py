"""The sizes that are resolved from the options, the model and the device at startup."""

from dataclasses import dataclass

from rollout.engine.array_utils import round_up
from rollout.kernels.tables import MAX_TREE_NODE_COUNT
from rollout.kernels.tuned_configs import NO_TUNED_CONFIGS, TunedConfigs
from rollout.kernels.tuning import DeviceProfile

# The device keeps each row's newest tokens in a ring buffer, which the host reads once per decode
# batch. The ring must hold every token that one batch can add.
TOKEN_RING_SIZE = 32
MAX_STEPS_PER_BATCH = 4
MAX_DRAFT_DEPTH = TOKEN_RING_SIZE // MAX_STEPS_PER_BATCH - 1
# Batches in flight: a GPU runs one while the host reads the previous one and schedules the next.
MAX_QUEUE_DEPTH = 3
# The most KV slots that a decoding row can need beyond its reported length.
MAX_UNREPORTED_TOKEN_COUNT = MAX_QUEUE_DEPTH * TOKEN_RING_SIZE + MAX_TREE_NODE_COUNT


@dataclass(frozen=True, kw_only=True)
class ResolvedConfig:
    """Sizes derived from `EngineConfig`, the model and the device.

    All ranks of a tensor-parallel group use the same values, which they exchange as MessagePack.
    A row is a running request's index in the state tables. For work items and KV splits, see
    `rollout.engine.attention.planner`.
    """

    max_running_requests: int  # The number of rows.
    max_prefill_tokens: int  # In one prefill batch.
    max_decode_tokens: int  # In one decode step, including draft tokens.
    context_length: int
    page_count: int  # The default size of the pool, without the null page.
    page_size: int
    device_profile: DeviceProfile
    use_cuda_graphs: bool
    multi_step_token_budget: int  # About how many tokens all steps of a decode batch process.
    decode_tile_tokens: int  # The maximum number of query tokens in a decode work item.
    prefill_tile_tokens: int  # The same for a prefill work item.
    parallel_row_item_count: int  # How many single-row work items saturate the device.
    parallel_prefix_item_count: int  # How many shared-prefix work items saturate the device.
    # KV is split only at fixed segment boundaries, which needs larger work item buffers.
    is_deterministic: bool = False
    stores_routed_experts: bool = False  # Each KV slot also stores its token's expert ids.
    host_page_count: int = 0  # Slots in host memory for the pages that the device evicts.
    # For a model with recurrent layers: one slot for each row, and more for cached prefixes.
    state_slot_count: int = 0  # Excludes the scratch slot.
    prefill_alignment: int = 1  # Chunks start at multiples of it. It divides `max_prefill_tokens`.
    max_chain_length: int = 1  # The most tokens of one row that a decode step adds to a slot.
    # Each group of layers has a page table: see `rollout.engine.kv_cache.groups`.
    cache_group_count: int = 1
    sliding_window: int = 0  # The longest in the window groups, or 0 if there is no such group.
    lora_slot_count: int = 0
    lora_rank: int = 0  # Padded. Both are 0 without `enable_lora`.
    grammar_table_capacity: int = 0  # int16 entries, for the automata of all running requests.
    tuned_configs: TunedConfigs = NO_TUNED_CONFIGS

    @property
    def max_batch_tokens(self) -> int:
        """The maximum number of tokens in any forward pass."""
        return max(self.max_decode_tokens, self.max_prefill_tokens)

    @property
    def max_pages_per_row(self) -> int:
        return self.count_pages(self.context_length)

    @property
    def has_window_groups(self) -> bool:
        return self.cache_group_count > 1

    @property
    def window_column_count(self) -> int:
        """How many pages before its own a token can attend to, in a window group."""
        return self.count_pages(max(self.sliding_window - 1, 0))

    @property
    def max_window_column_count(self) -> int:
        """The most pages that one row needs in a window group, with the batches in flight."""
        token_count = max(self.max_prefill_tokens, MAX_UNREPORTED_TOKEN_COUNT)
        return self.window_column_count + self.count_pages(token_count) + 1

    def count_request_pages(self, token_count: int) -> int:
        """Return the peak page count of a request with `token_count` tokens, in all groups."""
        column_count = self.count_pages(token_count)
        window_column_count = min(column_count, self.max_window_column_count)
        return column_count + (self.cache_group_count - 1) * window_column_count

    def get_max_request_length(self, page_count: int) -> int:
        """Return the token count of the longest request that fits in `page_count` pages."""
        window_page_count = (self.cache_group_count - 1) * self.max_window_column_count
        column_count = max(page_count // self.cache_group_count, page_count - window_page_count)
        return column_count * self.page_size

    def get_token_capacity(self, page_count: int) -> int:
        """Return how many tokens fit in `page_count` pages if no window page is freed."""
        return page_count // self.cache_group_count * self.page_size

    def count_pages(self, token_count: int) -> int:
        """Return the number of pages that hold `token_count` tokens."""
        return -(-token_count // self.page_size)

    def pad_row_count(self, row_count: int, node_count: int = 1) -> int:
        """Return the padded row count of a decode step with `node_count` tokens per row.

        Each padded row count has its own CUDA graph. Finer padding does not make cuBLAS faster.
        """
        token_count = row_count * node_count
        if not self.use_cuda_graphs:
            multiple = min(token_count, 2)
        elif token_count <= 8:
            multiple = 4
        elif token_count <= 64:
            multiple = 16
        elif token_count <= 512:
            multiple = 64
        else:
            multiple = 128
        padded_token_count = min(round_up(token_count, multiple), self.max_decode_tokens)
        return min(padded_token_count // node_count, self.max_running_requests)

    def get_step_count(self, token_count: int) -> int:
        """Return how many decode steps of `token_count` tokens to run in one batch."""
        # While a step is memory-bound, its cost hardly depends on its size.
        cost_tokens = max(token_count, self.device_profile.memory_bound_token_count)
        step_count = self.multi_step_token_budget // cost_tokens
        return min(max(step_count, 1), MAX_STEPS_PER_BATCH)

    def get_max_kv_splits(self, token_count: int) -> int:
        """Return the maximum number of KV splits per row in a step of `token_count` tokens."""
        if self.is_deterministic:
            return min(max(8192 // token_count, 8), 64)
        if token_count <= 16:
            return 32
        return 16 if token_count <= 256 else 8

    def get_max_row_items(self, padded_row_count: int) -> int:
        """Return the capacity of a decode step's buffer of single-row work items."""
        if self.is_deterministic:
            item_count = 4 * padded_row_count + 2 * self.parallel_row_item_count
        else:
            item_count = padded_row_count + self.parallel_row_item_count
        return min(item_count, padded_row_count * self.get_max_kv_splits(1))

    def get_max_prefix_items(self, padded_row_count: int) -> int:
        """Return the capacity of a decode step's buffer of shared-prefix work items."""
        if self.use_cuda_graphs and padded_row_count <= 8:
            return 0  # For so few rows, the L2 cache is as fast as cascade attention.
        item_count = max(self.parallel_prefix_item_count, padded_row_count // 4, 2)
        return 4 * item_count if self.is_deterministic else item_count
