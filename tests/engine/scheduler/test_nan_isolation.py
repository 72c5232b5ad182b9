"""A token whose hidden state is NaN fails only the requests that contain it."""

import pytest
import torch

from rollout import SampleError
from tests.utils.assertions import GREEDY, assert_close, assert_matches, get_responses
from tests.utils.draft_models import (
    CHAIN_OPTIONS,
    DRAFT_NOISE_SCALES,
    make_draft_options,
    write_draft_checkpoint,
)
from tests.utils.models import (
    EMBEDDING,
    LM_HEAD,
    MOE_CONFIGS,
    PAD,
    make_random_prompts,
    make_tiny_model,
    make_tiny_tokenizer,
    save_checkpoint,
)
from tests.utils.stepping import TIMEOUT_SECONDS, StepLimiter, assert_no_page_is_lost

NAN_TOKEN_ID = 120  # Never sampled, since the tokenizer does not have it.
[PREFIX] = make_random_prompts(20)  # One full page, and the start of a second.
NAN_PROMPT = [*PREFIX, NAN_TOKEN_ID, 5, 6]
HEALTHY_PROMPT = [*PREFIX, 3, 4, 5]


def save_with_nan_embedding(model, directory, token_id=NAN_TOKEN_ID):
    """Save `model` with NaN in one embedding. A weight update would reject it."""
    model.state_dict()[EMBEDDING][token_id] = torch.nan
    return save_checkpoint(model, directory, make_tiny_tokenizer())


@pytest.fixture(scope="module")
def nan_checkpoint(tmp_path_factory):
    """The weights of `policy`, except for the embedding of `NAN_TOKEN_ID`."""
    return save_with_nan_embedding(make_tiny_model(), tmp_path_factory.mktemp("nan"))


@pytest.fixture
def nan_engine(make_engine, nan_checkpoint, device):
    return make_engine(nan_checkpoint, device=device)


def get_finish_type(result):
    return result["meta_info"]["finish_reason"]["type"]


def assert_failed_with_nan(result):
    finish_reason = result["meta_info"]["finish_reason"]
    assert finish_reason["type"] == "abort"
    assert "NaN" in finish_reason["message"]


def corrupt_cached_prefix(engine):
    """Prefill `NAN_PROMPT` without computing any logits, so that no error can be noticed."""
    result = engine.generate(input_ids=NAN_PROMPT, sampling_params={"max_new_tokens": 0})
    assert get_finish_type(result) == "length"


def test_nan_logits_fail_only_their_own_request(nan_engine, policy):
    healthy_prompts = make_random_prompts(5, 20)
    expected = get_responses(assert_matches(nan_engine, policy, healthy_prompts))
    nan_engine.flush_cache()

    prompts = [healthy_prompts[0], [NAN_TOKEN_ID] * 20, healthy_prompts[1], [NAN_TOKEN_ID]]
    params = [GREEDY | {"max_new_tokens": 8}] * 3 + [{"top_k": 5, "top_p": 0.9}]
    results = nan_engine.generate(input_ids=prompts, sampling_params=params, return_logprob=True)
    assert [result["output_ids"] for result in results] == [expected[0], [], expected[1], []]
    for result in results[1::2]:
        assert_failed_with_nan(result)

    with pytest.raises(SampleError, match=r"sample 1 .*NaN"):
        nan_engine.rollout(prompts[:3])
    assert_matches(nan_engine, policy, make_random_prompts(3, 18, 7, 30, seed=1))


def test_infinite_logit_fails_request(make_engine, device, tmp_path):
    model = make_tiny_model()
    # One of the two logits is +inf, whatever the sign of the hidden state.
    model.state_dict()[LM_HEAD][5:7, 0] = torch.tensor([torch.inf, -torch.inf])
    engine = make_engine(save_checkpoint(model, tmp_path, make_tiny_tokenizer()), device=device)
    results = engine.generate(input_ids=[[1], [1]], sampling_params=[{"temperature": 0}, {}])
    assert [get_finish_type(result) for result in results] == ["abort", "abort"]


def test_failed_request_leaves_no_page_in_prefix_cache(nan_engine, policy):
    assert_failed_with_nan(nan_engine.generate(input_ids=NAN_PROMPT))
    reports = [assert_matches(nan_engine, policy, [HEALTHY_PROMPT]).report for _ in range(2)]
    assert [report.cached_tokens for report in reports] == [0, 16]
    assert_no_page_is_lost(nan_engine)


def test_healthy_request_is_correct_after_nan_request_that_samples_nothing(nan_engine, policy):
    corrupt_cached_prefix(nan_engine)
    assert_matches(nan_engine, policy, [HEALTHY_PROMPT], n=3, temperature=1)
    assert_no_page_is_lost(nan_engine)


def test_scoring_nan_prompt_fails_and_later_request_is_correct(
    make_engine, device, policy, tmp_path
):
    # Only ids that the tokenizer has can be scored.
    engine = make_engine(save_with_nan_embedding(make_tiny_model(), tmp_path, PAD), device=device)
    with pytest.raises(SampleError, match="NaN"):
        engine.score(PREFIX, [PAD, 5, 6])
    assert_matches(engine, policy, [HEALTHY_PROMPT], max_new_tokens=1)


def test_healthy_request_is_correct_after_aborted_nan_request(
    make_engine, nan_checkpoint, policy, submit_request
):
    engine = make_engine(nan_checkpoint, chunked_prefill_size=24)
    step_limiter = StepLimiter(engine)
    future = submit_request(engine, NAN_PROMPT + [7] * 200, rid="nan")
    step_limiter.allow(1)
    engine.abort_request("nan")
    step_limiter.release()
    assert get_finish_type(future.result(TIMEOUT_SECONDS)) == "abort"
    assert_matches(engine, policy, [HEALTHY_PROMPT])


@pytest.mark.parametrize("nan_index", [0, 1])
@pytest.mark.parametrize("nan_max_new_tokens", [0, 8])
def test_healthy_request_is_correct_in_same_batch(
    nan_engine, policy, nan_index, nan_max_new_tokens
):
    [expected] = get_responses(assert_matches(nan_engine, policy, [HEALTHY_PROMPT]))
    nan_engine.flush_cache()
    prompts = [HEALTHY_PROMPT]
    params = [GREEDY | {"max_new_tokens": 8}]
    prompts.insert(nan_index, NAN_PROMPT)
    params.insert(nan_index, {"max_new_tokens": nan_max_new_tokens})
    results = nan_engine.generate(input_ids=prompts, sampling_params=params)
    assert results[1 - nan_index]["output_ids"] == expected
    assert get_finish_type(results[nan_index]) == ("abort" if nan_max_new_tokens else "length")


def test_running_request_is_unaffected_by_later_nan_request(
    make_engine, nan_checkpoint, policy, submit_request
):
    engine = make_engine(nan_checkpoint)
    [expected] = get_responses(assert_matches(engine, policy, [HEALTHY_PROMPT], max_new_tokens=30))
    engine.flush_cache()
    step_limiter = StepLimiter(engine)
    healthy_future = submit_request(engine, HEALTHY_PROMPT, temperature=0, max_new_tokens=30)
    step_limiter.allow(3)
    nan_future = submit_request(engine, NAN_PROMPT)
    step_limiter.release()
    assert_failed_with_nan(nan_future.result(TIMEOUT_SECONDS))
    assert healthy_future.result(TIMEOUT_SECONDS)["output_ids"] == expected


@pytest.mark.parametrize("max_new_tokens", [0, 4])
def test_prompt_logprobs_are_recomputed_after_corrupted_prefix(nan_engine, max_new_tokens):
    def get_logprobs():
        results = nan_engine.generate(
            input_ids=HEALTHY_PROMPT,
            sampling_params=GREEDY | {"max_new_tokens": max_new_tokens, "n": 2},
            return_logprob=True,
            logprob_start_len=len(PREFIX),
        )
        assert [get_finish_type(result) for result in results] == ["length", "length"]
        return [
            logprob
            for result in results
            for key in ("input_token_logprobs", "output_token_logprobs")
            for logprob, _, _ in result["meta_info"][key]
            if logprob is not None
        ]

    expected = get_logprobs()
    nan_engine.flush_cache()
    corrupt_cached_prefix(nan_engine)
    assert_close(get_logprobs(), expected)
    assert_no_page_is_lost(nan_engine)


def test_nan_left_in_reused_pages_does_not_affect_later_requests(
    make_engine, nan_checkpoint, device, policy
):
    engine = make_engine(nan_checkpoint, device=device, max_total_tokens=64)
    assert_failed_with_nan(engine.generate(input_ids=[NAN_TOKEN_ID] * 60))
    assert_matches(engine, policy, make_random_prompts(1, 5, 17, 40))


@pytest.mark.parametrize("max_new_tokens", [0, 2])
def test_routed_experts_are_correct_after_corrupted_prefix(make_engine, tmp_path, max_new_tokens):
    model = make_tiny_model("qwen3_moe", **MOE_CONFIGS["qwen3_moe"])
    engine = make_engine(
        save_with_nan_embedding(model, tmp_path), enable_return_routed_experts=True
    )

    def get_routed_experts():
        result = engine.generate(
            input_ids=HEALTHY_PROMPT,
            sampling_params=GREEDY | {"max_new_tokens": max_new_tokens},
            return_routed_experts=True,
        )
        return result["meta_info"]["routed_experts"].tolist()

    expected = get_routed_experts()
    engine.flush_cache()
    corrupt_cached_prefix(engine)
    assert get_routed_experts() == expected


def test_nan_draft_token_does_not_fail_request(make_engine, device, policy, tmp_path):
    """The drafter ignores `logit_bias`, so it proposes a token that is never sampled."""
    draft_path = write_draft_checkpoint(tmp_path / "draft", policy, DRAFT_NOISE_SCALES["random"])
    banned_ids = list(range(50))
    checkpoint = save_with_nan_embedding(make_tiny_model(), tmp_path / "model", banned_ids)
    params = {
        "logit_bias": dict.fromkeys(banned_ids, -torch.inf),
        "max_new_tokens": 20,
        "ignore_eos": True,
        "sampling_seed": 1,
        "n": 4,
    }
    expected = make_engine(device=device).rollout([60, 61, 62], **params)
    options = CHAIN_OPTIONS | make_draft_options(draft_path)
    batch = make_engine(checkpoint, device=device, **options).rollout([60, 61, 62], **params)
    assert get_responses(batch) == get_responses(expected)
    assert_close(batch.logprobs, expected.logprobs)
