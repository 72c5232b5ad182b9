"""Computes training features by running the target model over replayed sequences."""

from collections.abc import Iterator
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from rollout.engine.kv_cache.manager import LeasedRows, PageLease
from rollout.engine.request import TokenIds
from rollout.engine.resolved_config import ResolvedConfig
from rollout.engine.scheduler.output import PrefillChunk
from rollout.engine.spec_decode.training.replay_buffer import ReplayBuffer, TrainingWindow


class PrefillRunner(Protocol):
    def prepare_leased_rows(self, rows: LeasedRows) -> None:
        """Run the swaps and the page table writes of `rows`, on the active stream."""

    def prefill_for_training(self, chunks: list[PrefillChunk]) -> None:
        """Run a prefill through the last layer, on the active stream."""


class ExtractionBatch(NamedTuple):
    """Several sequences that fit in one prefill, or one sequence that needs several."""

    sequences: list[TokenIds]
    windows: list[TrainingWindow]
    # For each token of the windows, its index in the concatenated sequences.
    token_indices: NDArray[np.int64]


class FeatureExtractor:
    def __init__(self, runner: PrefillRunner, resolved_config: ResolvedConfig) -> None:
        self._runner = runner
        self._config = resolved_config

    def sample_batch(
        self,
        replay_buffer: ReplayBuffer,
        *,
        free_page_count: int,
        max_token_count: int,
        max_windows_per_sequence: int,
    ) -> ExtractionBatch | None:
        """Sample sequences and their windows. Only the first may exceed `max_token_count`.

        Return None if `free_page_count` is too small to reach the first sequence's response.
        """
        config = self._config
        max_token_count = min(max_token_count, config.max_prefill_tokens)
        sequences: list[TokenIds] = []
        windows: list[TrainingWindow] = []
        token_indices = []
        token_count = 0
        while len(sequences) < config.max_running_requests and token_count < max_token_count:
            sequence = replay_buffer.sample_sequence()
            max_length = max_token_count - token_count if sequences else config.context_length
            max_length = min(max_length, config.get_max_request_length(free_page_count))
            length = min(len(sequence.token_ids), max_length)
            sequence_windows = replay_buffer.sample_windows(
                sequence.prompt_length, length, max_windows_per_sequence
            )
            if not sequence_windows:
                break
            length = max(int(window.positions[-1]) for window in sequence_windows) + 1
            sequences.append(sequence.token_ids[:length])
            windows += sequence_windows
            token_indices += [token_count + window.positions for window in sequence_windows]
            token_count += length
            free_page_count -= config.count_request_pages(length)
        if not sequences:
            return None
        return ExtractionBatch(
            sequences=sequences, windows=windows, token_indices=np.concatenate(token_indices)
        )

    def run_prefills(self, sequences: list[TokenIds], page_lease: PageLease) -> Iterator[range]:
        """After each prefill, yield the indices of its tokens in the concatenated sequences.

        Sequence i overwrites row i of the page table.
        """
        config = self._config
        rows = page_lease.allocate_rows(list(map(len, sequences)))
        try:
            self._runner.prepare_leased_rows(rows)
            for start in range(0, len(sequences[0]), config.max_prefill_tokens):
                end = start + config.max_prefill_tokens
                chunks = [
                    PrefillChunk(
                        row=row,
                        start=start,
                        token_ids=token_ids[start:end],
                        pages=rows.pages_by_row[row][: config.count_pages(end)],
                        scored_request=None,
                    )
                    for row, token_ids in enumerate(sequences)
                ]
                self._runner.prefill_for_training(chunks)
                yield range(start, start + sum(len(chunk.token_ids) for chunk in chunks))
        finally:
            page_lease.free_pages(np.unique(rows.page_writes.pages))
