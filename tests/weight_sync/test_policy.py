"""Reading weights, the config and the adapter state from a trainer's model."""

import copy
from functools import partial

import peft
import pytest
import torch
import torch.distributed as dist
from accelerate import Accelerator
from peft.utils.other import fsdp_auto_wrap_policy
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import (
    apply_activation_checkpointing,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecisionPolicy, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy

from rollout.weight_sync import get_policy_config, has_merged_adapter, named_weights
from tests.utils.lora_policies import (
    LORA_VARIANTS,
    MOE_LORA_VARIANTS,
    QUERY_LAYER,
    assert_weights_reproduce_logits,
    make_lora_config,
    make_lora_policy,
    make_moe_lora_policy,
    make_tied_lora_policy,
)
from tests.utils.models import LM_HEAD, make_tiny_model, make_tiny_moe_model
from tests.utils.tensors import assert_named_tensors_equal

pytestmark = pytest.mark.filterwarnings("ignore:.*tie_word_embeddings")


@pytest.mark.parametrize("dtype", [torch.float64, torch.float16, torch.bfloat16])
def test_plain_model_is_not_copied_and_tied_weights_appear_once(dtype):
    model = make_tiny_model(tie_word_embeddings=True).to(dtype)
    addresses = [(name, tensor.data_ptr()) for name, tensor in named_weights(model)]
    assert addresses == [(name, tensor.data_ptr()) for name, tensor in model.named_parameters()]
    assert LM_HEAD not in dict(addresses)


def test_compiled_and_checkpointed_model_has_plain_names():
    model = make_tiny_model()
    apply_activation_checkpointing(model, check_fn=lambda module: module in model.model.layers)
    model.model.norm = torch.compile(model.model.norm, backend="eager")
    policy = torch.compile(model, backend="eager")
    assert_named_tensors_equal(named_weights(policy), make_tiny_model().named_parameters())
    assert get_policy_config(policy) is model.config


@pytest.mark.parametrize("policy", [torch.nn.Linear(2, 2), {LM_HEAD: torch.ones(2)}])
def test_policy_that_is_not_a_transformers_model_has_no_config_or_adapter(policy):
    assert get_policy_config(policy) is None
    assert not has_merged_adapter(policy)


@pytest.mark.parametrize("settings", LORA_VARIANTS.values(), ids=LORA_VARIANTS)
def test_lora_is_merged_without_modifying_the_policy(settings):
    policy = make_lora_policy(**settings)
    original_state = copy.deepcopy(policy.state_dict())
    with torch.autocast("cpu"):
        weights = list(named_weights(policy))
    assert_weights_reproduce_logits(weights, policy)
    assert_named_tensors_equal(policy.state_dict(), original_state)


@pytest.mark.parametrize("settings", MOE_LORA_VARIANTS.values(), ids=MOE_LORA_VARIANTS)
def test_lora_on_target_parameters_is_merged(settings):
    policy = make_moe_lora_policy(**settings)
    assert_weights_reproduce_logits(named_weights(policy), policy, make_tiny_moe_model(seed=9))
    assert has_merged_adapter(policy)


def test_bfloat16_base_is_merged_in_float32():
    policy = make_lora_policy(make_tiny_model().bfloat16())
    layer = policy.get_base_model().get_submodule(QUERY_LAYER)
    expected = layer.base_layer.weight.float() + layer.get_delta_weight("default")
    torch.testing.assert_close(dict(named_weights(policy))[f"{QUERY_LAYER}.weight"], expected)


def test_modules_to_save_and_lora_are_sent_unless_disabled():
    policy = make_lora_policy(modules_to_save=["lm_head"])
    trained_lm_head = policy.get_output_embeddings().modules_to_save["default"]
    trained_lm_head.weight.data.mul_(2)
    assert_weights_reproduce_logits(named_weights(policy), policy)
    assert has_merged_adapter(policy)
    with policy.disable_adapter():
        assert_named_tensors_equal(named_weights(policy), make_tiny_model().named_parameters())
        assert not has_merged_adapter(policy)


def test_active_adapters_are_sent_whether_or_not_peft_has_merged_them():
    policy = make_lora_policy()
    torch.manual_seed(1)
    policy.add_adapter("second", make_lora_config(target_modules=["q_proj", "v_proj"]))
    for active_adapters in (["second"], ["default", "second"]):
        policy.base_model.set_adapter(active_adapters)
        assert_weights_reproduce_logits(named_weights(policy), policy)
    policy.merge_adapter()
    assert_weights_reproduce_logits(named_weights(policy), policy)
    assert has_merged_adapter(policy)
    policy.base_model.disable_adapter_layers()
    with pytest.raises(ValueError, match="disabled but still merged"):
        list(named_weights(policy))


@pytest.mark.parametrize(
    "settings",
    [
        {"target_modules": ["lm_head"]},
        {"target_modules": ["embed_tokens"]},
        {"target_modules": ["embed_tokens", "lm_head"]},
        {"modules_to_save": ["lm_head"]},
        {"modules_to_save": ["embed_tokens", "lm_head"]},
    ],
    ids=str,
)
def test_new_adapter_that_unties_the_lm_head_raises_before_the_first_weight(settings):
    policy = make_tied_lora_policy(init_lora_weights=True, **settings)
    with pytest.raises(ValueError, match="ensure_weight_tying=True"):
        next(named_weights(policy))


@pytest.mark.parametrize("option", ["target_modules", "modules_to_save"])
def test_ensure_weight_tying_gives_one_tied_weight_after_training(option):
    policy = make_tied_lora_policy(ensure_weight_tying=True, **{option: ["lm_head"]})
    trainable_parameters = [tensor for tensor in policy.parameters() if tensor.requires_grad]
    token_ids = torch.arange(20)[None]
    policy(token_ids, labels=token_ids).loss.backward()
    torch.optim.SGD(trainable_parameters, lr=0.01).step()
    tied_model = make_tiny_model(seed=9, tie_word_embeddings=True)
    assert_weights_reproduce_logits(named_weights(policy), policy, tied_model)


def test_tied_factors_that_peft_separated_by_a_cast_raise_while_still_equal():
    def make_policy(**options):
        model = make_tiny_model(tie_word_embeddings=True).bfloat16()
        settings = {"target_modules": ["lm_head"], "ensure_weight_tying": True}
        return make_lora_policy(model, **settings, **options)

    with pytest.raises(ValueError, match="autocast_adapter_dtype=False"):
        next(named_weights(make_policy()))
    assert LM_HEAD not in dict(named_weights(make_policy(autocast_adapter_dtype=False)))
    frozen_policy = make_policy().requires_grad_(False)
    assert LM_HEAD not in dict(named_weights(frozen_policy))
    frozen_policy.get_output_embeddings().lora_A["default"].weight.add_(1)
    with pytest.raises(ValueError, match="ensure_weight_tying=True"):
        list(named_weights(frozen_policy))


def make_zero3_model():
    model = make_tiny_model()
    model.lm_head.weight.ds_id = 0
    return model


def make_quantized_model():
    model = make_tiny_model()
    model.lm_head.weight.data = model.lm_head.weight.to(torch.int8)
    return model


def make_ia3_policy():
    return peft.get_peft_model(make_tiny_model(), peft.IA3Config())


def make_prompt_tuning_policy():
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    return peft.get_peft_model(make_tiny_model(), config)


@pytest.mark.filterwarnings("ignore:.*lora_bias")
@pytest.mark.parametrize(
    ("make_policy", "message"),
    [
        (partial(make_lora_policy, use_dora=True), "DoraLinearVariant"),
        (partial(make_lora_policy, lora_bias=True), "lora_bias"),
        (partial(make_lora_policy, trainable_token_indices=[1]), "TrainableTokens"),
        (make_ia3_policy, "ia3"),
        (make_prompt_tuning_policy, "PromptTuningConfig"),
        (make_zero3_model, "ZeRO-3"),
        (make_quantized_model, "lm_head.weight is quantized"),
        (lambda: make_tiny_model().to("meta"), "meta device"),
    ],
)
def test_unsupported_policy_raises_an_error_that_names_the_cause(make_policy, message):
    policy = make_policy()
    with pytest.raises(ValueError, match=message):
        list(named_weights(policy))


def read_accelerate_policy(_state):
    """Runs in a peer process, because an accelerator's settings are global."""
    model = make_lora_policy()
    policy = Accelerator(cpu=True, mixed_precision="bf16").prepare(model)
    assert get_policy_config(policy) is model.get_base_model().config
    return list(named_weights(policy))


@pytest.mark.slow
def test_policy_prepared_by_accelerate_is_read(peers):
    weights = peers[0].call_function(read_accelerate_policy)
    assert_weights_reproduce_logits(weights, make_lora_policy())


def wrap_with_fsdp1(model, use_orig_params=False):
    if isinstance(model, peft.PeftModel):
        wrap_policy = fsdp_auto_wrap_policy(model)
    else:
        wrap_policy = ModuleWrapPolicy([type(model.model.layers[0])])
    return FullyShardedDataParallel(
        model,
        auto_wrap_policy=wrap_policy,
        device_id=torch.device("cpu"),
        use_orig_params=use_orig_params,
    )


def wrap_with_fsdp2(model):
    options = {
        "mesh": init_device_mesh("cpu", (2,)),
        "mp_policy": MixedPrecisionPolicy(torch.bfloat16),
    }
    for layer in model.get_decoder().layers:
        fully_shard(layer, **options)
    return fully_shard(model, **options)


def check_wrapped_policy(model, wrap_model):
    expected = {name: tensor.clone() for name, tensor in named_weights(model)}
    config = model.config
    policy = wrap_model(model)
    assert get_policy_config(policy) is config
    assert has_merged_adapter(policy) == isinstance(model, peft.PeftModel)
    assert_named_tensors_equal(named_weights(policy), expected)
    token_ids = torch.arange(8)[None]
    with torch.no_grad():  # This leaves the outermost unit gathered.
        policy(token_ids)
    assert_named_tensors_equal(named_weights(policy), expected)
    policy(token_ids).logits.sum().backward()


def check_distributed_policies(_state, store_path, rank):
    dist.init_process_group("gloo", store=dist.FileStore(store_path, 2), rank=rank, world_size=2)
    wrap_functions = [
        torch.nn.parallel.DistributedDataParallel,
        wrap_with_fsdp2,
        wrap_with_fsdp1,
        partial(wrap_with_fsdp1, use_orig_params=True),
    ]
    checked_count = 0
    try:
        for wrap_model in wrap_functions:
            tied_model = make_tiny_model(tie_word_embeddings=True).requires_grad_()
            for model in (tied_model, make_lora_policy(), make_tied_lora_policy()):
                check_wrapped_policy(model, wrap_model)
                checked_count += 1
            untied_policy = wrap_model(make_tied_lora_policy(target_modules=["lm_head"]))
            with pytest.raises(ValueError, match="ensure_weight_tying=True"):
                next(named_weights(untied_policy))
    finally:
        dist.destroy_process_group()
    return checked_count


@pytest.mark.slow
def test_ddp_fsdp1_and_fsdp2_policies_give_unsharded_weights_on_every_rank(peers, tmp_path):
    for rank, peer in enumerate(peers):
        peer.start_call(check_distributed_policies, str(tmp_path / "store"), rank)
    assert [peer.get_result() for peer in peers] == [12, 12]
