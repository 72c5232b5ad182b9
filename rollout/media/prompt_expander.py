"""Matches a prompt's placeholders with its media, and expands those that are single tokens.

Expanded placeholders are only checked. No token is ever decoded and encoded again.
"""

from typing import Any

import numpy as np
import torch
from transformers import AutoProcessor

from rollout.engine.config import EngineConfig
from rollout.engine.layers.vision_spec import VisionSpec
from rollout.engine.media import MediaItem, PromptMedia
from rollout.engine.model_loader.hub import fetch_files
from rollout.engine.model_loader.model_info import METADATA_FILE_PATTERNS
from rollout.engine.models.vision_tower import create_vision_tower
from rollout.engine.request import TokenIds
from rollout.media.files import FileReader
from rollout.media.item_processor import ItemProcessor
from rollout.media_prompt import MediaSources

MAX_ITEM_COUNT = 512  # of each modality in one prompt
TOKEN_TYPES = {"image": 1, "video": 2}  # transformers' `mm_token_type_ids`


class PromptExpander:
    """`processor` is a transformers processor, or None for that of the checkpoint."""

    def __init__(
        self,
        *,
        spec: VisionSpec,
        processor: Any,
        config: EngineConfig,
        dtype: torch.dtype,
        context_length: int,
    ) -> None:
        self._spec = spec
        self._context_length = context_length
        self._tower = create_vision_tower(spec)
        self._item_processor = ItemProcessor(
            spec=spec,
            tower=self._tower,
            processor=processor or _load_processor(config),
            file_reader=FileReader(config),
            dtype=dtype,
        )

    def expand_prompt(
        self, token_ids: TokenIds, sources: MediaSources
    ) -> tuple[TokenIds, PromptMedia]:
        sources_by_modality = {"image": sources.images, "video": sources.videos}
        for modality, modality_sources in sources_by_modality.items():
            self._check_item_count(token_ids, modality, len(modality_sources))

        items_by_modality = {}
        token_count = 0
        for modality in self._spec.placeholder_ids:
            items = []
            for index, source in enumerate(sources_by_modality[modality]):
                items.append(self._process_item(modality, index, source, sources))
                token_count += items[-1].token_count
                self._check_length(token_count)
            items_by_modality[modality] = items
            token_ids = self._expand_placeholders(token_ids, modality, items)
        self._check_length(len(token_ids))
        return token_ids, self._locate_items(token_ids, items_by_modality)

    def _check_item_count(self, token_ids: TokenIds, modality: str, item_count: int) -> None:
        """Reject what can be rejected before any file is read."""
        token_id = self._spec.placeholder_ids.get(modality)
        if token_id is None:
            if item_count:
                raise ValueError(f"{modality}s are not supported for this model")
            return
        if item_count > MAX_ITEM_COUNT:
            raise ValueError(
                f"the prompt has {item_count} {modality}s, but the limit is {MAX_ITEM_COUNT}"
            )
        placeholder_count = np.count_nonzero(token_ids == token_id)
        if placeholder_count < item_count or (placeholder_count and not item_count):
            raise ValueError(
                f"the prompt has {placeholder_count} {modality} placeholders (id {token_id}) "
                f"for {item_count} {modality}s"
            )

    def _process_item(
        self, modality: str, index: int, source: Any, sources: MediaSources
    ) -> MediaItem:
        try:
            return self._item_processor.process_item(
                modality, source, sources.processor_kwargs or {}
            )
        except ValueError as error:
            raise ValueError(f"{modality} {index}: {error}") from None

    def _check_length(self, token_count: int) -> None:
        if token_count > self._context_length:
            raise ValueError(
                f"with its media, the prompt has at least {token_count} tokens, which exceeds the "
                f"model's context length (context_length={self._context_length})"
            )

    def _expand_placeholders(
        self, token_ids: TokenIds, modality: str, items: list[MediaItem]
    ) -> TokenIds:
        token_id = self._spec.placeholder_ids[modality]
        indices = np.flatnonzero(token_ids == token_id)
        expected_runs = [
            length for item in items for length in _get_run_lengths(item.token_ids, token_id)
        ]
        if len(items) < len(indices) == len(expected_runs):
            # Trainers that prepare prompts for vLLM collapse each run to one token.
            repeat_counts = np.ones(len(token_ids), np.int64)
            repeat_counts[indices] = expected_runs
            expanded_ids = np.repeat(token_ids, repeat_counts)
        else:
            expanded_ids = self._replace_single_placeholders(token_ids, modality, items)
        if _get_run_lengths(expanded_ids, token_id) != expected_runs:
            raise ValueError(
                f"the prompt has {len(indices)} {modality} placeholders (id {token_id}) for "
                f"{len(items)} {modality}s: expected one for each, or the processor's runs of "
                f"{sum(expected_runs)} in total"
            )
        return expanded_ids

    def _replace_single_placeholders(
        self, token_ids: TokenIds, modality: str, items: list[MediaItem]
    ) -> TokenIds:
        """A later turn may have single placeholders after the expanded ones of earlier turns."""
        token_id = self._spec.placeholder_ids[modality]
        indices = np.flatnonzero(token_ids == token_id)
        segments = []
        copied_length = 0
        next_placeholder = 0
        for item in items:
            if next_placeholder >= len(indices):
                break
            start = int(indices[next_placeholder])
            run_length = _get_run_lengths(item.token_ids, token_id)[0]
            has_first_run = token_ids[start:][:run_length].tolist() == [token_id] * run_length
            if has_first_run and len(indices) > len(items):
                next_placeholder += item.token_count
                continue
            next_placeholder += 1
            replaced = self._get_placeholder_range(token_ids, start, modality)
            segments += [token_ids[copied_length : replaced.start], item.token_ids]
            copied_length = replaced.stop
        return np.concatenate([*segments, token_ids[copied_length:]])

    def _get_placeholder_range(self, token_ids: TokenIds, index: int, modality: str) -> slice:
        """Return the range of the single placeholder at `index`, with any delimiters."""
        delimited_ids = self._spec.get_delimited_placeholder(modality)
        margin = len(delimited_ids) // 2
        delimited_range = slice(index - margin, index + margin + 1)
        if tuple(token_ids[delimited_range]) != delimited_ids:
            raise ValueError(
                f"a single {modality} placeholder must be the ids {list(delimited_ids)}, "
                "as the chat template writes them"
            )
        return delimited_range

    def _locate_items(
        self, token_ids: TokenIds, items_by_modality: dict[str, list[MediaItem]]
    ) -> PromptMedia:
        token_types = np.zeros(len(token_ids), np.int32)
        items_by_start = {}
        for modality, items in items_by_modality.items():
            indices = np.flatnonzero(token_ids == self._spec.placeholder_ids[modality])
            token_types[indices] = TOKEN_TYPES[modality]
            for item in items:
                items_by_start[indices[0]] = item
                indices = indices[item.token_count :]
        items = [items_by_start[start] for start in sorted(items_by_start)]
        token_indices = np.flatnonzero(token_types).astype(np.int32)

        media = PromptMedia(items=tuple(items), token_indices=token_indices, rope_positions=None)
        for _, item_indices in media.iter_items():
            if np.ptp(token_types[item_indices]):
                raise ValueError("an image's placeholders are between those of one video")
        return PromptMedia(
            items=media.items,
            token_indices=token_indices,
            rope_positions=self._tower.compute_rope_positions(token_types, items),
        )


def _get_run_lengths(token_ids: TokenIds, token_id: int) -> list[int]:
    """Return the length of each run of consecutive `token_id`."""
    edges = np.flatnonzero(np.diff(token_ids == token_id, prepend=False, append=False))
    lengths: list[int] = (edges[1::2] - edges[::2]).tolist()
    return lengths


def _load_processor(config: EngineConfig) -> Any:
    path = config.tokenizer_path or config.checkpoint_path
    try:
        directory = fetch_files(path, METADATA_FILE_PATTERNS)
        return AutoProcessor.from_pretrained(directory, trust_remote_code=False)
    except Exception as error:  # transformers raises several unrelated classes.
        raise ValueError(
            f"cannot load a processor from {path!r}: install rollout-engine[vision], or pass "
            f"processor to Engine ({error})"
        ) from error
