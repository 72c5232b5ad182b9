"""Several unmerged adapters in one engine."""

import pytest
import torch

from rollout import Engine
from tests.utils.adapters import make_lora_adapter
from tests.utils.assertions import assert_close
from tests.utils.draft_models import TREE_OPTIONS
from tests.utils.http_server import post_json, start_http_server
from tests.utils.models import SMALL_ENGINE_OPTIONS, VOCAB_LIMIT, make_random_prompts

TARGETS = {"all": "all-linear", "qv": ["q_proj", "v_proj"], "mlp": ["up_proj", "down_proj"]}
LORA_OPTIONS = {"enable_lora": True, "max_loaded_loras": 3, "max_lora_rank": 8}
(PROMPT,) = make_random_prompts(40)


@pytest.fixture(scope="module")
def adapters(policy):
    """By name: the PEFT model, and the arguments that load it."""
    return {
        name: make_lora_adapter(policy, seed, targets)[:2]
        for seed, (name, targets) in enumerate(TARGETS.items())
    }


@pytest.fixture(scope="module")
def shared_engine(checkpoint):
    with Engine(checkpoint, **SMALL_ENGINE_OPTIONS, **LORA_OPTIONS) as engine:
        yield engine


@pytest.fixture
def lora_engine(shared_engine, adapters):
    return load_adapters(shared_engine, adapters)


def load_adapters(engine, adapters):
    for name, (_, arguments) in adapters.items():
        engine.load_lora_adapter_from_tensors(name, *arguments, weight_version=name)
    return engine


@torch.no_grad()
def compute_logprobs(model, output_ids):
    logits = model(torch.tensor([PROMPT + output_ids])).logits[0, len(PROMPT) - 1 : -1]
    return logits[:, :VOCAB_LIMIT].log_softmax(1)[range(len(output_ids)), output_ids]


def assert_mixed_batch_matches_peft(engine, policy, adapters, tolerance=1e-4):
    models = {name: model for name, (model, _) in adapters.items()} | {None: policy}
    params = [{"lora_path": name} for name in models]
    batch = engine.rollout([PROMPT] * 4, params, n=2, max_new_tokens=6, ignore_eos=True)
    names = [name for name in models for _ in range(2)]
    expected = torch.stack(
        [
            compute_logprobs(models[name], output_ids)
            for name, output_ids in zip(names, batch.response_ids.tolist(), strict=True)
        ]
    )
    torch.testing.assert_close(batch.logprobs, expected, atol=tolerance, rtol=0)
    scored = engine.score(batch, lora_path=names)
    torch.testing.assert_close(scored.logprobs, expected, atol=tolerance, rtol=0)
    assert (engine.score(batch).logprobs - expected)[:6].abs().amax(1).min() > 0.1
    versions = [batch.versions[index] for index in batch.token_versions[:, 0]]
    assert versions == [name or engine.weight_version for name in names]


@pytest.mark.parametrize(
    "options",
    [
        {"chunked_prefill_size": 32},
        {"speculative_algorithm": "auto", "speculative_training_share": 0, **TREE_OPTIONS},
        pytest.param({"tp_size": 2}, marks=pytest.mark.slow),
    ],
    ids=["chunked", "tree", "tp"],
)
def test_three_adapters_and_the_base_match_peft(make_engine, device, policy, adapters, options):
    if device == "cuda" and "tp_size" in options:
        options = options | {"gpu_ids": [0, 0]}
    engine = load_adapters(make_engine(device=device, **LORA_OPTIONS, **options), adapters)
    assert_mixed_batch_matches_peft(engine, policy, adapters)


@pytest.mark.gpu
def test_adapters_match_peft_with_the_16_bit_kernels(make_engine, policy, adapters):
    engine = load_adapters(make_engine(device="cuda", dtype="float16", **LORA_OPTIONS), adapters)
    for _ in range(2):  # The second batch replays the graphs.
        assert_mixed_batch_matches_peft(engine, policy, adapters, tolerance=0.05)


def test_adapters_survive_a_release_and_load_during_one(lora_engine, policy, adapters):
    lora_engine.release_memory_occupation()
    lora_engine.unload_lora_adapter("qv")
    load_adapters(lora_engine, {"qv": adapters["qv"]})
    lora_engine.resume_memory_occupation()
    lora_engine.update_weights_from_tensor(policy)
    assert_mixed_batch_matches_peft(lora_engine, policy, adapters)


def test_replacing_an_adapter_drops_only_its_cached_prefixes(lora_engine, adapters):
    def count_cached_tokens():
        results = lora_engine.generate(
            input_ids=[PROMPT] * 3, sampling_params={"max_new_tokens": 1}, lora_path=names
        )
        return [result["meta_info"]["cached_tokens"] for result in results]

    names = ["all", "qv", None]
    lora_engine.flush_cache()
    assert count_cached_tokens() == [0, 0, 0]
    lora_engine.load_lora_adapter_from_tensors("qv", *adapters["mlp"][1])
    assert count_cached_tokens() == [32, 0, 32]
    assert lora_engine.lora_adapters["qv"].startswith("qv:")


def test_running_requests_follow_a_replacement_and_end_at_an_unload(lora_engine, adapters):
    params = {"max_new_tokens": 60, "ignore_eos": True}
    stream = lora_engine.generate(
        input_ids=[PROMPT] * 2,
        sampling_params=params,
        lora_path=["all", "qv"],
        return_logprob=True,
        stream=True,
    )
    next(stream)
    lora_engine.pause_generation("in_place")
    lora_engine.load_lora_adapter_from_tensors("all", *adapters["mlp"][1], weight_version="new")
    lora_engine.unload_lora_adapter("qv")
    lora_engine.continue_generation()
    results = {result["index"]: result for result in stream}
    assert results[1]["meta_info"]["finish_reason"]["type"] == "abort"

    meta_info = results[0]["meta_info"]
    logprobs = torch.tensor([entry[0] for entry in meta_info["output_token_logprobs"]])
    assert [span["version"] for span in meta_info["weight_versions"]] == ["all", "new"]
    for span, name in zip(meta_info["weight_versions"], ["all", "mlp"], strict=True):
        expected = compute_logprobs(adapters[name][0], results[0]["output_ids"])
        assert (logprobs - expected)[span["start"] : span["end"]].abs().max() < 1e-4


@pytest.mark.parametrize("update_source", ["peft_model", "adapter"])
def test_adapter_is_rejected_while_the_weights_have_a_merged_one(
    make_engine, policy, adapters, update_source
):
    engine = load_adapters(make_engine(**LORA_OPTIONS), adapters)
    peft_model, adapter_arguments = adapters["all"]
    if update_source == "peft_model":
        engine.update_weights_from_tensor(peft_model)
    else:
        engine.update_weights_from_adapter(*adapter_arguments)
    with pytest.raises(ValueError, match="count twice"):
        engine.rollout([PROMPT], lora_path="all")
    batch = engine.rollout([PROMPT], max_new_tokens=2, ignore_eos=True)
    expected = compute_logprobs(peft_model, batch.response_ids[0].tolist())
    assert_close(batch.logprobs[0], expected)

    with peft_model.disable_adapter():
        engine.update_weights_from_tensor(peft_model)
    assert_close(engine.score(batch, lora_path="all").logprobs[0], expected)


def test_default_adapter_version_from_another_engine_is_renamed(make_engine, adapters):
    first_engine = make_engine(**LORA_OPTIONS)
    second_engine = make_engine(**LORA_OPTIONS)
    first_engine.load_lora_adapter_from_tensors("math", *adapters["qv"][1])
    second_engine.load_lora_adapter_from_tensors("math", *adapters["mlp"][1])
    params = [{"max_new_tokens": 1}, {"max_new_tokens": 30}]
    batch = first_engine.rollout([PROMPT] * 2, params, lora_path="math", ignore_eos=True, enough=1)
    (group,) = batch.unfinished
    assert first_engine.rollout([], unfinished=[group]).versions == ["math:1"]
    expected_versions = [f"math:1@{group.weights_id}", "math:1"]
    assert second_engine.rollout([], unfinished=[group]).versions == expected_versions


def test_server_loads_a_saved_adapter_and_selects_it_by_model(lora_engine, adapters, tmp_path):
    model, _ = adapters["all"]
    model.save_pretrained(tmp_path)
    with start_http_server(lora_engine) as http:
        post_json(http, "/v1/unload_lora_adapter", lora_name="qv")
        post_json(http, "/v1/load_lora_adapter", lora_name="saved", lora_path=str(tmp_path))
        post_json(http, "/skyrl/v1/load_lora_adapter", lora_name="saved", lora_path=str(tmp_path))
        assert lora_engine.lora_adapters["saved"] == "saved:2"
        assert "saved" in [entry["id"] for entry in http.get("/v1/models").json()["data"]]
        request = {"prompt": PROMPT, "max_tokens": 1, "temperature": 0, "logprobs": 0}
        assert http.post("/v1/completions", json=request | {"model": "qv"}).status_code == 404
        logprobs = []
        for name in ("saved", "tiny:saved"):
            (choice,) = post_json(http, "/v1/completions", model=name, **request)["choices"]
            logprobs += choice["logprobs"]["token_logprobs"]
        params = {"max_tokens": 1, "temperature": 0, "logprobs": 0}
        (choice,) = post_json(
            http, "/inference/v1/generate", model="saved", token_ids=PROMPT, sampling_params=params
        )["choices"]
        logprobs.append(choice["logprobs"]["content"][0]["logprob"])
        post_json(http, "/unload_lora_adapter", lora_name="saved")
    (expected,) = compute_logprobs(model, choice["token_ids"]).tolist()
    assert logprobs == pytest.approx([expected] * 3, abs=1e-4)


def test_invalid_adapter_is_rejected_and_changes_nothing(lora_engine, engine, policy, adapters):
    tensors, config = adapters["qv"][1]
    nan_tensors = {name: tensor * torch.nan for name, tensor in tensors.items()}
    wide_arguments = make_lora_adapter(policy, 0, ["q_proj"], rank_pattern={"q_proj": 9})[1]
    for name, arguments, message in [
        ("fourth", (tensors, config), "max_loaded_loras=3"),
        ("", (tensors, config), "lora_name"),
        ("all", (nan_tensors, config), "not finite"),
        ("all", wide_arguments, "rank 9, but max_lora_rank is 8"),
        ("all", make_lora_adapter(policy, 0, ["lm_head"])[1], "cannot change lm_head"),
    ]:
        with pytest.raises(ValueError, match=message):
            lora_engine.load_lora_adapter_from_tensors(name, *arguments)
    with pytest.raises(ValueError, match="lora_path '/missing/math/adapter' is neither"):
        lora_engine.load_lora_adapter("all", "/missing/math/adapter")
    with pytest.raises(ValueError, match="'other' is not loaded"):
        lora_engine.unload_lora_adapter("other")
    with pytest.raises(ValueError, match="'other' is not among the loaded adapters"):
        lora_engine.rollout([PROMPT], lora_path="other")
    with pytest.raises(ValueError, match="enable_lora"):
        engine.load_lora_adapter_from_tensors("qv", tensors, config)
    assert_mixed_batch_matches_peft(lora_engine, policy, adapters)
