"""The host's state of the running requests: the sample in each row, and its new output."""

from dataclasses import replace
from typing import Protocol

import numpy as np

from rollout.engine.array_utils import Int32Array, Int64Array, expand_counts
from rollout.engine.kv_cache.manager import KVCacheManager
from rollout.engine.kv_cache.page_pool import PageIds
from rollout.engine.request import LoadedAdapter, Request, Sample, TokenIds
from rollout.engine.resolved_config import TOKEN_RING_SIZE, ResolvedConfig
from rollout.engine.scheduler.output import RequestStateSnapshot
from rollout.kernels.hashing import compute_prefix_hashes
from rollout.kernels.lora import NO_ADAPTER

INITIAL_OUTPUT_CAPACITY = 256  # Tokens per row. The output buffers double when a row outgrows them.


class RoutedExpertsSource(Protocol):
    """Reads the expert ids that are stored beside each token's KV."""

    def extend_routed_experts(self, known: np.ndarray, pages: PageIds, length: int) -> np.ndarray:
        """Return `known`, followed by the experts of positions `len(known)` to `length`."""


class RequestTable:
    """Assigns samples to rows, and accumulates their output in arrays indexed by row.

    Output is copied into a `Sample` only when it leaves its row or is streamed, so a decode step
    needs no Python work per row.
    """

    def __init__(
        self,
        config: ResolvedConfig,
        kv_cache: KVCacheManager,
        routed_experts_source: RoutedExpertsSource | None = None,
    ) -> None:
        row_count = config.max_running_requests
        self._kv_cache = kv_cache
        self._routed_experts_source = routed_experts_source
        self._free_rows = list(reversed(range(row_count)))
        self._row_by_request_id: dict[int, int] = {}
        self.samples: dict[int, Sample] = {}  # By row, in order of admission.
        self.weight_version = ""
        self.adapters: dict[str, LoadedAdapter] = {}  # By name. It has those of all `samples`.
        self.adapter_slots = np.full(row_count, NO_ADAPTER, np.int32)

        self.generations = np.zeros(row_count, np.int64)  # Incremented when a row is freed.
        self.lengths = np.zeros(row_count, np.int32)  # As last reported by the device.

        # The remaining arrays cover only the time since the sample entered its row.
        self._initial_lengths = np.zeros(row_count, np.int32)
        self._step_counts = np.zeros(row_count, np.int32)
        self._verify_step_counts = np.zeros(row_count, np.int32)
        self._accepted_draft_counts = np.zeros(row_count, np.int32)
        output_shape = (row_count, INITIAL_OUTPUT_CAPACITY)
        self._new_token_ids = np.zeros(output_shape, np.int32)
        self._new_logprobs = np.zeros(output_shape, np.float32)
        self._new_entropies = np.zeros(output_shape, np.float32)

    @property
    def free_row_count(self) -> int:
        return len(self._free_rows)

    def get_row(self, request_id: int) -> int | None:
        return self._row_by_request_id.get(request_id)

    def compute_page_keys(self, prefix_hashes: Int64Array, request: Request) -> Int64Array:
        """Return the prefix cache's keys, which differ for each version of an adapter."""
        adapter = self._get_adapter(request)
        if adapter is not None:
            request = replace(request, cache_salt=f"{adapter.cache_salt}{request.cache_salt!r}")
        return self._kv_cache.compute_page_keys(prefix_hashes, request)

    def get_weight_version(self, request: Request) -> str:
        adapter = self._get_adapter(request)
        return self.weight_version if adapter is None else adapter.version

    def get_adapter_slots(self, rows: Int32Array) -> Int32Array | None:
        """Return None if all of `rows` use the base model."""
        if not self.adapters or (self.adapter_slots[rows] == NO_ADAPTER).all():
            return None
        return self.adapter_slots[rows]

    def add_requests(self, samples: list[Sample]) -> Int32Array:
        """Assign a row to each of `samples`, which can share a prefill, and return the rows."""
        rows = np.array([self._free_rows.pop() for _ in samples], np.int32)
        for row, sample in zip(rows.tolist(), samples, strict=True):
            self.samples[row] = sample
            self._row_by_request_id[sample.request.request_id] = row
        length = len(samples[0].token_ids)
        self.lengths[rows] = length
        adapter = self._get_adapter(samples[0].request)
        self.adapter_slots[rows] = NO_ADAPTER if adapter is None else adapter.slot
        self._initial_lengths[rows] = length
        self._step_counts[rows] = 0
        self._verify_step_counts[rows] = 0
        self._accepted_draft_counts[rows] = 0
        return rows

    def remove_request(
        self, row: int, cache_pages: bool = True, is_stopped_on_device: bool = False
    ) -> Sample:
        """Free a row and its pages, and return its sample with the output reported so far.

        The output of steps that are still in flight for this row will be ignored. They would
        also advance its recurrent state, so that is cached only if `is_stopped_on_device`.
        """
        kv_cache = self._kv_cache
        sample = self.samples.pop(row)
        del self._row_by_request_id[sample.request.request_id]
        self._append_output(row, sample)
        self._collect_routed_experts(row, sample)
        if cache_pages and kv_cache.is_cacheable(row):
            # The newest token has no KV yet.
            prefix_hashes = compute_prefix_hashes(sample.token_ids[:-1])
            page_keys = self.compute_page_keys(prefix_hashes, sample.request)
            kv_cache.insert_prefix(row, page_keys)
            if is_stopped_on_device:
                kv_cache.cache_final_state(row, page_keys)
        kv_cache.free_pages(row)
        self.generations[row] += 1
        self._free_rows.append(row)
        return sample

    def set_weight_version(self, version: str) -> None:
        """Attribute all later output to `version`. No batch may be in flight."""
        for row, sample in self.samples.items():
            output_length = self.get_output_length(row)
            sample.record_weight_version(self.get_weight_version(sample.request), output_length)
        self.weight_version = version

    def record_output(
        self, rows: Int32Array, state: RequestStateSnapshot, has_drafts: bool
    ) -> None:
        """Copy the new tokens of `rows` out of the device's ring buffers."""
        old_lengths = self.lengths[rows]
        new_lengths = state.length[rows]
        row_indices, offsets = expand_counts(new_lengths - old_lengths)
        token_rows = rows[row_indices]
        positions = old_lengths[row_indices] + offsets
        columns = positions - self._initial_lengths[token_rows]
        if columns.max(initial=0) >= self._new_token_ids.shape[1]:
            self._grow_output_buffers()

        ring_columns = positions % TOKEN_RING_SIZE
        self._new_token_ids[token_rows, columns] = state.recent_token_ids[token_rows, ring_columns]
        self._new_logprobs[token_rows, columns] = state.recent_logprobs[token_rows, ring_columns]
        if state.recent_entropies is not None:
            entropies = state.recent_entropies[token_rows, ring_columns]
            self._new_entropies[token_rows, columns] = entropies

        if has_drafts:
            new_step_counts = state.step_count[rows] - self._step_counts[rows]
            self._verify_step_counts[rows] += new_step_counts
            accepted_counts = new_lengths - old_lengths - new_step_counts
            self._accepted_draft_counts[rows] += np.maximum(accepted_counts, 0)
        self.lengths[rows] = new_lengths
        self._step_counts[rows] = state.step_count[rows]

    def truncate_output(self, row: int, output_length: int) -> None:
        self.lengths[row] = self.samples[row].request.prompt_length + output_length

    def get_output_length(self, row: int) -> int:
        return int(self.lengths[row]) - self.samples[row].request.prompt_length

    def get_output_token_ids(self, row: int) -> TokenIds:
        earlier_ids = self.samples[row].output_token_ids
        new_ids = self._new_token_ids[row, : self._count_new_tokens(row)]
        return np.concatenate([earlier_ids, new_ids]) if len(earlier_ids) else new_ids

    def copy_sample(self, row: int) -> Sample:
        """Return a copy of the sample in `row` with its output so far, without routed experts."""
        sample = self.samples[row]
        copy = replace(sample, output_details=sample.output_details.copy(), routed_experts=None)
        self._append_output(row, copy)
        return copy

    def check_invariants(self) -> None:
        """Assert that each row is either free or occupied, and that the id index is complete."""
        assert sorted([*self._free_rows, *self.samples]) == list(range(len(self.lengths)))
        expected_index = {sample.request.request_id: row for row, sample in self.samples.items()}
        assert self._row_by_request_id == expected_index

    def _get_adapter(self, request: Request) -> LoadedAdapter | None:
        name = request.sampling_params.lora_path
        return None if name is None else self.adapters.get(name)

    def _count_new_tokens(self, row: int) -> int:
        return int(self.lengths[row] - self._initial_lengths[row])

    def _append_output(self, row: int, sample: Sample) -> None:
        count = self._count_new_tokens(row)
        sample.token_ids = np.concatenate([sample.token_ids, self._new_token_ids[row, :count]])
        sample.logprobs = np.concatenate([sample.logprobs, self._new_logprobs[row, :count]])
        if sample.request.output_options.return_entropy:
            sample.entropies = np.concatenate([sample.entropies, self._new_entropies[row, :count]])
        # A stop string can truncate the output after these counters and details were recorded.
        verify_step_count = min(int(self._verify_step_counts[row]), count)
        accepted_count = min(int(self._accepted_draft_counts[row]), count - verify_step_count)
        sample.verify_step_count += verify_step_count
        sample.accepted_draft_count += accepted_count
        output_length = len(sample.logprobs)
        del sample.output_details[output_length:]
        sample.weight_version = self.get_weight_version(sample.request)
        sample.record_weight_version(sample.weight_version, output_length)

    def _collect_routed_experts(self, row: int, sample: Sample) -> None:
        source = self._routed_experts_source
        if source is None or sample.routed_experts is None:
            return
        # Routed experts are final once a token has been sampled from them. A request that
        # generates nothing only needs its prefill.
        is_complete = sample.is_prefilled and self.lengths[row] == sample.request.max_length
        if self._count_new_tokens(row) > 0 or is_complete:
            pages = self._kv_cache.get_pages(row)
            kv_length = len(sample.token_ids) - 1
            sample.routed_experts = source.extend_routed_experts(
                sample.routed_experts, pages, kv_length
            )

    def _grow_output_buffers(self) -> None:
        rows = list(self.samples)
        self._new_token_ids = _double_columns(self._new_token_ids, rows)
        self._new_logprobs = _double_columns(self._new_logprobs, rows)
        self._new_entropies = _double_columns(self._new_entropies, rows)


def _double_columns(array: np.ndarray, rows: list[int]) -> np.ndarray:
    """Return an array with twice the columns of `array`, into which only `rows` are copied.

    The other rows are never written, so the operating system allocates no memory for them.
    """
    row_count, column_count = array.shape
    doubled = np.zeros((row_count, 2 * column_count), array.dtype)
    doubled[rows, :column_count] = array[rows]
    return doubled
