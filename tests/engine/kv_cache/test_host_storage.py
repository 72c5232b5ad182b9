"""Pages that return from host memory equal the originals, and belong to one weight version."""

from contextlib import suppress
from dataclasses import replace

import numpy as np
import pytest
import torch

from rollout.engine.device.stream import DeviceStream
from rollout.engine.kv_cache import host_storage
from rollout.engine.kv_cache.host_pool import PageSwap
from rollout.engine.kv_cache.storage import KVCacheStorage
from rollout.engine.memory import host_memory
from rollout.engine.memory.region import Arena
from rollout.engine.memory.slab_layout import PagedArena, SlabLayout
from rollout.engine.spec_decode.training.feature_extractor import FeatureExtractor
from tests.utils.assertions import assert_matches, get_responses
from tests.utils.draft_models import MANUAL_TRAINING_OPTIONS
from tests.utils.models import make_random_prompts
from tests.utils.scheduling import CPU_LIKE_CONFIG
from tests.utils.stepping import get_core

SLOT_COUNT = 9


def make_swap(is_swap_out, pages, host_slots):
    return PageSwap(
        is_swap_out=is_swap_out,
        pages=np.array(pages, np.int32),
        host_slots=np.array(host_slots, np.int32),
    )


@pytest.mark.parametrize(
    ("dtype", "page_size", "latent_size"),
    [(torch.bfloat16, 16, None), (torch.float8_e4m3fn, 1, None), (torch.float32, 4, 4)],
    ids=["bf16", "fp8", "latent"],
)
def test_swaps_copy_every_plane_across_slabs(device, monkeypatch, dtype, page_size, latent_size):
    monkeypatch.setattr(host_storage, "SLAB_BYTES", 256)
    generator = torch.Generator().manual_seed(0)
    random_bytes = torch.randint(256, (2, 1 << 19), generator=generator, dtype=torch.uint8)
    random_bytes[:, 1::8] = 0xFF  # Some floats are then NaN, whose bits must also be copied.
    random_bytes[:, ::8] |= 0x80
    memory, paged_memory = random_bytes.to(device)
    allocate = Arena(memory)
    layout = SlabLayout(pages_per_slab=5, max_plane_count=6, max_slab_count=3)
    allocate_paged = PagedArena(paged_memory, layout, alignment=256)
    storage = KVCacheStorage(
        sliding_windows=[0, 0, 0],
        kv_head_count=2,
        head_size=8,
        dtype=dtype,
        first_centered_pairs=[0, 0, 0],
        config=replace(CPU_LIKE_CONFIG, page_count=12, page_size=page_size),
        allocate=allocate,
        allocate_paged=allocate_paged,
        latent_size=latent_size,
    )
    storage.add_planes(
        kv_planes=[allocate_paged(torch.bfloat16, 2, 1, page_size, 8)],
        page_planes=[allocate_paged(torch.bfloat16, 1, 5)],
    )
    storage.allocate_routed_experts(
        torch.uint8, layer_count=3, top_k=1, allocate_paged=allocate_paged
    )
    planes = [plane.view(torch.uint8) for plane in (*storage.kv_planes, *storage.page_planes)]
    page_indices = layout.get_page_indices(np.arange(13)).tolist()
    expected_planes = [plane[:, page_indices].cpu() for plane in planes]
    for plane in expected_planes:
        plane[:, [7, 8, 9, 10, 11]] = plane[:, [5, 1, 2, 4, 3]]

    stream = DeviceStream(memory.device)
    workspace = allocate(torch.uint8, 3 * storage.record_bytes)
    host = host_storage.HostKVStorage(storage, SLOT_COUNT, workspace, stream)
    assert host.allocated_bytes == 0
    with stream.activate():
        host.execute_swaps([make_swap(True, [5, 1, 2, 4, 3], [0, 1, 3, 4, 8])])
        host.execute_swaps([make_swap(False, [7], [0])])
        host.execute_swaps([make_swap(False, [8, 9, 10, 11], [1, 3, 4, 8])])
    stream.synchronize()
    assert host.allocated_bytes == SLOT_COUNT * storage.record_bytes
    for plane, expected_plane in zip(planes, expected_planes, strict=True):
        assert torch.equal(plane[:, page_indices].cpu(), expected_plane)


def test_evicted_history_is_swapped_in_until_weights_change(
    make_engine, device, policy, other_policy
):
    engine = make_engine(device=device, max_total_tokens=128)
    storage = get_core(engine).model_runner.host_kv_storage
    prompt, *long_prompts = make_random_prompts(60, 119, 119)
    [response] = get_responses(assert_matches(engine, policy, [prompt]))
    history = [*prompt, *response, 5]
    assert storage.allocated_bytes == 0

    assert_matches(engine, policy, long_prompts[:1])
    assert assert_matches(engine, policy, [history]).report.cached_tokens == 64
    assert_matches(engine, policy, long_prompts[1:])
    engine.update_weights_from_tensor(other_policy)
    assert assert_matches(engine, other_policy, [history]).report.cached_tokens == 0


@pytest.mark.parametrize(("has_failed_swap", "cached_token_count"), [(False, 64), (True, 0)])
def test_history_that_draft_training_evicts_is_swapped_out(
    make_engine, device, policy, monkeypatch, has_failed_swap, cached_token_count
):
    def raise_oom_error(swaps):
        raise torch.OutOfMemoryError

    engine = make_engine(device=device, max_total_tokens=128, **MANUAL_TRAINING_OPTIONS)
    core = get_core(engine)
    runner = core.model_runner
    prompt, replayed_ids = make_random_prompts(60, 128)
    [response] = get_responses(assert_matches(engine, policy, [prompt]))

    extractor = FeatureExtractor(runner, core.resolved_config)
    with monkeypatch.context() as patch, suppress(torch.OutOfMemoryError):
        if has_failed_swap:
            patch.setattr(runner.host_kv_storage, "execute_swaps", raise_oom_error)
        with core.scheduler.lease_pages() as lease, runner.stream.activate():
            list(extractor.run_prefills([np.array(replayed_ids, np.int32)], lease))
    batch = assert_matches(engine, policy, [[*prompt, *response, 5]])
    assert batch.report.cached_tokens == cached_token_count


@pytest.mark.parametrize("max_bytes", [0, 100_000])
def test_host_memory_stays_within_its_limit(make_engine, policy, max_bytes):
    engine = make_engine(max_total_tokens=160, host_kv_cache_bytes=max_bytes)
    batch = assert_matches(engine, policy, make_random_prompts(15, 15), max_new_tokens=70)
    assert batch.report.preemptions > 0
    allocated_bytes = get_core(engine).model_runner.host_kv_storage.allocated_bytes
    assert max_bytes / 2 <= allocated_bytes <= max_bytes


@pytest.mark.parametrize(("limit_text", "has_host_cache"), [("max\n", True), ("4096\n", False)])
def test_container_limit_bounds_the_default_size(
    make_engine, tmp_path, monkeypatch, limit_text, has_host_cache
):
    limit_path = tmp_path / "memory.max"
    limit_path.write_text(limit_text)
    monkeypatch.setattr(host_memory, "CGROUP_LIMIT_PATHS", (limit_path, tmp_path / "absent"))
    assert (get_core(make_engine()).resolved_config.host_page_count > 0) == has_host_cache
