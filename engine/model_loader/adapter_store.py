"""Keeps the unmerged LoRA adapters on the host, and copies them to their slots on the device."""

import uuid
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from rollout.engine.config import EngineConfig
from rollout.engine.layers.weight_table import WeightTable
from rollout.engine.model_loader.lora import shard_lora_delta, split_lora_delta
from rollout.engine.model_loader.weight_schema import WeightSchema
from rollout.engine.request import LoadedAdapter
from rollout.kernels.lora import LoraWeights
from rollout.weight_sync import LoraDelta

HostFactors = dict[str, LoraDelta]  # This rank's shards by weight name, with a scale of 1.


class SlotViews(NamedTuple):
    """One weight's factors in all slots."""

    a: Tensor  # [slot_count, rank, columns]
    b: Tensor  # [slot_count, rows, rank]


def allocate_adapter_slots(table: WeightTable, config: EngineConfig) -> None:
    """Give each of `table.lora_layers` its weights, if `config` enables adapters."""
    if not config.enable_lora:
        return
    slot_count = config.max_loaded_loras
    rank = config.padded_lora_rank
    for layer in table.lora_layers:
        shapes = [table.shards[name].local_shape for name in layer.weight_names]
        first_output_size, input_size = shapes[0]
        layer.weights = LoraWeights(
            a=table.allocate(table.dtype, slot_count, len(shapes), rank, input_size),
            b=table.allocate(table.dtype, slot_count, sum(shape[0] for shape in shapes), rank),
            first_output_size=first_output_size,
        )


class AdapterStore:
    """The host copies outlive a release of the weights, so a trainer need not send them again."""

    def __init__(self, table: WeightTable, schema: WeightSchema, config: EngineConfig) -> None:
        self.adapters: dict[str, LoadedAdapter] = {}  # By name. It is replaced, never modified.
        self._table = table
        self._schema = schema
        self._config = config
        self._views = _get_slot_views(table)
        self._host_factors: dict[int, HostFactors] = {}  # By slot.
        self._stale_slots: set[int] = set()
        self._load_counts: dict[str, int] = {}

    def get_versions(self) -> dict[str, str]:
        return {name: adapter.version for name, adapter in self.adapters.items()}

    def get_default_versions(self) -> tuple[str, ...]:
        return tuple(
            adapter.version
            for name, adapter in self.adapters.items()
            if adapter.version == self._format_default_version(name)
        )

    def prepare_factors(self, name: str, deltas: Iterable[LoraDelta]) -> HostFactors:
        """Validate and copy an adapter that is to be loaded as `name`. This changes no state."""
        config = self._config
        if not config.enable_lora:
            raise ValueError("loading a LoRA adapter needs the engine's option enable_lora")
        if name not in self.adapters and len(self.adapters) >= config.max_loaded_loras:
            raise ValueError(
                f"max_loaded_loras={config.max_loaded_loras} adapters are loaded: unload one first"
            )
        factors = {}
        for delta in deltas:
            for component in split_lora_delta(self._schema, delta):
                factors[component.name] = self._prepare_delta(component)
        return factors

    def add_adapter(self, name: str, factors: HostFactors, version: str | None) -> None:
        """Add or replace an adapter. `upload_adapters` must run before the next step."""
        used_slots = {adapter.slot for key, adapter in self.adapters.items() if key != name}
        slot = min(set(range(self._config.max_loaded_loras)) - used_slots)
        self._load_counts[name] = self._load_counts.get(name, 0) + 1
        adapter = LoadedAdapter(
            slot=slot,
            version=self._format_default_version(name) if version is None else version,
            cache_salt=uuid.uuid4().hex,
        )
        if name in self.adapters:
            self.remove_adapter(name)
        self.adapters = self.adapters | {name: adapter}
        self._host_factors[slot] = factors
        self._stale_slots.add(slot)

    def remove_adapter(self, name: str) -> None:
        if name not in self.adapters:
            raise ValueError(f"lora_name {name!r} is not loaded")
        slot = self.adapters[name].slot
        del self._host_factors[slot]
        self._stale_slots.discard(slot)
        self.adapters = {key: adapter for key, adapter in self.adapters.items() if key != name}

    def invalidate_slots(self) -> None:
        """Record that the device has lost the adapters."""
        self._stale_slots = set(self._host_factors)

    def upload_adapters(self) -> None:
        """Copy the adapters that the device lacks. Their slots must not be in use."""
        for slot in sorted(self._stale_slots):
            factors = self._host_factors[slot]
            for name, views in self._views.items():
                views.a[slot].zero_()
                views.b[slot].zero_()
                if name in factors:
                    delta = factors[name]
                    rank = len(delta.lora_a)
                    views.a[slot, :rank].copy_(delta.lora_a, non_blocking=True)
                    views.b[slot, :, :rank].copy_(delta.lora_b, non_blocking=True)
        self._stale_slots.clear()

    def _format_default_version(self, name: str) -> str:
        return f"{name}:{self._load_counts[name]}"

    def _prepare_delta(self, delta: LoraDelta) -> LoraDelta:
        if delta.name not in self._views:
            raise ValueError(
                f"an unmerged adapter cannot change {delta.name}: only the projections of "
                "attention and dense MLP layers are supported"
            )
        rank = len(delta.lora_a)
        if rank > self._config.max_lora_rank:
            raise ValueError(
                f"the adapter of {delta.name} has rank {rank}, but max_lora_rank is "
                f"{self._config.max_lora_rank}"
            )
        shard = shard_lora_delta(self._table, delta)
        dtype = self._table.dtype
        lora_a = shard.lora_a.to("cpu", dtype, copy=True)
        lora_b = (shard.lora_b.float() * delta.scale).to("cpu", dtype)
        if not (torch.isfinite(lora_a).all() and torch.isfinite(lora_b).all()):
            raise ValueError(f"the adapter of {delta.name} has values that are not finite")
        return LoraDelta(name=delta.name, lora_a=lora_a, lora_b=lora_b, scale=1.0)


def _get_slot_views(table: WeightTable) -> dict[str, SlotViews]:
    views = {}
    for layer in table.lora_layers:
        if layer.weights is not None:
            output_sizes = [table.shards[name].local_shape[0] for name in layer.weight_names]
            a_views = layer.weights.a.unbind(1)
            b_views = layer.weights.b.split(output_sizes, dim=1)
            for name, a, b in zip(layer.weight_names, a_views, b_views, strict=True):
                views[name] = SlotViews(a=a, b=b)
    return views
