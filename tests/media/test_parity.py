"""Vision-language models against transformers, on every path that handles their media."""

import copy
import pickle

import pytest
import torch
from transformers import AutoModelForCausalLM

from rollout import Engine
from rollout.weight_sync import Sender, named_weights
from tests.utils.assertions import assert_close, assert_matches, get_responses
from tests.utils.models import SMALL_ENGINE_OPTIONS
from tests.utils.rank_threads import run_in_rank_threads
from tests.utils.stepping import get_core
from tests.utils.vision_models import (
    VISION_CONFIGS,
    assert_matches_transformers,
    compute_sampled_logprobs,
    make_chat,
    make_image,
    make_tiny_processor,
    make_tiny_vision_model,
    make_video,
    save_vision_checkpoint,
)

SAMPLING = {"max_new_tokens": 6, "ignore_eos": True, "sampling_seed": 1}
# Chunks and pages end inside images.
SMALL_CHUNKS = {"chunked_prefill_size": 13, "page_size": 4}


@pytest.fixture(autouse=True)
def _disable_cudnn(monkeypatch):
    """Its fp32 convolutions round to TF32."""
    monkeypatch.setattr(torch.backends.cudnn, "enabled", False)


def make_chats(model_type):
    """The first three have equal ids."""
    first = make_image(0)
    second = make_image(1)
    chats = [
        make_chat("compare ", first, " and ", second),
        make_chat("compare ", second, " and ", first),
        make_chat("compare ", first, " and ", first),
        make_chat("only text"),
    ]
    if model_type.startswith("qwen"):
        chats.append(make_chat(make_video(2), "then", make_image(3, 16, 32), make_video(4, 2), "?"))
    return chats


def get_encoded_count(engine):
    return get_core(engine).model_runner.media_runner.encoder.encoded_item_count


@pytest.mark.parametrize("model_type", VISION_CONFIGS)
def test_logprobs_match_transformers_before_and_after_an_update(
    model_type, make_engine, device, tmp_path
):
    model = make_tiny_vision_model(model_type)
    engine = make_engine(save_vision_checkpoint(model, tmp_path), device=device, **SMALL_CHUNKS)
    chats = make_chats(model_type)
    tolerance = 1e-4 if device == "cpu" else 1e-3

    batch = engine.rollout(chats, **SAMPLING)
    assert_matches_transformers(batch, model, chats, tolerance)
    assert get_encoded_count(engine) == (5 if model_type.startswith("qwen") else 2)

    logits = model(**batch.model_inputs).logits[:, -SAMPLING["max_new_tokens"] - 1 : -1]
    trainer_logprobs = compute_sampled_logprobs(model, logits, batch.response_ids)
    torch.testing.assert_close(batch.logprobs, trainer_logprobs, atol=tolerance, rtol=0)
    scores = logits.log_softmax(-1).gather(-1, batch.response_ids[..., None])[..., 0]
    torch.testing.assert_close(engine.score(batch).logprobs, scores, atol=tolerance, rtol=0)

    updated_model = make_tiny_vision_model(model_type, seed=1)
    engine.update_weights_from_tensor(updated_model)
    batch = engine.rollout(chats[:1], n=2, **SAMPLING)
    assert_matches_transformers(batch, updated_model, chats, tolerance)

    engine.release_memory_occupation()
    with engine.awake(model):
        assert_matches_transformers(engine.rollout(chats[:1], **SAMPLING), model, chats, tolerance)


def test_cudnn_attention_is_disabled_only_inside_the_tower(vision_engine, monkeypatch):
    original_attention = torch.nn.functional.scaled_dot_product_attention
    cudnn_flags = []

    def record_cudnn_flag(*args, **kwargs):
        cudnn_flags.append(torch.backends.cuda.cudnn_sdp_enabled())
        return original_attention(*args, **kwargs)

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", record_cudnn_flag)
    vision_engine.rollout([make_chat(make_image(99))], max_new_tokens=1)
    assert set(cudnn_flags) == {False}
    assert torch.backends.cuda.cudnn_sdp_enabled()


def test_later_turn_reuses_kv_up_to_its_new_image(vision_engine, vision_policy):
    first_turn = make_chat("describe ", make_image(10), " in many words, please")
    first_length = len(vision_engine.tokenize(first_turn))
    vision_engine.generate(first_turn, SAMPLING)
    reply = [{"role": "assistant", "content": "noise"}]
    chats = [
        first_turn + reply + make_chat(make_image(11), "and this?"),
        first_turn + reply + make_chat("are you sure?"),
        make_chat("describe ", make_image(12), " in many words, please"),
    ]
    batches = [vision_engine.rollout([chat], labels=[0], **SAMPLING) for chat in chats]
    for batch, chat in zip(batches, chats, strict=True):
        assert_matches_transformers(batch, vision_policy, [chat])
    cached_counts = [batch.report.cached_tokens for batch in batches]
    assert min(cached_counts[:2]) >= first_length - 4
    assert cached_counts[2] <= len("user:describe ") + 1


def test_preempted_samples_match_transformers(make_engine, vision_checkpoint, vision_policy):
    engine = make_engine(vision_checkpoint, max_total_tokens=320, **SMALL_CHUNKS)
    chats = make_chats("qwen3_vl")[:2]
    batch = engine.rollout(chats, **SAMPLING | {"max_new_tokens": 130})
    assert batch.report.preemptions > 0
    assert_matches_transformers(batch, vision_policy, chats)


def test_speculation_does_not_change_samples(make_engine, vision_checkpoint, vision_engine, device):
    engine = make_engine(
        vision_checkpoint,
        device=device,
        speculative_algorithm="auto",
        speculative_num_steps=2,
        speculative_eagle_topk=2,
        speculative_num_draft_tokens=5,
    )
    chats = make_chats("qwen3_vl")
    batch = engine.rollout(chats, **SAMPLING)
    assert batch.report.draft_checks > 0
    assert get_responses(batch) == get_responses(vision_engine.rollout(chats, **SAMPLING))


def test_pickled_partial_group_continues_with_its_media(vision_engine, vision_policy):
    chats = make_chats("qwen3_vl")[::-2]
    lengths = [{"max_new_tokens": length} for length in (60, 60, 1)]
    first_batch = vision_engine.rollout(chats, lengths, n=2, enough=1, ignore_eos=True)
    unfinished = pickle.loads(pickle.dumps(first_batch.unfinished))
    assert not any(group.complete for group in unfinished)
    vision_engine.flush_cache()
    batch = vision_engine.rollout([], unfinished=unfinished)
    assert len(batch) == 4
    assert_matches_transformers(batch, vision_policy, chats)


def test_placeholders_are_never_sampled(vision_engine, vision_policy):
    config = vision_policy.config
    bias = {config.image_token_id: 100.0, config.video_token_id: 100.0, 5: 50.0}
    batch = vision_engine.rollout("text", logit_bias=bias, max_new_tokens=2)
    assert get_responses(batch) == [[5, 5]]


def test_model_and_processor_in_memory_match_their_checkpoint(vision_engine, vision_policy):
    chats = make_chats("qwen3_vl")[:1]
    with Engine(vision_policy, processor=make_tiny_processor(), **SMALL_ENGINE_OPTIONS) as engine:
        batch = engine.rollout(chats, **SAMPLING)
    assert_close(batch.logprobs, vision_engine.rollout(chats, **SAMPLING).logprobs)


def test_transposed_experts_of_published_checkpoints_load(make_engine, tmp_path):
    model = make_tiny_vision_model("qwen3_vl_moe")
    engine = make_engine(save_vision_checkpoint(model, tmp_path), load_format="dummy")
    weights = {
        name: weight.transpose(1, 2) if ".experts." in name else weight
        for name, weight in model.named_parameters()
    }
    engine.update_weights_from_tensor(weights)
    chats = make_chats("qwen3_vl_moe")[:1]
    assert_matches_transformers(engine.rollout(chats, **SAMPLING), model, chats)


def test_policy_without_a_tower_updates_the_decoder(make_engine, tmp_path):
    model = make_tiny_vision_model("qwen3_5")
    checkpoint = save_vision_checkpoint(model, tmp_path)
    policy = AutoModelForCausalLM.from_pretrained(checkpoint).requires_grad_(False)
    for lm_head in (model.lm_head, policy.lm_head):
        lm_head.weight.neg_()
    chats = make_chats("qwen3_5")[:1]
    engine = make_engine(checkpoint)
    engine.release_memory_occupation()
    with engine.awake(policy, verify=True):
        assert_matches_transformers(engine.rollout(chats, **SAMPLING), model, chats)

    text_engine = make_engine(checkpoint, language_model_only=True)
    assert not any("visual" in name for name in text_engine.weight_shapes)
    for source in (policy, model):
        text_engine.release_memory_occupation()
        with text_engine.awake(source):
            assert_matches(text_engine, policy, max_new_tokens=2)


def test_overrides_reach_nested_configs_and_another_tower_is_rejected(
    make_engine, vision_checkpoint
):
    engine = make_engine(
        vision_checkpoint, json_model_override_args={"rms_norm_eps": 0.5, "rope_theta": 50.0}
    )
    text_config = copy.deepcopy(VISION_CONFIGS["qwen3_vl"]["text_config"]) | {"rms_norm_eps": 0.5}
    text_config["rope_parameters"]["rope_theta"] = 50.0
    model = make_tiny_vision_model(text_config=text_config)
    chats = make_chats("qwen3_vl")[:1]
    assert_matches_transformers(engine.rollout(chats, **SAMPLING), model, chats)

    model.config.vision_config.deepstack_visual_indexes = [1, 0]
    with pytest.raises(ValueError, match="deepstack_visual_indexes"):
        engine.update_weights_from_tensor(model)


def test_deterministic_logprobs_do_not_depend_on_the_batch(make_engine, vision_checkpoint):
    engine = make_engine(vision_checkpoint, enable_deterministic_inference=True)
    chats = make_chats("qwen3_vl")
    batch = engine.rollout(chats, **SAMPLING)
    engine.flush_cache()
    assert torch.equal(engine.rollout(chats[-1:], **SAMPLING).logprobs[0], batch.logprobs[-1])


def test_causal_attention_cannot_be_disabled_in_the_text_config(make_engine, vision_checkpoint):
    with pytest.raises(ValueError, match="is_causal"):
        make_engine(
            vision_checkpoint, json_model_override_args={"text_config": {"is_causal": False}}
        )


def test_buckets_may_split_a_convolution(make_engine, vision_checkpoint):
    engine = make_engine(vision_checkpoint)
    model = make_tiny_vision_model(seed=1)
    with Sender("cpu", 8192) as sender:
        for entries in sender.pack(named_weights(model)):
            engine.update_weights_from_buffer(sender.handle, entries)
    chats = make_chats("qwen3_vl")[:1]
    assert_matches_transformers(engine.rollout(chats, **SAMPLING), model, chats)


@pytest.mark.parametrize("model_type", ["idefics3", "qwen2_5_vl", "qwen3_vl_moe", "qwen3_5"])
def test_tensor_parallel_ranks_match_transformers(model_type, tmp_path):
    checkpoint = save_vision_checkpoint(make_tiny_vision_model(model_type), tmp_path)
    model = make_tiny_vision_model(model_type, seed=1)
    chats = make_chats(model_type)[::4]
    options = SMALL_ENGINE_OPTIONS | {"tp_size": 2, "placement": "trainer"}
    batches = []

    def run_rank():
        with Engine(checkpoint, **options) as engine:
            engine.update_weights_from_tensor(model)
            batches.append(engine.rollout(chats, **SAMPLING))

    run_in_rank_threads(2, run_rank)
    assert len(batches) == 2
    for batch in batches:
        assert_matches_transformers(batch, model, chats)
