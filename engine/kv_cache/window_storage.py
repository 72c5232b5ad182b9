"""The device's page tables and KV slots of the window groups, which `groups.py` describes."""

from collections.abc import Sequence

import torch
from torch import Tensor

from rollout.engine.memory.region import Allocate
from rollout.engine.resolved_config import ResolvedConfig
from rollout.kernels.ops import get_ops
from rollout.kernels.tables import LayerKV, SamplerOutput, TokenBatch


class WindowGroupStorage:
    """`page_tables` has one table for each window group. `kv_planes` are the target model's."""

    def __init__(
        self,
        page_tables: Tensor,
        kv_planes: Sequence[Tensor],
        config: ResolvedConfig,
        allocate: Allocate,
    ) -> None:
        self._page_tables = page_tables
        self._kv_planes = list(kv_planes)
        self._page_size = config.page_size
        self._slots = allocate(torch.int32, len(page_tables), config.max_batch_tokens)
        self._accepted_slots = allocate(torch.int32, len(page_tables), config.max_decode_tokens)
        self._ops = get_ops(page_tables.device)

    def bind_layer(self, kv: LayerKV, group_index: int) -> LayerKV:
        """Return `kv` with the page table and the slots of a cache group after the first."""
        return kv._replace(
            page_table=self._page_tables[group_index - 1], slots=self._slots[group_index - 1]
        )

    def compute_slots(self, tokens: TokenBatch) -> None:
        """Fill `LayerKV.slots` of all window groups. Call it before each forward pass."""
        self._ops.compute_window_slots(
            self._page_tables,
            tokens.row,
            tokens.kv_index,
            tokens.slot,
            self._page_size,
            self._slots,
        )

    def move_accepted_kv(self, tokens: TokenBatch, sampled: SamplerOutput, node_count: int) -> None:
        """Move each accepted token of a draft tree to the slot of its position."""
        self._ops.compute_window_slots(
            self._page_tables,
            tokens.row,
            tokens.position,
            sampled.accepted_slot,
            self._page_size,
            self._accepted_slots,
        )
        token_count = len(tokens.slot)
        for slots, accepted_slots in zip(self._slots, self._accepted_slots, strict=True):
            group_tokens = tokens._replace(slot=slots[:token_count])
            group_sampled = sampled._replace(accepted_slot=accepted_slots[:token_count])
            for planes in self._kv_planes:
                self._ops.move_accepted_kv(planes, group_tokens, group_sampled, node_count)
