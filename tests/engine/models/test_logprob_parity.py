"""Prompt logprobs, top-k logprobs and logprobs of given ids equal those of transformers."""

from tests.utils.assertions import assert_close, compute_next_logits, compute_response_logprobs
from tests.utils.models import VOCAB_LIMIT, make_random_prompts

TEMPERATURE = 0.7
SAMPLES_PER_PROMPT = 2
TOP_K = 3
REQUESTED_TOKEN_IDS = [7, 3]


def get_entry_logprobs(entries):
    return [logprob for logprob, _, _ in entries]


def get_entry_token_ids(entries):
    return [token_id for _, token_id, _ in entries]


def assert_logprob_fields_match(meta_info, section, token_ids, expected):
    """Check the "input" or "output" fields of `meta_info` against [tokens, vocab] logprobs."""
    # The first input entry is the token at logprob_start_len, which has no logprob.
    start = 1 if section == "input" else 0
    token_entries = meta_info[f"{section}_token_logprobs"][start:]
    assert get_entry_token_ids(token_entries) == token_ids
    assert_close(get_entry_logprobs(token_entries), expected[range(len(token_ids)), token_ids])

    top_rows = meta_info[f"{section}_top_logprobs"][start:]
    expected_top = expected.topk(TOP_K)
    assert [get_entry_token_ids(row) for row in top_rows] == expected_top.indices.tolist()
    assert_close([get_entry_logprobs(row) for row in top_rows], expected_top.values)

    requested_rows = meta_info[f"{section}_token_ids_logprobs"][start:]
    requested_ids = [get_entry_token_ids(row) for row in requested_rows]
    assert requested_ids == [REQUESTED_TOKEN_IDS] * len(token_ids)
    requested_logprobs = [get_entry_logprobs(row) for row in requested_rows]
    assert_close(requested_logprobs, expected[:, REQUESTED_TOKEN_IDS])


def assert_all_logprobs_match(engine, model, prompts, logprob_start_len, max_new_tokens=5):
    sampling_params = {
        "temperature": TEMPERATURE,
        "ignore_eos": True,
        "n": SAMPLES_PER_PROMPT,
        "max_new_tokens": max_new_tokens,
    }
    results = engine.generate(
        input_ids=prompts,
        sampling_params=sampling_params,
        return_logprob=True,
        logprob_start_len=logprob_start_len,
        top_logprobs_num=TOP_K,
        token_ids_logprob=REQUESTED_TOKEN_IDS,
    )
    assert len(results) == SAMPLES_PER_PROMPT * len(prompts)
    for index, result in enumerate(results):
        prompt = prompts[index // SAMPLES_PER_PROMPT]
        output_ids = result["output_ids"]
        meta_info = result["meta_info"]
        context_ids = prompt[: logprob_start_len + 1]
        scored_ids = prompt[logprob_start_len + 1 :]
        logits = compute_next_logits(
            model, context_ids, scored_ids + output_ids, engine.vocab_limit
        )
        prompt_logprobs = logits[: len(scored_ids)].log_softmax(1)
        output_logprobs = (logits[len(scored_ids) :] / TEMPERATURE).log_softmax(1)
        assert meta_info["input_token_logprobs"][0] == (None, prompt[logprob_start_len], None)
        assert_logprob_fields_match(meta_info, "input", scored_ids, prompt_logprobs)
        assert_logprob_fields_match(meta_info, "output", output_ids, output_logprobs)
    return results


def test_prompt_and_top_logprobs_match_with_chunked_prefill_and_prefix_cache(
    make_engine, policy, device
):
    engine = make_engine(device=device, chunked_prefill_size=192)
    prompts = make_random_prompts(230, 40)
    for logprob_start_len, min_cached_tokens in [(0, 0), (0, 0), (16, 0), (17, 16), (37, 32)]:
        results = assert_all_logprobs_match(engine, policy, prompts, logprob_start_len)
        assert results[0]["meta_info"]["cached_tokens"] >= min_cached_tokens


def test_prompt_and_top_logprobs_match_after_preemption(make_engine, policy):
    engine = make_engine(max_total_tokens=256)
    results = assert_all_logprobs_match(
        engine, policy, make_random_prompts(20), logprob_start_len=0, max_new_tokens=130
    )
    assert any(result["meta_info"]["num_retractions"] for result in results)


def test_zero_new_tokens_returns_only_prompt_logprobs(device_engine, policy):
    prompts = make_random_prompts(2, 33, 1)
    results = device_engine.generate(
        input_ids=prompts,
        sampling_params={"max_new_tokens": 0},
        return_logprob=True,
        logprob_start_len=0,
    )
    assert [result["output_ids"] for result in results] == [[], [], []]
    assert results[2]["meta_info"]["input_token_logprobs"] == [(None, prompts[2][0], None)]
    for prompt, result in zip(prompts[:2], results[:2], strict=True):
        expected = compute_response_logprobs(policy, prompt[:1], prompt[1:], VOCAB_LIMIT)
        assert_close(get_entry_logprobs(result["meta_info"]["input_token_logprobs"][1:]), expected)


def test_logprob_start_len_at_the_end_of_the_prompt_scores_no_token(engine):
    results = engine.generate(
        input_ids=[[4, 5]] * 3,
        sampling_params={"max_new_tokens": 1},
        return_logprob=True,
        logprob_start_len=[1, 2, -1],
    )
    entries = [result["meta_info"]["input_token_logprobs"] for result in results]
    assert entries == [[(None, 5, None)], [], []]
