"""SmolVLM's published weights, on an image of the example."""

import random

import pytest
import torch
from transformers import AutoModelForImageTextToText

from examples.rlhf import counting
from tests.utils.assertions import get_responses
from tests.utils.vision_models import compute_response_logits, compute_sampled_logprobs


@pytest.mark.slow
def test_smolvlm_matches_transformers_on_an_image(make_engine):
    processor = counting.load_processor(counting.MODEL)
    model = AutoModelForImageTextToText.from_pretrained(counting.MODEL, dtype=torch.float32)
    engine = make_engine(counting.MODEL, processor=processor, chunked_prefill_size=12)
    chat = counting.draw_problem(random.Random(0)).chat
    batch = engine.rollout(chat, temperature=0, max_new_tokens=4)

    inputs = processor.apply_chat_template(
        chat, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
    )
    assert batch.prompt_ids.tolist() == inputs["input_ids"].tolist()
    (response_ids,) = get_responses(batch)
    with torch.no_grad():
        logits = compute_response_logits(model, inputs, response_ids)
    assert logits.argmax(-1).tolist() == response_ids
    expected = compute_sampled_logprobs(model, logits, response_ids)
    torch.testing.assert_close(batch.logprobs[0], expected, atol=1e-4, rtol=0)
