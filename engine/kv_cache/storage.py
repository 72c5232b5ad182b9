"""The device tensors that are indexed by page: KV, token ids and routed experts."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from rollout.engine.array_utils import round_up
from rollout.engine.kv_cache.groups import locate_layers
from rollout.engine.kv_cache.window_storage import WindowGroupStorage
from rollout.engine.memory.region import Allocate
from rollout.engine.memory.slab_layout import PagedArena
from rollout.engine.resolved_config import ResolvedConfig
from rollout.kernels.tables import LayerKV, PagedTokenIds
from rollout.kernels.workspace import view_workspace

WORD_BYTES = torch.int64.itemsize


class KVCacheStorage:
    """Holds the target model's KV cache, and tracks all other data that moves with a page.

    `kv_planes` are `[planes, pages, heads, page_size, size]` tensors with an entry for each token.
    `page_planes` are `[planes, pages, ...]` tensors that only page copies touch.
    All of them come from `allocate_paged`, so methods take the page indices of `slab_layout`.
    """

    def __init__(
        self,
        *,
        sliding_windows: Sequence[int],
        kv_head_count: int,
        head_size: int,
        dtype: torch.dtype,
        first_centered_pairs: Sequence[int],
        config: ResolvedConfig,
        allocate: Allocate,
        allocate_paged: PagedArena,
        latent_size: int | None = None,
    ) -> None:
        """`sliding_windows` and `first_centered_pairs` have an element for each layer.

        With `latent_size`, only keys are stored, and that many of their channels are the values.
        """
        self.slab_layout = allocate_paged.layout
        self._page_size = config.page_size
        page_shape = (kv_head_count, config.page_size)
        locations = locate_layers(sliding_windows, config.cache_group_count)
        layer_count = max(location.index_in_group for location in locations) + 1  # in one page
        planes_per_layer = 2 if latent_size is None else 1
        kv = allocate_paged(dtype, layer_count * planes_per_layer, *page_shape, head_size)
        if latent_size is not None:
            layers = [LayerKV(k=k, v=k[..., :latent_size]) for k in kv]
            self.kv_planes = [kv]
        elif dtype.itemsize == 1:
            amax = allocate_paged(torch.float32, layer_count, *page_shape, 2)
            layers = [
                LayerKV(k=k, v=v, amax=layer_amax)
                for (k, v), layer_amax in zip(kv.split(2), amax, strict=True)
            ]
            self.kv_planes = [kv.view(torch.uint8), amax]
        else:
            layers = [LayerKV(k=k, v=v) for k, v in kv.split(2)]
            self.kv_planes = [kv]

        table_shape = (config.max_running_requests, config.max_pages_per_row)
        self.page_tables = allocate(torch.int32, config.cache_group_count, *table_shape)
        self.window_groups: WindowGroupStorage | None = None
        if config.has_window_groups:
            self.window_groups = WindowGroupStorage(
                self.page_tables[1:], self.kv_planes, config, allocate
            )
        self.layers: list[LayerKV] = []
        for location, first_pair in zip(locations, first_centered_pairs, strict=True):
            layer = layers[location.index_in_group]
            if layer.amax is not None:
                layer = layer._replace(first_centered_pair=first_pair)
            if self.window_groups is not None and location.group_index > 0:
                layer = self.window_groups.bind_layer(layer, location.group_index)
            self.layers.append(layer)

        self.paged_token_ids = PagedTokenIds(
            page_table=self.page_tables[0],
            token_ids=allocate_paged(torch.int32, 1, config.page_size)[0],
        )
        self.page_planes = [self.paged_token_ids.token_ids[None]]
        self.routed_experts: Tensor | None = None  # [slots, layers, top_k]

    @property
    def record_bytes(self) -> int:
        """The size of a record: one page of every plane, stored contiguously."""
        return sum(round_up(words[:, 0].nbytes, WORD_BYTES) for words in self._view_words())

    def allocate_routed_experts(
        self, dtype: torch.dtype, layer_count: int, top_k: int, allocate_paged: PagedArena
    ) -> None:
        """Store each token's expert ids as one more KV plane, so that they move with its KV."""
        plane = allocate_paged(dtype, 1, 1, self._page_size, layer_count * top_k)
        self.kv_planes.append(plane)
        self.routed_experts = plane.view(-1, layer_count, top_k)

    def add_planes(self, kv_planes: Sequence[Tensor], page_planes: Sequence[Tensor]) -> None:
        """Include a draft model's per-page tensors in page copies and token moves."""
        self.kv_planes += kv_planes
        self.page_planes += page_planes

    def copy_pages(self, source_pages: Tensor, target_pages: Tensor, workspace: Tensor) -> None:
        """Copy through `workspace`, which must hold at least one page of every plane."""
        for words in self._view_words():
            pages_per_copy = len(workspace) // words[:, 0].nbytes
            for sources, targets in zip(
                source_pages.split(pages_per_copy), target_pages.split(pages_per_copy), strict=True
            ):
                staging = view_workspace(
                    workspace, words.dtype, len(words), len(sources), words.shape[2]
                )
                _read_pages(words, sources, staging)
                self._write_pages(words, targets, staging)

    def read_records(self, pages: Tensor, records: Tensor) -> None:
        """Copy `pages` into `records`, a `[pages, record_bytes]` byte tensor."""
        for words, field in self._pair_fields(records):
            _read_pages(words, pages, field)

    def write_records(self, pages: Tensor, records: Tensor) -> None:
        """The inverse of `read_records`."""
        for words, field in self._pair_fields(records):
            self._write_pages(words, pages, field)

    def _write_pages(self, words: Tensor, pages: Tensor, source: Tensor) -> None:
        """Like `words.index_copy_(1, pages, source)`, through a contiguous view of all planes.

        With deterministic algorithms, torch would copy the whole of the non-contiguous `words`.
        """
        plane_count, index_count, word_count = words.shape
        plane_stride = self.slab_layout.pages_per_slab
        plane_starts = range(0, plane_count * plane_stride, plane_stride)
        rows = words.as_strided((plane_starts[-1] + index_count, word_count), (word_count, 1))
        offsets = torch.arange(0, plane_starts.stop, plane_stride, device=pages.device)
        rows.index_put_((offsets[:, None] + pages,), source)

    def _view_words(self) -> Iterator[Tensor]:
        """Yield each tensor as `[planes, pages, words]` of integers, which torch copies exactly."""
        for planes in (*self.page_planes, *self.kv_planes):
            words = planes.flatten(2)
            yield words.view(torch.int64 if words[0, 0].nbytes % WORD_BYTES == 0 else torch.uint8)

    def _pair_fields(self, records: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield each tensor of `_view_words`, and its part of `records` in the same layout."""
        offset = 0
        for words in self._view_words():
            field_bytes = words[:, 0].nbytes
            field = records[:, offset : offset + field_bytes].view(words.dtype)
            yield words, field.unflatten(1, (len(words), -1)).transpose(0, 1)
            offset += round_up(field_bytes, WORD_BYTES)


def _read_pages(words: Tensor, pages: Tensor, out: Tensor) -> None:
    """Like `torch.index_select` in dimension 1, which copies a non-contiguous CPU tensor."""
    torch.gather(words, 1, pages[:, None].expand(out.shape), out=out)
