"""Merges a LoRA adapter that arrives without its base model into the engine's weights."""

from collections import deque
from collections.abc import Collection

import torch
from torch import Tensor

from rollout.engine.layers.embedding import EMBEDDING_WEIGHT_NAME
from rollout.engine.layers.weight_table import WeightTable
from rollout.engine.model_loader.fingerprint import WeightFingerprint
from rollout.weight_sync import LoraDelta, merge_lora_deltas

# An adapter counts as already merged if the base has changed in this nearly its direction.
# Unrelated changes give a cosine similarity within about 0.1 of zero.
MERGED_COSINE_SIMILARITY = 0.6
# If the base changed by more than this multiple of the adapter, it contains an earlier adapter,
# and training has restarted from zero.
MAX_MERGED_NORM_RATIO = 4.0
COMPARED_VALUE_COUNT = 2048


class AdapterMerger:
    """Keeps a host copy of the base weights, so that each adapter replaces the previous one.

    The base value of a weight is whatever was last written to it as a whole tensor.
    """

    def __init__(self, table: WeightTable, fingerprint: WeightFingerprint) -> None:
        self._table = table
        self._fingerprint = fingerprint
        self._base_weights: dict[str, Tensor] = {}  # copied when the first adapter arrives
        self._adapted_names: set[str] = set()  # of weights that now differ from their base
        self._premerged_names: set[str] = set()  # of weights whose sender merged an adapter
        # Fingerprints of earlier weights: the last known base, and the latest two versions.
        self._base_values: Tensor | None = None
        self._recent_values: deque[Tensor] = deque(maxlen=2)

    @property
    def uncopied_names(self) -> set[str]:
        """The weights whose base value exists only on the device."""
        return self._table.tensors.keys() - self._base_weights.keys()

    @property
    def has_merged_adapter(self) -> bool:
        return bool(self._adapted_names or self._premerged_names)

    def record_write(self, name: str, has_merged_adapter: bool) -> None:
        self._base_weights.pop(name, None)
        self._adapted_names.discard(name)
        if has_merged_adapter:
            self._premerged_names.add(name)
        else:
            self._premerged_names.discard(name)

    def record_commit(self, fingerprint_values: Tensor) -> None:
        if self._base_values is None and not self._premerged_names:
            self._base_values = fingerprint_values
        self._recent_values.append(fingerprint_values)

    def check_can_merge(self, deltas: dict[str, LoraDelta]) -> None:
        """Raise a `ValueError` if merging `deltas`, by weight name, would give wrong weights."""
        if self._table.scales:  # rounding would take a small delta back to the base's FP8 values
            raise ValueError(
                "quantization='fp8' keeps no exact base to add an adapter to: send the merged model"
            )
        if self._has_premerged_adapter(deltas) or self._is_already_merged(deltas):
            raise ValueError(
                "the weights already have a LoRA adapter merged into them, so this adapter would "
                "count twice: send the base model's weights first, or keep sending merged weights"
            )

    def merge_deltas(self, deltas: dict[str, LoraDelta], missing_names: Collection[str]) -> None:
        """Set the weights to the base plus `deltas`, and restore the `missing_names`."""
        tensors = self._table.tensors
        for name in self.uncopied_names:
            self._base_weights[name] = tensors[name].to("cpu", copy=True)
        for name in {*missing_names, *self._adapted_names, *deltas}:
            tensors[name].copy_(self._base_weights[name])
        self._base_values = self._fingerprint.read_values()
        self._adapted_names = set(deltas)
        for name, delta in deltas.items():
            tensors[name].copy_(merge_lora_deltas(tensors[name], [delta]))

    def _has_premerged_adapter(self, deltas: dict[str, LoraDelta]) -> bool:
        """Return whether a sender merged an adapter that changed the base. A new one is zero."""
        if self._premerged_names.isdisjoint(deltas):
            return False
        # The fingerprint can miss an adapter that changes only a few rows of the embedding.
        if self._base_values is None or deltas.keys() == {EMBEDDING_WEIGHT_NAME}:
            return True
        values = self._fingerprint.read_values()
        return not torch.equal(values.view(torch.uint8), self._base_values.view(torch.uint8))

    def _is_already_merged(self, deltas: dict[str, LoraDelta]) -> bool:
        """Detect a merged model that came as plain tensors, such as `merge_and_unload()` gives.

        Compare the adapter's effect on some newly written weights with how they last changed.
        """
        earlier_values = [] if self._base_values is None else [self._base_values]
        earlier_values += self._recent_values
        adapter_changes: list[Tensor] = []
        base_changes: list[Tensor] = []
        for name in sorted(self.uncopied_names.intersection(deltas)):
            weight = self._table.tensors[name]
            if weight.dtype != self._table.dtype or weight.numel() == 0 or not earlier_values:
                continue
            base = self._fingerprint.sample_tensor(weight, name).float()
            merged = merge_lora_deltas(weight.float(), [deltas[name]])
            adapter_changes.append(self._fingerprint.sample_tensor(merged, name) - base)
            earlier = [self._fingerprint.select_weight(values, name) for values in earlier_values]
            base_changes.append(base - torch.stack(earlier))
            if sum(map(len, adapter_changes)) >= COMPARED_VALUE_COUNT:
                break
        if not adapter_changes:
            return False
        base_change = torch.cat(base_changes, dim=1)  # one row for each earlier fingerprint
        adapter_change = torch.cat(adapter_changes)
        similarities = torch.cosine_similarity(base_change, adapter_change, dim=-1)
        has_similar_norm = base_change.norm(dim=-1) < MAX_MERGED_NORM_RATIO * adapter_change.norm()
        return bool((has_similar_norm & (similarities > MERGED_COSINE_SIMILARITY)).any())
