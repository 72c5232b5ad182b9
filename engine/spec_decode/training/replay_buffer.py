"""The token ids of recent rollouts, and the training windows that are sampled from them.

Training uses them once the hidden states that were saved during decoding are exhausted. Their
hidden states are recomputed, which costs a prefill but needs little memory.
"""

from collections import deque
from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from rollout.engine.request import Sample, TokenIds

MAX_REPLAY_TOKEN_COUNT = 1 << 23

WINDOW_LENGTH = 448  # tokens that have a loss
LOCAL_CONTEXT_LENGTH = 128
DISTANT_CONTEXT_LENGTH = 64
MAX_WINDOW_TOKEN_COUNT = WINDOW_LENGTH + LOCAL_CONTEXT_LENGTH + DISTANT_CONTEXT_LENGTH

Item = TypeVar("Item")


class ReplaySequence(NamedTuple):
    token_ids: TokenIds
    prompt_length: int


class TrainingWindow(NamedTuple):
    """A span of a response with its context. Each array has one entry per token.

    The context is the tokens just before the span and a stratified sample of the earlier ones in
    the draft model's attention span, so a window's size is bounded for sequences of any length.
    """

    positions: NDArray[np.int64]  # in the sequence
    span_offsets: NDArray[np.int64]  # from the start of the span; negative in the context
    importance_weights: NDArray[np.int64]  # the number of sequence tokens that each represents


class ReplayBuffer:
    """A FIFO buffer of finished sequences, with at most `MAX_REPLAY_TOKEN_COUNT` tokens."""

    def __init__(self, vocab_size: int, sliding_window: int, seed: int) -> None:
        """`sliding_window` is the draft model's longest, or 0 if it has full attention."""
        self._sliding_window = sliding_window
        self._rng = np.random.default_rng(seed % 2**64)
        self._sequences: deque[ReplaySequence] = deque()
        self._epoch_remainder: list[ReplaySequence] = []
        self._running_sequences: list[ReplaySequence] = []
        self._response_token_frequencies = np.zeros(vocab_size, np.int64)
        self._token_count = 0

    def __len__(self) -> int:
        return len(self._sequences) + len(self._running_sequences)

    def add_samples(self, samples: list[Sample]) -> None:
        """Append finished samples, and evict the oldest."""
        for sequence in _make_sequences(samples):
            self._sequences.append(sequence)
            self._epoch_remainder.append(sequence)
            self._update_counts(sequence, sign=1)
        while self._token_count > MAX_REPLAY_TOKEN_COUNT:
            self._update_counts(self._sequences.popleft(), sign=-1)
        excess_count = max(len(self._epoch_remainder) - len(self._sequences), 0)
        del self._epoch_remainder[:excess_count]

    def set_running_samples(self, samples: list[Sample]) -> None:
        """Replace the unfinished samples, which are sampled once per epoch like the others."""
        previous_ids = set(map(id, self._running_sequences))
        self._running_sequences = _make_sequences(samples)
        self._epoch_remainder = [
            sequence for sequence in self._epoch_remainder if id(sequence) not in previous_ids
        ]
        self._epoch_remainder += self._running_sequences

    def get_most_frequent_ids(
        self, count: int, candidate_ids: TokenIds | None = None
    ) -> NDArray[np.int64]:
        """Return the `count` most frequent token ids of the responses, in increasing order.

        With `candidate_ids`, only those are considered, and the result has indices into them.
        Ties go to the lower id, which a tokenizer tends to assign to the more frequent token.
        """
        frequencies = self._response_token_frequencies.copy()
        for sequence in self._running_sequences:
            np.add.at(frequencies, sequence.token_ids[sequence.prompt_length :], 1)
        if candidate_ids is not None:
            frequencies = frequencies[candidate_ids]
        return np.sort(np.argsort(-frequencies, kind="stable")[:count])

    def sample_sequence(self) -> ReplaySequence:
        """Sample without replacement: each sequence is returned once per epoch."""
        if not self._epoch_remainder:
            self._epoch_remainder = [*self._sequences, *self._running_sequences]
        return pop_random_item(self._epoch_remainder, self._rng)

    def sample_windows(
        self, prompt_length: int, length: int, max_window_count: int
    ) -> list[TrainingWindow]:
        """Return windows over the first `length` tokens of a sequence.

        No window has position 0, which has no preceding hidden state.
        """
        starts = np.arange(max(prompt_length - 1, 1), length, WINDOW_LENGTH)
        if len(starts) > max_window_count:
            starts = self._rng.choice(starts, max_window_count, replace=False)
        return [
            self._build_window(start, min(start + WINDOW_LENGTH, length))
            for start in starts.tolist()
        ]

    def _build_window(self, start: int, end: int) -> TrainingWindow:
        local_start = max(start - LOCAL_CONTEXT_LENGTH, 1)
        local_positions = np.arange(local_start, end)
        distant_start = max(start - self._sliding_window, 1) if self._sliding_window else 1
        distant_start = min(distant_start, local_start)
        stratum_count = min(local_start - distant_start, DISTANT_CONTEXT_LENGTH)
        exact_boundaries = np.linspace(distant_start, local_start, stratum_count + 1)
        if distant_start == 1 and stratum_count > 1:
            # A pretrained model's first key is an attention sink, so every window includes it.
            exact_boundaries[1:] = np.linspace(2, local_start, stratum_count)
        boundaries = exact_boundaries.round().astype(np.int64)
        distant_positions = self._rng.integers(boundaries[:-1], boundaries[1:])
        positions = np.concatenate([distant_positions, local_positions])
        return TrainingWindow(
            positions=positions,
            span_offsets=positions - start,
            importance_weights=np.concatenate([np.diff(boundaries), np.ones_like(local_positions)]),
        )

    def _update_counts(self, sequence: ReplaySequence, sign: int) -> None:
        response_ids = sequence.token_ids[sequence.prompt_length :]
        np.add.at(self._response_token_frequencies, response_ids, sign)
        self._token_count += sign * len(sequence.token_ids)


def _make_sequences(samples: list[Sample]) -> list[ReplaySequence]:
    """Copy the samples that have a response and no error."""
    sequences = [
        ReplaySequence(
            token_ids=sample.token_ids[:MAX_REPLAY_TOKEN_COUNT].copy(),
            prompt_length=sample.request.prompt_length,
        )
        for sample in samples
        if sample.error is None
    ]
    return [
        sequence
        for sequence in sequences
        if len(sequence.token_ids) > max(sequence.prompt_length, 2)
    ]


def pop_random_item(items: list[Item], rng: np.random.Generator) -> Item:
    """Remove and return a random item in constant time. The last item takes its index."""
    index = rng.integers(len(items))
    item = items[index]
    items[index] = items[-1]
    items.pop()
    return item
