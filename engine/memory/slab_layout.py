"""The layout of paged tensors, whose memory is mapped one slab at a time.

A paged tensor is `[planes, pages, ...]`, where a plane is, for example, the keys of one layer. The
CUDA driver maps an allocation only to one contiguous range, and each allocation costs time. So a
slab stores its pages of all planes together, one plane after the other:

    | slab 0: plane 0, plane 1, ... | slab 1: plane 0, plane 1, ... |

Kernels still index a plane as one contiguous tensor, because the indices of pages skip the parts
of the other planes. With two planes and slabs of 4 pages, the page ids 0 to 7 have the indices
0, 1, 2, 3, 8, 9, 10, 11. The scheduler uses page ids, and the device uses only page indices.
The planes of a tensor therefore overlap, and no operation may access a whole plane.
"""

import math
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from rollout.engine.array_utils import Int32Array, round_up
from rollout.engine.memory.region import make_meta_memory
from rollout.kernels.workspace import ALIGNMENT

SLAB_BYTES = 1 << 30  # Approximately, so that the default pool is a whole number of slabs.
# The expected padding of one tensor in one slab: the granularity of the CUDA driver's mappings.
TENSOR_PADDING_BYTES = 2 << 20
# Kernels compute slots, and the index of a key within its plane, in 32 bits.
MAX_VECTOR_COUNT = 1 << 31


class PagedShape(NamedTuple):
    dtype: torch.dtype
    plane_count: int
    page_shape: tuple[int, ...]

    @property
    def plane_page_bytes(self) -> int:
        """The size of one page in one plane."""
        return math.prod(self.page_shape) * self.dtype.itemsize


@dataclass(frozen=True, kw_only=True)
class SlabLayout:
    pages_per_slab: int  # The first slab includes the null page.
    max_plane_count: int = 1  # Of any tensor.
    max_slab_count: int = 1

    @property
    def slab_stride(self) -> int:
        """The difference between the page indices of consecutive slabs."""
        return self.max_plane_count * self.pages_per_slab

    @property
    def index_count(self) -> int:
        """The length of a plane."""
        return (self.max_slab_count - 1) * self.slab_stride + self.pages_per_slab

    def count_slabs(self, page_count: int) -> int:
        """Return the number of slabs that hold the page ids up to and including `page_count`."""
        return page_count // self.pages_per_slab + 1

    def get_page_indices(self, page_ids: Int32Array) -> Int32Array:
        skipped_count = self.slab_stride - self.pages_per_slab
        return page_ids + page_ids // self.pages_per_slab * skipped_count

    def get_slab_range(self, shape: PagedShape, slab: int) -> range:
        """Return the bytes of `slab` within a tensor."""
        start = slab * self.slab_stride * shape.plane_page_bytes
        size_bytes = shape.plane_count * self.pages_per_slab * shape.plane_page_bytes
        return range(start, start + size_bytes)


class PagedArena:
    """A bump allocator of paged tensors over a byte tensor, which need not be mapped."""

    def __init__(self, memory: Tensor, layout: SlabLayout, alignment: int) -> None:
        self.layout = layout
        self.shapes: list[PagedShape] = []
        self.offsets: list[int] = []  # Of each tensor in `memory`.
        self.used_bytes = 0
        self._memory = memory
        self._alignment = alignment

    def __call__(self, dtype: torch.dtype, plane_count: int, /, *page_shape: int) -> Tensor:
        """Return an uninitialized `[plane_count, layout.index_count, *page_shape]` tensor."""
        layout = self.layout
        shape = PagedShape(dtype=dtype, plane_count=plane_count, page_shape=page_shape)
        start = self.used_bytes
        size_bytes = layout.get_slab_range(shape, layout.max_slab_count - 1).stop
        self.shapes.append(shape)
        self.offsets.append(start)
        self.used_bytes += round_up(size_bytes, self._alignment)
        pages = self._memory[start : start + size_bytes].view(dtype).view(-1, *page_shape)
        plane_stride = layout.pages_per_slab * math.prod(page_shape)
        return pages.as_strided(
            (plane_count, layout.index_count, *page_shape), (plane_stride, *pages.stride())
        )


def make_meta_paged_arena() -> PagedArena:
    """Return an arena that only records shapes."""
    return PagedArena(make_meta_memory(), SlabLayout(pages_per_slab=1), ALIGNMENT)


def get_page_bytes(shapes: Sequence[PagedShape]) -> int:
    """Return the size of one page in all planes of all tensors."""
    return sum(shape.plane_count * shape.plane_page_bytes for shape in shapes)


def measure_pool_bytes(shapes: Sequence[PagedShape], page_count: int) -> int:
    """Return the size of `page_count` pages, with the padding of the slabs after the first."""
    page_bytes = get_page_bytes(shapes)
    slab_padding_bytes = page_bytes + len(shapes) * TENSOR_PADDING_BYTES
    slab_count = _choose_slab_count(page_count * page_bytes)
    return page_count * page_bytes + (slab_count - 1) * slab_padding_bytes


def count_fitting_pages(shapes: Sequence[PagedShape], size_bytes: int) -> int:
    """The inverse of `measure_pool_bytes`, rounded down."""
    page_counts = range(1, size_bytes // get_page_bytes(shapes) + 1)
    return bisect_right(page_counts, size_bytes, key=partial(measure_pool_bytes, shapes))


def plan_slab_layout(
    shapes: Sequence[PagedShape], page_count: int, max_page_count: int
) -> SlabLayout:
    """Divide `page_count` pages and the null page into equal slabs.

    The layout has addresses for about `max_page_count` pages, as far as 32-bit indices allow.
    """
    stored_page_count = page_count + 1
    slab_count = _choose_slab_count(stored_page_count * get_page_bytes(shapes))
    pages_per_slab = -(-stored_page_count // slab_count)
    max_plane_count = max(shape.plane_count for shape in shapes)
    vectors_per_page = max(math.prod(shape.page_shape[:-1]) for shape in shapes)
    slab_limit = MAX_VECTOR_COUNT // (max_plane_count * pages_per_slab * vectors_per_page)
    if slab_limit < slab_count:
        return SlabLayout(pages_per_slab=stored_page_count)  # One slab skips no indices.
    max_slab_count = max(page_count, max_page_count) // pages_per_slab + 1
    return SlabLayout(
        pages_per_slab=pages_per_slab,
        max_plane_count=max_plane_count,
        max_slab_count=min(max_slab_count, slab_limit),
    )


def _choose_slab_count(size_bytes: int) -> int:
    return max(round(size_bytes / SLAB_BYTES), 1)
