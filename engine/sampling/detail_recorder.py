"""Records top logprobs and sampling masks inside the decode graph, and reads them afterward."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rollout.engine.array_utils import Int32Array
from rollout.engine.device.stream import DeviceStream
from rollout.engine.request import TokenLogprobs
from rollout.engine.scheduler.output import DecodeBatch
from rollout.kernels.logprob_details import (
    RETURNS_MASK_COLUMN,
    TOP_COUNT_COLUMN,
    TOP_WIDTHS,
    LogprobDetails,
    count_bitmap_words,
    count_detail_words,
    view_logprob_details,
)
from rollout.kernels.ops import get_ops
from rollout.kernels.tables import PADDING_INDEX, RequestState, SamplerOutput, TokenBatch
from rollout.kernels.workspace import slice_workspace_after, view_workspace

# The host learns the masks' sizes only after a step. It copies this many words for each token in
# advance, which is enough for a trained model, and fetches larger masks when it reads the step.
PREFETCHED_WORDS_PER_TOKEN = 128


class RecordedStep(NamedTuple):
    """Copies of one step's details, which are valid once the stream has run the step."""

    details: LogprobDetails  # On the host, with only the first `mask_words`.
    device_mask_words: Tensor | None  # All of them. None if no row returns masks.
    top_counts: Int32Array  # By index in the batch.
    padded_row_count: int


class DetailRecorder:
    """The details are in the workspace, from the end of a step until the start of the next one."""

    def __init__(
        self,
        *,
        request_state: RequestState,
        selection: Tensor,
        workspace: Tensor,
        vocab_limit: int,
        stream: DeviceStream,
    ) -> None:
        self._ops = get_ops(stream.device)
        self._request_state = request_state
        self._selection = selection
        self._workspace = workspace
        self._vocab_limit = vocab_limit
        self._bitmap_word_count = count_bitmap_words(vocab_limit)
        self._stream = stream

    def prepare_batch(self, batch: DecodeBatch) -> int:
        """Queue the copy of the batch's selection. Return its `top_width`, or 0 without details."""
        if batch.detail_selection is None:
            return 0
        selection = batch.detail_selection.clip(max=self._vocab_limit)
        self._stream.copy_into(self._selection[: batch.padded_row_count], selection)
        max_top_count = selection[:, TOP_COUNT_COLUMN].max()
        return next(width for width in TOP_WIDTHS if width >= max_top_count)

    def record_details(
        self,
        logits: Tensor,
        tokens: TokenBatch,
        sampled: SamplerOutput,
        padded_row_count: int,
        top_width: int,
    ) -> None:
        """Run the kernels. No later kernel of the step may use the workspace."""
        token_count = len(logits)
        words = self._view_words(token_count, top_width, self._bitmap_word_count)
        self._ops.record_logprob_details(
            logits,
            tokens,
            self._request_state,
            sampled,
            self._selection[:padded_row_count],
            slice_workspace_after(self._workspace, words.nbytes),
            view_logprob_details(words, token_count, top_width),
        )

    def copy_step(self, batch: DecodeBatch, top_width: int) -> RecordedStep:
        """Queue the copies of the latest step's details."""
        selection = batch.detail_selection
        assert selection is not None
        token_count = batch.padded_row_count * batch.tree.node_count
        device_mask_words = None
        prefetched_count = 0
        if selection[:, RETURNS_MASK_COLUMN].any():
            all_words = self._view_words(token_count, top_width, self._bitmap_word_count)
            device_mask_words = all_words[count_detail_words(token_count, top_width, 0) :].clone()
            prefetched_count = min(PREFETCHED_WORDS_PER_TOKEN, self._bitmap_word_count)
        words = self._view_words(token_count, top_width, prefetched_count)
        host_words = torch.from_numpy(self._stream.copy_to_host(words))
        return RecordedStep(
            details=view_logprob_details(host_words, token_count, top_width),
            device_mask_words=device_mask_words,
            top_counts=selection[:, TOP_COUNT_COLUMN].clip(max=self._vocab_limit),
            padded_row_count=batch.padded_row_count,
        )

    def read_steps(self, steps: list[RecordedStep]) -> dict[int, list[TokenLogprobs]]:
        """Return the details of finished `steps` by row. This does not wait for later steps."""
        results: dict[int, list[TokenLogprobs]] = {}
        for step in steps:
            all_rows = step.details.row.numpy()
            # A tree's nodes come after their parents, so each row's tokens are in order.
            indices = np.flatnonzero(all_rows != PADDING_INDEX)
            columns = zip(
                all_rows[indices].tolist(),
                step.details.logprob.numpy()[indices].tolist(),
                step.details.entropy.numpy()[indices].tolist(),
                step.details.sampling_logprob.numpy()[indices].tolist(),
                self._read_masks(step, indices),
                _read_top_logprobs(step, indices),
                strict=True,
            )
            for row, logprob, entropy, sampling_logprob, mask, top_logprobs in columns:
                entry = TokenLogprobs(
                    logprob=logprob,
                    entropy=entropy,
                    top_logprobs=top_logprobs,
                    token_ids_logprobs=(),
                    sampling_mask=mask,
                    sampling_logprob=None if mask is None else sampling_logprob,
                )
                results.setdefault(row, []).append(entry)
        return results

    def _view_words(self, token_count: int, top_width: int, mask_words_per_token: int) -> Tensor:
        word_count = count_detail_words(token_count, top_width, token_count * mask_words_per_token)
        return view_workspace(self._workspace, torch.int32, word_count)

    def _read_masks(self, step: RecordedStep, indices: np.ndarray) -> list[np.ndarray | None]:
        if step.device_mask_words is None:
            return [None] * len(indices)
        offsets = step.details.mask_offset.numpy()[indices]
        word_counts = step.details.mask_word_count.numpy()[indices]
        total_count = int(word_counts.sum())
        if total_count <= len(step.details.mask_words):
            words = step.details.mask_words.numpy()[:total_count].copy()  # out of pinned memory
        else:
            words = self._stream.read_finished_words(step.device_mask_words[:total_count])

        masks: list[np.ndarray | None] = []
        for offset, word_count in zip(offsets.tolist(), word_counts.tolist(), strict=True):
            if word_count == 0:
                masks.append(None)
            elif word_count == self._bitmap_word_count:
                masks.append(words[offset : offset + word_count].view(np.uint8))
            else:
                masks.append(words[offset : offset + word_count])
        return masks


def _read_top_logprobs(
    step: RecordedStep, indices: np.ndarray
) -> list[tuple[tuple[float, int], ...]]:
    width = step.top_counts.max()
    if width == 0:
        return [()] * len(indices)
    columns = zip(
        step.top_counts[indices % step.padded_row_count].tolist(),
        step.details.top_logprobs.numpy()[indices, :width].tolist(),
        step.details.top_ids.numpy()[indices, :width].tolist(),
        strict=True,
    )
    return [
        tuple(zip(logprobs[:count], token_ids[:count], strict=True))
        for count, logprobs, token_ids in columns
    ]
