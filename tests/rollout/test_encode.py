"""Reward and embedding models give the results of transformers, in Python and over HTTP."""

import base64

import numpy as np
import pytest
import torch
from torch.nn.functional import normalize

from rollout import Engine, SampleError
from rollout.server.pooling_routes import PoolingRequest
from tests.utils.assertions import assert_close
from tests.utils.classifiers import make_tiny_classifier
from tests.utils.http_server import post_json, start_http_server
from tests.utils.hybrid_models import make_tiny_hybrid_model
from tests.utils.models import (
    PAD,
    SMALL_ENGINE_OPTIONS,
    make_random_prompts,
    make_tiny_tokenizer,
    save_checkpoint,
)

CHAT = [{"role": "user", "content": "2+2"}, {"role": "assistant", "content": "4"}]
TOKENIZER = make_tiny_tokenizer()


def compute_scores(classifier, prompts):
    return torch.cat([classifier(torch.tensor([prompt])).logits for prompt in prompts])


def compute_last_states(base_model, prompts):
    outputs = [base_model(torch.tensor([prompt])).last_hidden_state for prompt in prompts]
    return torch.cat([output[:, -1] for output in outputs])


def get_outputs(results):
    return [result["embedding"] for result in results]


@pytest.fixture(scope="module")
def classifier():
    return make_tiny_classifier(id2label={0: "bad", 1: "fair", 2: "good"})


@pytest.fixture(scope="module")
def reward_engine(classifier):
    with Engine(classifier, tokenizer=TOKENIZER, **SMALL_ENGINE_OPTIONS) as engine:
        yield engine


@pytest.mark.parametrize("model_type", ["gemma3_text", "phi"])
def test_scores_match_with_chunked_prefill_prefix_cache_and_an_update(
    make_engine, tmp_path, model_type, device
):
    model = make_tiny_classifier(model_type, num_labels=1, head_dim=32)
    engine = make_engine(save_checkpoint(model, tmp_path), device=device, chunked_prefill_size=24)
    prompts = make_random_prompts(1, 16, 17, 50)
    prompts += [prompts[-1], [*prompts[1], PAD, PAD]]
    for expected_cached_count in (0, 48):
        results = engine.encode(prompts)
        assert_close(get_outputs(results), compute_scores(model, prompts))
        assert results[3]["meta_info"]["cached_tokens"] == expected_cached_count

    updated_model = make_tiny_classifier(model_type, seed=1, num_labels=1, head_dim=32)
    with engine.awake(updated_model):
        assert_close(get_outputs(engine.encode(prompts)), compute_scores(updated_model, prompts))


@pytest.mark.parametrize("has_lm_head", [False, True])
def test_embedding_is_the_last_hidden_state(make_engine, policy, tmp_path, has_lm_head):
    save_checkpoint(policy if has_lm_head else policy.model, tmp_path)
    engine = make_engine(tmp_path, is_embedding=has_lm_head)
    prompts = make_random_prompts(3, 40)
    expected = compute_last_states(policy.model, prompts)
    assert_close(get_outputs(engine.encode(prompts, normalize=False)), expected)
    assert_close(get_outputs(engine.encode(prompts, dimensions=8)), normalize(expected[:, :8]))
    with pytest.raises(ValueError, match="no LM head"):
        engine.score([[1]], [[2]])


def test_hybrid_model_returns_the_embeddings_of_a_batch(make_engine):
    model = make_tiny_hybrid_model()
    prompts = make_random_prompts(9, 40, 21)
    expected = normalize(compute_last_states(model.model, prompts))
    assert_close(get_outputs(make_engine(model).encode(prompts)), expected)


def test_generating_model_with_tensor_parallelism_returns_embeddings(two_workers, policy):
    prompts = make_random_prompts(3, 40)
    expected = normalize(compute_last_states(policy.model, prompts))
    assert_close(get_outputs(two_workers.encode(prompts)), expected)


@pytest.mark.parametrize(
    ("file_name", "text", "message"),
    [
        ("1_Pooling/config.json", '{"pooling_mode_mean_tokens": true}', "pooling_mode_mean_tokens"),
        ("modules.json", '[{"type": "sentence_transformers.models.Dense"}]', "Dense"),
    ],
)
def test_other_pooling_is_rejected(make_engine, policy, tmp_path, file_name, text, message):
    save_checkpoint(policy.model, tmp_path)
    (tmp_path / file_name).parent.mkdir(exist_ok=True)
    (tmp_path / file_name).write_text(text)
    with pytest.raises(ValueError, match=message):
        make_engine(tmp_path)


def test_invalid_calls_are_rejected(reward_engine):
    with pytest.raises(ValueError, match="no LM head"):
        reward_engine.generate("a")
    with pytest.raises(ValueError, match="dimensions"):
        reward_engine.encode("a", dimensions=1)
    with pytest.raises(ValueError, match=r"prompt\[1\].*512 tokens.*context length"):
        reward_engine.encode(make_random_prompts(511, 512))


def test_chat_with_an_image_is_rejected(reward_engine):
    with pytest.raises(ValueError, match="only text"):
        reward_engine.encode([{"role": "user", "content": [{"type": "image", "image": "a.png"}]}])


def test_route_joins_text_parts_of_a_message():
    parts = [{"type": "text", "text": "hello"}]
    request = PoolingRequest(messages=[{"role": "user", "content": parts}])
    assert request.prompt == [{"role": "user", "content": "hello"}]


def test_infinite_score_is_an_error(make_engine, classifier):
    engine = make_engine(classifier)
    engine.update_weights_from_tensor({"score.weight": torch.full((3, 128), 3e38)})
    with pytest.raises(SampleError, match=r"prompt\[0\] failed"):
        engine.encode([[1, 2, 3]])


def test_routes_have_the_formats_of_sglang_vllm_and_openai(reward_engine, classifier):
    chat_ids = TOKENIZER.apply_chat_template(CHAT, return_dict=False)
    text_scores, chat_scores = compute_scores(classifier, [TOKENIZER.encode("abc"), chat_ids])
    with start_http_server(reward_engine, has_only_public_routes=True) as http:
        assert_close(post_json(http, "/classify", text="abc")["embedding"], text_scores)
        assert_close(
            get_outputs(post_json(http, "/encode", input_ids=[chat_ids])), chat_scores[None]
        )

        [entry] = post_json(http, "/classify", messages=CHAT, use_activation=False)["data"]
        assert_close(entry["probs"], chat_scores)
        response = post_json(http, "/v1/classify", input=["x", "abc"])
        assert response["usage"]["prompt_tokens"] == 5
        assert_close(response["data"][1]["probs"], text_scores.softmax(0))
        assert response["data"][1]["label"] == classifier.config.id2label[int(text_scores.argmax())]

        [entry] = post_json(http, "/v1/embeddings", input="abc", encoding_format="base64")["data"]
        assert_close(
            np.frombuffer(base64.b64decode(entry["embedding"]), "<f4").tolist(), text_scores
        )

        assert http.post("/classify", json={"text": "a", "input": "a"}).status_code == 400
        assert http.post("/generate", json={"text": "a"}).status_code == 400
        assert http.get("/health_generate").status_code == 200
        assert http.post("/flush_cache").status_code == 404
