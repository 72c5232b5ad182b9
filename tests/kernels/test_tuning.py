from types import SimpleNamespace

import pytest
import torch

from rollout.kernels import tuning


def make_bf16_matrix(row_count, column_count):
    return torch.empty(row_count, column_count, dtype=torch.bfloat16, device="meta")


@pytest.mark.parametrize(
    ("major", "minor", "sm_count"),
    [(8, 0, 108), (8, 9, 128), (9, 0, 114), (10, 0, 148), (12, 0, 170)],
)
def test_small_batches_use_fused_gemms_that_fit_on_every_gpu(monkeypatch, major, minor, sm_count):
    properties = SimpleNamespace(
        major=major, minor=minor, multi_processor_count=sm_count, total_memory=80 << 30
    )
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda index: properties)
    # Bypass the cache, which must not keep a fake device.
    monkeypatch.setattr(tuning, "get_gpu_profile", tuning.get_gpu_profile.__wrapped__)
    profile = tuning.get_device_profile(torch.device("cuda", 0))
    assert profile.sm_count == sm_count

    for M in (8, 32):
        x = make_bf16_matrix(M, 4096)
        for weight_row_count, is_swiglu in [(512, False), (4096, False), (24576, True)]:
            weight = make_bf16_matrix(weight_row_count, 4096)
            config = tuning.select_small_m_config(x, weight, profile, is_swiglu)
            assert config.num_stages >= 2
            assert tuning.fit_stages(config, profile, is_swiglu) == config

    config = tuning.select_swiglu_config_if_faster(make_bf16_matrix(1024, 1536), 8960, profile)
    assert (config is not None) == (major == 9)


def test_attention_accumulator_of_256_channels_fits_in_registers():
    head_size = 256
    max_block_m = tuning.select_max_attention_block_m(2 * head_size, tuning.H100_PROFILE)
    row_config = tuning.select_row_attention_config(
        batch_size=512,
        queries_per_row=4,
        head_size=head_size,
        is_fp8=False,
        batch_invariant=False,
    )
    # A thread has 255 registers. A row program also keeps its queries and a block of keys in them.
    assert row_config.block_m * head_size / (32 * row_config.num_warps) <= 64
    assert max_block_m * head_size / (32 * tuning.TILE_ATTENTION_CONFIG.num_warps) <= 128
