"""A pretrained checkpoint from the Hugging Face Hub gives the same results as in transformers."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.utils.assertions import assert_matches, get_responses
from tests.utils.models import REAL_MODEL


@pytest.fixture(scope="module")
def real_model():
    return AutoModelForCausalLM.from_pretrained(REAL_MODEL, dtype=torch.float32)


def make_chat(question):
    return [{"role": "user", "content": question}]


def test_greedy_chat_reply_equals_transformers_generate(make_engine, real_model):
    engine = make_engine(REAL_MODEL)
    chat = make_chat("What is the capital of France?")
    inputs = engine.tokenizer.apply_chat_template(
        chat, add_generation_prompt=True, return_tensors="pt"
    )
    expected = real_model.generate(**inputs, do_sample=False, max_new_tokens=16)[0].tolist()
    batch = engine.rollout(chat, temperature=0, max_new_tokens=16)
    assert batch.prompt_ids[0].tolist() + get_responses(batch)[0] == expected
    assert batch.finish_reasons == ["stop"]
    assert "Paris" in batch.texts[0]


def test_real_model_matches_with_chunked_prefill_prefix_cache_and_groups(make_engine, real_model):
    engine = make_engine(REAL_MODEL, chunked_prefill_size=48, max_total_tokens=320)
    sentences = [f"On day {day}, Ann picked {day * 3} apples." for day in range(1, 10)]
    chat = make_chat(" ".join([*sentences, "Sum it up."]))
    first_report = assert_matches(engine, real_model, [chat], max_new_tokens=4).report
    assert first_report.prompt_tokens > 128
    assert first_report.cached_tokens == 0
    group = assert_matches(engine, real_model, [chat], n=2, temperature=1, max_new_tokens=4)
    assert group.report.cached_tokens > first_report.prompt_tokens + 100


@pytest.mark.slow
def test_real_model_matches_after_preemption(make_engine, real_model):
    engine = make_engine(REAL_MODEL, max_total_tokens=160, page_size=4)
    prompts = ["Once upon a time", "def fibonacci(n):"]
    assert assert_matches(engine, real_model, prompts, max_new_tokens=80).report.preemptions > 0
