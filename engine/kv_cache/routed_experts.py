"""Reads the expert ids that are stored beside each token's KV."""

from collections.abc import Sequence
from contextlib import nullcontext

import numpy as np
import torch
from torch import Tensor

from rollout.engine.kv_cache.page_pool import PageIds
from rollout.engine.memory.slab_layout import SlabLayout


class RoutedExpertsReader:
    def __init__(
        self,
        routed_experts: Tensor,
        dense_layer_ids: Sequence[int],
        page_size: int,
        slab_layout: SlabLayout,
    ) -> None:
        """`routed_experts` has the shape `[slots, layers, top_k]`."""
        self._experts_by_page = routed_experts.unflatten(0, (-1, page_size))
        self._dense_layer_ids = list(dense_layer_ids)
        self._page_size = page_size
        self._slab_layout = slab_layout
        # A separate stream, so that a read does not wait for the queued steps.
        self._stream = None
        if routed_experts.is_cuda:
            self._stream = torch.cuda.Stream(routed_experts.device, priority=-1)

    def extend_routed_experts(self, known: np.ndarray, pages: PageIds, length: int) -> np.ndarray:
        """Return `known` followed by the experts of the positions from `len(known)` to `length`.

        The steps that computed those positions must have finished.
        """
        start = len(known)
        first_page, offset = divmod(start, self._page_size)
        end_page = -(-length // self._page_size)
        page_indices = self._slab_layout.get_page_indices(pages[first_page:end_page])
        with nullcontext() if self._stream is None else torch.cuda.stream(self._stream):
            indices = torch.from_numpy(page_indices).to(self._experts_by_page.device)
            by_position = self._experts_by_page.index_select(0, indices).flatten(0, 1)
            new_experts = by_position[offset:][: length - start].cpu().numpy()
        new_experts[:, self._dense_layer_ids] = 0  # no kernel writes these entries
        return np.concatenate([known, new_experts]) if start else new_experts
