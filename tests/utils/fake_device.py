"""Executes a scheduler's batches without tensors, and checks every KV read and write.

Each simulated KV slot holds the salted hash of the prefix that ends there, so reading another
sequence's KV fails an assertion. `NAN_TOKEN_ID` stands for a token whose hidden state is NaN.
"""

from collections import deque
from typing import NamedTuple

import numpy as np

from rollout.engine.attention.planner import plan_prefill_attention
from rollout.engine.kv_cache.page_pool import compute_prefix_keys
from rollout.engine.request import Request
from rollout.engine.resolved_config import TOKEN_RING_SIZE
from rollout.engine.scheduler.draft_tree import NO_DRAFT_TREE
from rollout.engine.scheduler.output import PrefillBatch, RequestStateSnapshot, StepOutput
from rollout.engine.scheduler.scheduler import Scheduler
from rollout.engine.scheduler.stop_checker import StopChecker
from rollout.kernels.hashing import compute_prefix_hashes
from rollout.kernels.tables import NULL_PAGE, RequestStatus
from tests.utils.models import make_tiny_tokenizer
from tests.utils.work_items import (
    assert_items_fit_buffers,
    concatenate_items,
    get_verified_kv_ranges,
)

FAKE_VOCAB_SIZE = 16  # The fake model samples token ids below this.
NAN_TOKEN_ID = 101  # `make_random_prompts` never returns this id.
REJECTED_DRAFT_KV = -1
NAN_KV = -2
MAX_BATCH_COUNT = 20_000
TOKENIZER = make_tiny_tokenizer()


def generate_full_sequence(request):
    """Return the prompt, followed by the fake model's output up to `request.max_length`."""
    rng = np.random.default_rng(request.seed)
    output = rng.integers(FAKE_VOCAB_SIZE, size=request.max_length - request.prompt_length)
    return np.concatenate([request.prompt_token_ids, output]).astype(np.int32)


def _check_kv(kv, expected_kv):
    """Assert that each slot holds its expected value or NaN, and return whether any holds NaN."""
    mismatches = kv[kv != expected_kv]
    assert (mismatches == NAN_KV).all()
    return len(mismatches) > 0


class RandomTreeSelector:
    """Chooses a random draft tree for each batch, among those that fit in a step."""

    def __init__(self, trees, config):
        self._trees = trees
        self._max_token_count = config.max_decode_tokens
        self._rng = np.random.default_rng(0)

    def choose_tree(self, row_count, kv_token_count):
        trees = [
            tree for tree in self._trees if row_count * tree.node_count <= self._max_token_count
        ]
        trees = trees or [NO_DRAFT_TREE]
        return trees[self._rng.integers(len(trees))]

    def record_step(self, batch, output, row_count, token_count):
        min_token_count = row_count * batch.step_count
        assert min_token_count <= token_count <= min_token_count * (batch.tree.depth + 1)


class RowSequence(NamedTuple):
    """The request in a row, with all of its tokens and their expected KV."""

    request: Request
    token_ids: np.ndarray
    expected_kv: np.ndarray


class FakeDevice:
    """Creates a scheduler, and keeps as many of its batches in flight as the engine does."""

    def __init__(self, config, trees=(NO_DRAFT_TREE,)):
        row_count = config.max_running_requests
        stop_checker = StopChecker(TOKENIZER, len(TOKENIZER))
        self.scheduler = Scheduler(config, stop_checker, RandomTreeSelector(trees, config))
        self.prefilled_token_count = 0
        self.swapped_out_page_count = 0
        self.swapped_in_page_count = 0
        self.max_batch_row_count = 0
        self.prefix_item_count = 0

        # The checks compare the device's state with the scheduler's private state.
        self._request_table = self.scheduler._request_table
        self._kv_cache = self.scheduler._kv_cache
        self._ref_counts = self._kv_cache._pool.ref_counts

        self._config = config
        self._queue_depth = 3 if config.use_cuda_graphs else 2
        self._in_flight = deque()
        self._rng = np.random.default_rng(0)
        self._kv = np.zeros((config.page_count + 1, config.page_size), np.int64)
        self._host_kv = np.zeros((config.host_page_count, config.page_size), np.int64)
        table_shape = (config.cache_group_count, row_count, config.max_pages_per_row)
        self._page_tables = np.zeros(table_shape, np.int32)
        self._group_salts = np.arange(config.cache_group_count)[:, None] << 32
        self._statuses = np.zeros(row_count, np.int32)
        self._lengths = np.zeros(row_count, np.int32)
        self._step_counts = np.zeros(row_count, np.int32)
        self._recent_token_ids = np.zeros((row_count, TOKEN_RING_SIZE), np.int32)
        self._generations = np.full(row_count, -1)
        self._sequences = {}

    @property
    def is_busy(self):
        return self.scheduler.has_unfinished_samples or bool(self._in_flight)

    def run_step(self):
        """Fill the queue of batches, and return the samples that the oldest one finishes."""
        while len(self._in_flight) < self._queue_depth:
            batch = self.scheduler.schedule()
            if batch is None:
                break
            self._in_flight.append((batch, self._execute_batch(batch)))
            self.scheduler.check_invariants()
        assert self._in_flight, "the scheduler has unfinished samples, but schedules nothing"
        return self._process_oldest_output()

    def wait_for_pending_steps(self):
        """Process all batches in flight, and return the samples that they finish."""
        finished = []
        while self._in_flight:
            finished += self._process_oldest_output()
        return finished

    def run_until_idle(self):
        finished = []
        for _ in range(MAX_BATCH_COUNT):
            if not self.is_busy:
                assert self.scheduler.kv_token_count == 0
                assert self.scheduler.running_count == 0
                return finished
            finished += self.run_step()
        raise AssertionError(f"the scheduler is still busy after {MAX_BATCH_COUNT} batches")

    def clear_page_table(self):
        self._page_tables[:] = NULL_PAGE

    def _process_oldest_output(self):
        finished = self.scheduler.update_from_output(*self._in_flight.popleft())
        self.scheduler.check_invariants()
        return finished

    def _execute_swap(self, swap):
        if swap.is_swap_out:
            self._host_kv[swap.host_slots] = self._kv[swap.pages]
            self.swapped_out_page_count += len(swap.pages)
        else:
            self._kv[swap.pages] = self._host_kv[swap.host_slots]
            self.swapped_in_page_count += len(swap.pages)

    def _execute_batch(self, batch):
        for swap in batch.page_swaps:
            self._execute_swap(swap)
        self._page_tables.ravel()[batch.page_writes.indices] = batch.page_writes.pages
        if isinstance(batch, PrefillBatch):
            return self._execute_prefill(batch)
        return self._execute_decode(batch)

    def _get_slots(self, row, start, end):
        """Return the index of positions `start` to `end` of `row` in the KV array, by group."""
        columns, offsets = np.divmod(np.arange(start, end), self._config.page_size)
        return self._page_tables[:, row, columns], offsets

    def _write_kv(self, row, start, values):
        """Each cache group stores a different function of `values`. Return the written pages."""
        pages, offsets = self._get_slots(row, start, start + len(values))
        assert NULL_PAGE not in pages
        self._kv[pages, offsets] = np.where(values == NAN_KV, NAN_KV, values ^ self._group_salts)
        return pages

    def _read_kv(self, row, start, end, expected_kv, query_position):
        """Check the slots that a query can read in each group. Return whether any holds NaN."""
        pages, offsets = self._get_slots(row, start, end)
        is_read = np.ones(pages.shape, bool)
        is_read[1:] = np.arange(start, end) > query_position - self._config.sliding_window
        assert NULL_PAGE not in pages[is_read]
        group_kv = expected_kv[start:end] ^ self._group_salts
        return _check_kv(self._kv[pages, offsets][is_read], group_kv[is_read])

    def _execute_prefill(self, batch):
        table = self._request_table
        decoding_pages = set()
        for row in table.samples:
            if self._generations[row] == table.generations[row]:
                decoding_pages.update(self._kv_cache.get_pages(row).tolist())
        for chunk in batch.chunks:
            self._write_chunk(chunk, decoding_pages)
        for chunk in batch.chunks:  # A layer writes the KV of all chunks before it reads any.
            self._read_kv(chunk.row, 0, chunk.start, self._get_expected_kv(chunk), chunk.start)
        if batch.chunks:
            self._check_prefill_attention(batch.chunks)
        for source, target in batch.page_copies:
            assert self._ref_counts[target] == 1
            assert target not in decoding_pages
            self._kv[target] = self._kv[source]
        for new_request in batch.new_requests:
            self._initialize_row(new_request)
        return StepOutput(device_seconds=0.0)

    def _get_expected_kv(self, chunk):
        sample = self._request_table.samples[chunk.row]
        return compute_prefix_keys(sample.token_ids, sample.request.cache_salt)

    def _write_chunk(self, chunk, decoding_pages):
        sample = self._request_table.samples[chunk.row]
        end = chunk.start + len(chunk.token_ids)
        device_pages = self._page_tables[0, chunk.row, : self._config.count_pages(end)]
        assert np.array_equal(chunk.pages, device_pages)
        assert np.array_equal(chunk.token_ids, sample.token_ids[chunk.start : end])
        expected_kv = self._get_expected_kv(chunk)
        has_nan = self._read_kv(chunk.row, 0, chunk.start, expected_kv, chunk.start)
        # As in real attention kernels, NaN also reaches the earlier tokens of the chunk.
        has_nan = has_nan or NAN_TOKEN_ID in chunk.token_ids
        values = np.where(has_nan, NAN_KV, expected_kv[chunk.start : end])
        pages = self._write_kv(chunk.row, chunk.start, values)
        assert decoding_pages.isdisjoint(pages.ravel().tolist())
        self.prefilled_token_count += len(chunk.token_ids)

    def _check_prefill_attention(self, chunks):
        """Assert that each token attends to its own row, up to and including itself."""
        tile_tokens = self._config.prefill_tile_tokens
        expected_ranges = [
            (chunk.row, 0, chunk.start + offset + 1)
            for chunk in chunks
            for offset in range(len(chunk.token_ids))
        ]
        assert len(expected_ranges) <= self._config.max_prefill_tokens
        items = plan_prefill_attention(
            rows=[chunk.row for chunk in chunks],
            starts=[chunk.start for chunk in chunks],
            token_counts=[len(chunk.token_ids) for chunk in chunks],
            tile_tokens=tile_tokens,
        )
        kv_lengths = [end for _, _, end in expected_ranges]
        kv_ranges = get_verified_kv_ranges(items, [1] * len(kv_lengths), kv_lengths, tile_tokens)
        assert kv_ranges == [[expected_range] for expected_range in expected_ranges]

    def _initialize_row(self, new_request):
        row = new_request.row
        request = new_request.request
        token_ids = generate_full_sequence(request)
        assert new_request.last_token_id == token_ids[new_request.length - 1]
        assert new_request.prefix_hash == compute_prefix_hashes(token_ids)[new_request.length - 1]
        self._sequences[row] = RowSequence(
            request=request,
            token_ids=token_ids,
            expected_kv=compute_prefix_keys(token_ids, request.cache_salt),
        )
        self._statuses[row] = RequestStatus.RUNNING
        self._lengths[row] = new_request.length
        self._step_counts[row] = 0
        self._generations[row] = self._request_table.generations[row]

    def _execute_decode(self, batch):
        rows = batch.rows.tolist()
        tree = batch.tree
        work_items = batch.work_items
        assert len(set(rows)) == len(rows)
        assert 0 < batch.step_count * (tree.depth + 1) <= TOKEN_RING_SIZE
        assert_items_fit_buffers(work_items, self._config, tree.node_count)
        self.max_batch_row_count = max(self.max_batch_row_count, len(rows))
        self.prefix_item_count += len(work_items.prefix_items)

        items = concatenate_items(work_items)
        max_tile_rows = max(self._config.decode_tile_tokens // tree.node_count, 1)
        for _ in range(batch.step_count):
            ranges_by_row = get_verified_kv_ranges(
                items, work_items.kv_split_counts, self._lengths[rows].tolist(), max_tile_rows
            )
            for row, kv_ranges in zip(rows, ranges_by_row, strict=True):
                if self._statuses[row] == RequestStatus.RUNNING:
                    self._advance_row(row, kv_ranges, tree)
        state = RequestStateSnapshot(
            status=self._statuses.copy(),
            length=self._lengths.copy(),
            step_count=self._step_counts.copy(),
            recent_token_ids=self._recent_token_ids.copy(),
            recent_logprobs=-self._recent_token_ids.astype(np.float32),
        )
        return StepOutput(device_seconds=0.0, request_state=state)

    def _advance_row(self, row, kv_ranges, tree):
        """Write the KV of the whole draft tree, then accept a path of random length."""
        request, token_ids, expected_kv = self._sequences[row]
        root_position = int(self._lengths[row]) - 1
        node_count = min(tree.node_count, request.max_length - 1 - root_position)
        values = np.full(node_count, REJECTED_DRAFT_KV)
        values[0] = expected_kv[root_position]
        pages = self._write_kv(row, root_position, values)
        assert (self._ref_counts[pages] == 1).all()
        assert np.isin(pages[0], self._kv_cache.get_pages(row)).all()
        has_nan = token_ids[root_position] == NAN_TOKEN_ID
        for source_row, start, end in kv_ranges:
            has_nan |= self._read_kv(source_row, start, end, expected_kv, root_position)
        if has_nan:
            self._statuses[row] = RequestStatus.FAILED
            return

        self._step_counts[row] += 1
        accepted_count = min(self._rng.integers(2 * node_count), node_count - 1, tree.depth)
        for position in range(root_position + 1, root_position + accepted_count + 2):
            self._write_kv(row, position - 1, expected_kv[position - 1 : position])
            self._recent_token_ids[row, position % TOKEN_RING_SIZE] = token_ids[position]
            self._lengths[row] = position + 1
            if token_ids[position] in request.stop_token_ids:
                self._statuses[row] = RequestStatus.STOP
                return
        if self._lengths[row] == request.max_length:
            self._statuses[row] = RequestStatus.LENGTH
