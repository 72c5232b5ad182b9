"""An FP8 KV cache uses the `k_scale` and `v_scale` of a quantized checkpoint."""

import copy

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from rollout import Engine, checksum
from rollout.kernels.fp8 import E4M3
from tests.engine.layers.test_fp8 import FP8_KV, assert_matches_fp8_reference
from tests.utils.assertions import assert_matches
from tests.utils.fp8_reference import make_fp8_reference
from tests.utils.models import SMALL_ENGINE_OPTIONS, edit_json, save_checkpoint
from tests.utils.rank_threads import run_in_rank_threads
from tests.utils.stepping import get_core

KEY_SCALE_NAME = "model.layers.0.self_attn.k_scale"
# One for each naming convention. The first is per head, as compressed-tensors stores it.
SCALE_TENSORS = {
    KEY_SCALE_NAME: torch.tensor([0.03, 0.07]).view(2, 1, 1),
    "model.layers.0.self_attn.v_proj.v_scale": torch.tensor(0.05),
    "model.layers.1.self_attn.kv_scale": torch.tensor([0.09]),
}
# [layers, KV heads, key or value]
EXPECTED_SCALES = torch.tensor([[[0.03, 0.05], [0.07, 0.05]], [[0.09, 0.09], [0.09, 0.09]]])


@pytest.fixture(scope="module")
def scaled_checkpoint(policy, tmp_path_factory):
    directory = save_checkpoint(policy, tmp_path_factory.mktemp("scaled"))
    path = directory / "model.safetensors"
    save_file(load_file(path) | SCALE_TENSORS, path)
    edit_json(directory / "config.json", quantization_config={"quant_method": "fp8"})
    return directory


def make_static_scale_reference(model):
    """Return a copy of `model` that quantizes its keys and values with `EXPECTED_SCALES`."""

    def run_attention(module, queries, keys, values, *args, **kwargs):
        key_scales, value_scales = EXPECTED_SCALES[module.layer_idx].T[..., None, None]
        keys = (keys / key_scales).to(E4M3).float() * key_scales
        values = (values / value_scales).to(E4M3).float() * value_scales
        return sdpa_attention_forward(module, queries, keys, values, *args, **kwargs)

    AttentionInterface.register("static_kv_scales", run_attention)
    AttentionMaskInterface.register("static_kv_scales", sdpa_mask)
    reference = copy.deepcopy(model)
    reference.set_attn_implementation("static_kv_scales")
    return reference


@pytest.mark.parametrize(("tp_size", "model_impl"), [(1, "transformers"), (2, "auto")])
def test_checkpoint_scales_are_used(scaled_checkpoint, policy, tp_size, model_impl):
    options = FP8_KV | {"tp_size": tp_size, "placement": "trainer", "model_impl": model_impl}
    reference = make_static_scale_reference(policy)

    def check_rank():
        with Engine(scaled_checkpoint, **SMALL_ENGINE_OPTIONS | options) as engine:
            assert_matches_fp8_reference(engine, reference)

    run_in_rank_threads(tp_size, check_rank)


def test_update_keeps_omitted_scales_and_replaces_sent_ones(
    make_engine, scaled_checkpoint, other_policy
):
    engine = make_engine(scaled_checkpoint, **FP8_KV)
    engine.release_memory_occupation()
    with engine.awake(other_policy):
        assert_matches_fp8_reference(engine, make_static_scale_reference(other_policy))

    # Every key and value would saturate with these scales, so each gets its own.
    small_scales = {name: scale / 1000 for name, scale in SCALE_TENSORS.items()}
    tensors = other_policy.state_dict() | small_scales
    engine.resume_memory_occupation()
    engine.begin_weight_update()
    engine.update_weights_from_tensor(tensors)
    engine.end_weight_update({name: checksum(tensors[name], torch.float32) for name in tensors})
    assert_matches_fp8_reference(engine, make_fp8_reference(other_policy, **FP8_KV))


def test_stored_kv_has_the_checkpoint_scales(make_engine, scaled_checkpoint, device):
    engine = make_engine(scaled_checkpoint, device=device, dtype="bfloat16", **FP8_KV)
    engine.rollout([1, 2, 3], max_new_tokens=2)
    layers = get_core(engine).model_runner.buffers.kv_cache.layers
    amax = torch.stack([layer.amax[1, :, :4] for layer in layers]).cpu()
    expected_amax = EXPECTED_SCALES.bfloat16().float() * torch.finfo(E4M3).max
    assert torch.equal(amax, expected_amax[:, :, None].expand_as(amax))


def test_scales_are_ignored_without_an_fp8_kv_cache(make_engine, scaled_checkpoint, policy):
    engine = make_engine(scaled_checkpoint)
    engine.update_weights_from_tensor(policy.state_dict() | SCALE_TENSORS)
    assert_matches(engine, policy, max_new_tokens=2)


def test_invalid_scales_are_rejected(make_engine, scaled_checkpoint):
    engine = make_engine(scaled_checkpoint, **FP8_KV)
    for scale, message in [
        (torch.ones(3), "num_key_value_heads=2"),
        (torch.tensor(1), "torch.int64"),
        (torch.tensor(torch.nan), "must be finite"),
        (torch.tensor(-1.0), "not negative"),
    ]:
        with pytest.raises(ValueError, match=message):
            engine.update_weights_from_tensor({KEY_SCALE_NAME: scale})
    assert torch.equal(get_core(engine).model_runner.kv_scales, EXPECTED_SCALES)
