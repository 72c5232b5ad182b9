"""The slab layout of paged tensors, and the mapping of their memory."""

import errno
import os

import numpy as np
import pytest
import torch

from rollout.engine.memory.paged_region import PagedRegion
from rollout.engine.memory.slab_layout import (
    MAX_VECTOR_COUNT,
    SLAB_BYTES,
    PagedShape,
    SlabLayout,
    count_fitting_pages,
    get_page_bytes,
    plan_slab_layout,
)
from rollout.engine.memory.virtual_memory import create_virtual_memory
from tests.utils.paged_memory import LimitedVirtualMemory

GIB = 1 << 30
# Qwen3-8B's KV and token ids, and a draft model's KV and hidden states.
LARGE_SHAPES = [
    PagedShape(dtype=torch.bfloat16, plane_count=72, page_shape=(8, 16, 128)),
    PagedShape(dtype=torch.int32, plane_count=1, page_shape=(16,)),
    PagedShape(dtype=torch.bfloat16, plane_count=2, page_shape=(8, 16, 128)),
    PagedShape(dtype=torch.bfloat16, plane_count=1, page_shape=(4096,)),
]
SMALL_SHAPES = [
    PagedShape(dtype=torch.int64, plane_count=6, page_shape=(3, 1001)),
    PagedShape(dtype=torch.int32, plane_count=1, page_shape=(5,)),
    PagedShape(dtype=torch.int32, plane_count=2, page_shape=(7, 300)),
]
SMALL_LAYOUT = SlabLayout(pages_per_slab=37, max_plane_count=6, max_slab_count=4)


def create_region(virtual_memory, shapes=SMALL_SHAPES, layout=SMALL_LAYOUT):
    return PagedRegion(
        shapes=shapes, layout=layout, min_slab_count=1, virtual_memory=virtual_memory
    )


def test_pages_are_disjoint_and_survive_resizing(device):
    device = torch.empty(0, device=device).device
    region = create_region(create_virtual_memory(device))
    arena = region.create_arena()
    tensors = [arena(shape.dtype, shape.plane_count, *shape.page_shape) for shape in SMALL_SHAPES]
    planes = [plane for tensor in tensors for plane in tensor]
    page_ids = np.arange(3 * SMALL_LAYOUT.pages_per_slab)
    indices = torch.from_numpy(SMALL_LAYOUT.get_page_indices(page_ids)).to(device)
    labels = torch.arange(len(planes) * len(indices), device=device).view(len(planes), -1)

    region.map_slabs(4)
    for plane, plane_labels in zip(planes, labels, strict=True):
        plane.flatten(1)[indices] = plane_labels[:, None].to(plane.dtype)
    region.unmap_slabs(3)
    region.map_slabs(4)
    for plane, plane_labels in zip(planes, labels, strict=True):
        assert (plane.flatten(1)[indices] == plane_labels[:, None]).all()
    region.close()


def test_access_to_unmapped_host_memory_faults():
    virtual_memory = LimitedVirtualMemory(GIB)
    region = create_region(virtual_memory)
    region.map_slabs(2)
    region.unmap_slabs(1)
    # Unlike an access in this process, a system call reports the fault as an error.
    read_descriptor, write_descriptor = os.pipe()
    memory = region.memory.numpy()
    assert os.write(write_descriptor, memory[:1]) == 1
    with pytest.raises(OSError, match=os.strerror(errno.EFAULT)):
        os.write(write_descriptor, memory[region.get_size_bytes(1) :][:1])
    os.close(read_descriptor)
    os.close(write_descriptor)
    region.close()


def test_failed_resume_leaves_nothing_mapped():
    virtual_memory = LimitedVirtualMemory(GIB)
    region = create_region(virtual_memory)
    region.release()
    virtual_memory.total_bytes = region.resume_bytes - 1
    with pytest.raises(torch.OutOfMemoryError):
        region.resume()
    assert not region.is_resident
    assert not virtual_memory.mappings
    virtual_memory.total_bytes += 1
    region.resume()
    assert len(virtual_memory.mappings) == len(SMALL_SHAPES)
    region.close()
    assert not virtual_memory.reservations


@pytest.mark.parametrize("budget_bytes", [3 * GIB, 31 * GIB, 59 * GIB + 12345])
def test_slabs_fit_their_budget_with_the_driver_granularity(budget_bytes):
    page_count = count_fitting_pages(LARGE_SHAPES, budget_bytes)
    layout = plan_slab_layout(LARGE_SHAPES, page_count, max_page_count=0)
    virtual_memory = LimitedVirtualMemory(0)
    virtual_memory.granularity = 2 << 20
    region = create_region(virtual_memory, LARGE_SHAPES, layout)
    assert region.resume_bytes == pytest.approx(SLAB_BYTES, rel=0.03)
    size_bytes = region.get_size_bytes(layout.count_slabs(page_count))
    assert 0.99 * budget_bytes < size_bytes < 1.005 * budget_bytes
    region.close()


@pytest.mark.parametrize(("default_gib", "expected_slab_count"), [(16, 63), (100, 1)])
def test_key_indices_fit_in_32_bits(default_gib, expected_slab_count):
    shapes = [PagedShape(dtype=torch.float8_e4m3fn, plane_count=48, page_shape=(2, 16, 32))]
    page_count = default_gib * GIB // get_page_bytes(shapes)
    layout = plan_slab_layout(shapes, page_count, max_page_count=10 * page_count)
    assert layout.max_slab_count == expected_slab_count
    assert layout.count_slabs(page_count) <= layout.max_slab_count
    assert layout.index_count * 2 * 16 <= MAX_VECTOR_COUNT
