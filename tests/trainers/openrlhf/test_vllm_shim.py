"""The launcher and the vLLM shim, without a Ray cluster."""

import asyncio
import json
from importlib import metadata
from importlib.util import find_spec
from types import SimpleNamespace

import pytest
import torch
from openrlhf.utils.vlm_utils import dedup_media_tokens
from torch.multiprocessing.reductions import rebuild_cuda_tensor, reduce_tensor

from rollout.trainers.openrlhf import launch, weights
from rollout.trainers.openrlhf.engine import AsyncLLMEngine, SamplingParams
from rollout.trainers.openrlhf.settings import OPENRLHF, LaunchSettings
from rollout.weight_sync import sglang_pickles
from tests.utils.models import (
    EOS,
    NORM,
    SMALL_ENGINE_OPTIONS,
    VOCAB_LIMIT,
    force_token_sequence,
    get_token_ids,
    make_tiny_tokenizer,
)
from tests.utils.vision_models import (
    IMAGE_TOKEN_ID,
    compute_response_logits,
    make_chat,
    make_image,
    make_tiny_processor,
    make_tiny_vision_model,
    process_chat,
    save_vision_checkpoint,
)


@pytest.fixture
def make_llm(checkpoint, monkeypatch):
    """Starts engines as OpenRLHF's rollout actor does. GPU 0 has the UUID "0"."""
    monkeypatch.setattr(weights, "get_device_uuid", str)
    engine_options = SMALL_ENGINE_OPTIONS | {"weight_version": "0"}
    settings = LaunchSettings(engine_options=engine_options, sync_backend="gloo")
    for name, value in settings.to_environment().items():
        monkeypatch.setenv(name, value)
    llms = []

    def start_llm(model=checkpoint, **arguments):
        engine_args = SimpleNamespace(model=str(model), tensor_parallel_size=1, **arguments)
        llms.append(AsyncLLMEngine.from_engine_args(engine_args))
        return llms[-1]

    yield start_llm
    for llm in llms:
        llm.engine.shutdown()


@pytest.fixture
def run_launcher(monkeypatch):
    """Runs the launcher up to, but not including, OpenRLHF's command."""
    monkeypatch.delattr(launch, "runpy")  # so that a missing check cannot start Ray
    return launch.main


async def generate_output(llm, prompt, sampling_params, **prompt_fields):
    outputs = llm.generate(
        {"prompt_token_ids": prompt, **prompt_fields}, sampling_params, "request"
    )
    [output] = [output async for output in outputs]
    return output


def send_by_ipc(llm, name, weight, is_last):
    arguments = (name, weight.dtype, weight.shape, {"0": reduce_tensor(weight.clone())}, is_last)
    asyncio.run(llm.collective_rpc("update_weight_cuda_ipc", arguments))


def send_model_by_ipc(llm, model):
    named_weights = list(model.named_parameters())
    for count, (name, weight) in enumerate(named_weights, start=1):
        send_by_ipc(llm, name, weight, is_last=count == len(named_weights))


def assert_has_weights(llm, model):
    for name, weight in model.named_parameters():
        assert llm.engine.get_weights_by_name(name, len(weight)) == weight.tolist()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--ds.lora.rank=8"], "--ds.lora.rank=8"),
        (["--ds.load_in_4bit"], "--ds.load_in_4bit"),
        (["--engine-options", json.dumps([1])], "--engine-options: expected a JSON object"),
        (["--engine-options", "{tp_size: 2}"], "--engine-options: invalid JSON"),
    ],
)
def test_launcher_names_an_invalid_argument_and_leaves_vllm_unimportable(
    run_launcher, arguments, message, capsys
):
    assert run_launcher(arguments) == 2
    assert message in capsys.readouterr().err
    assert find_spec("vllm") is None


def test_installed_version_is_the_tested_one():
    assert metadata.version("openrlhf") == OPENRLHF.tested_version


def test_launcher_names_the_required_version_if_an_older_one_is_installed(
    run_launcher, monkeypatch, capsys
):
    monkeypatch.setattr(metadata, "version", lambda _: "0.10.4")
    assert run_launcher([]) == 2
    assert "needs OpenRLHF 0.11.2 or later, but 0.10.4" in capsys.readouterr().err


def test_newer_version_logs_one_warning(monkeypatch, caplog):
    monkeypatch.setattr(metadata, "version", lambda _: "0.12.0")
    for _ in range(2):
        launch._check_installed_version()
    assert caplog.text.count("tested with OpenRLHF 0.11.2, but the newer 0.12.0") == 1


def test_unsupported_engine_or_sampling_setting_raises_with_its_name(make_llm):
    with pytest.raises(ValueError, match="quantization='fp8'"):
        make_llm(quantization="fp8")
    with pytest.raises(ValueError, match="logprobs_mode='raw_logits'"):
        make_llm(logprobs_mode="raw_logits")
    with pytest.raises(ValueError, match="repetition_penalty"):
        asyncio.run(generate_output(make_llm(), [1], SamplingParams(repetition_penalty=1.2)))


@pytest.mark.parametrize(
    "settings",
    [{"min_tokens": 1}, {"min_tokens": 12}, {"top_p": 0.8}, {"top_k": 5}, {"min_p": 0.2}],
    ids=str,
)
def test_logprobs_match_the_trainer_when_sampling_excludes_tokens(make_llm, policy, settings):
    prompt = [1, 2, 3]
    sampling_params = SamplingParams(temperature=1.3, logprobs=1, **settings)
    [completion] = asyncio.run(generate_output(make_llm(), prompt, sampling_params)).outputs

    logits = policy(torch.tensor([prompt + completion.token_ids])).logits[0]
    logprobs = (logits[len(prompt) - 1 : -1, :VOCAB_LIMIT] / 1.3).log_softmax(-1)
    for position, token_id in enumerate(completion.token_ids):
        expected = logprobs[position, token_id].item()
        assert completion.logprobs[position][token_id].logprob == pytest.approx(expected, abs=1e-4)


def test_multi_turn_agent_gets_text_token_ids_and_logprobs(make_llm):
    from openrlhf.utils.agent import AgentInstanceBase, MultiTurnAgentExecutor

    llm = make_llm()
    force_token_sequence(llm.engine, [*get_token_ids(":", "h", "i", "!"), EOS])
    action_texts = []

    class TwoTurnAgent(AgentInstanceBase):
        def __init__(self):
            pass

        async def step(self, states):
            action_texts.append(states["action_text"])
            states["sampling_params"].stop = ["i"]
            is_done = len(action_texts) == 2
            return {"rewards": torch.ones(1), "environment_feedback": "b:", "done": is_done}

    rollout_actor = SimpleNamespace(
        generate=lambda prompt, params, multi_modal_data: generate_output(llm, prompt, params)
    )
    sampling_params = SamplingParams(
        max_tokens=None, min_tokens=1, logprobs=1, skip_special_tokens=False
    )
    executor = MultiTurnAgentExecutor(TwoTurnAgent)
    output = asyncio.run(
        executor.execute("a:", "", sampling_params, 32, make_tiny_tokenizer(), rollout_actor)
    )
    assert action_texts == ["hi!", "h"]
    assert not output["truncated"]
    expected_token_ids = [*get_token_ids(*"a:hi!"), EOS, *get_token_ids(*"b:hib:")]
    assert output["observation_tokens"] == expected_token_ids
    assert output["rollout_log_probs"] == pytest.approx([0] * 12, abs=1e-5)


def test_ipc_update_is_written_in_batches_and_committed_by_its_last_call(
    make_llm, other_policy, monkeypatch
):
    monkeypatch.setattr(weights, "MAX_PENDING_BYTES", 400_000)
    llm = make_llm()
    original_update = llm.engine.update_weights_from_tensor
    batch_outcomes = []
    monkeypatch.setattr(
        llm.engine,
        "update_weights_from_tensor",
        lambda payloads: batch_outcomes.append(original_update(payloads)),
    )
    named_weights = list(other_policy.named_parameters())
    for count, (name, weight) in enumerate(named_weights, start=1):
        assert llm.engine.weight_version == "0"
        send_by_ipc(llm, name, weight, is_last=count == len(named_weights))
    assert llm.engine.weight_version == "1"
    assert 1 < len(batch_outcomes) < len(named_weights) / 4
    assert_has_weights(llm, other_policy)


def test_update_that_omits_frozen_parameters_is_committed(make_llm, other_policy):
    llm = make_llm()
    send_by_ipc(llm, NORM, other_policy.get_parameter(NORM), is_last=True)
    assert llm.engine.rollout([[1]], max_new_tokens=1).weight_version == "1"


@pytest.mark.parametrize("use_sleep", [False, True])
def test_update_that_the_trainer_abandons_is_not_served_and_can_be_resent(
    make_llm, other_policy, monkeypatch, use_sleep
):
    monkeypatch.setattr(weights, "MAX_PENDING_BYTES", 0)
    llm = make_llm(enable_sleep_mode=use_sleep)
    send_by_ipc(llm, NORM, other_policy.get_parameter(NORM), is_last=False)
    with pytest.raises(RuntimeError, match="update"):
        llm.engine.rollout([[1]])

    if use_sleep:
        asyncio.run(llm.sleep())
        asyncio.run(llm.wake_up())
    else:
        with pytest.raises(RuntimeError, match="missing"):
            asyncio.run(llm.resume_generation())
    with pytest.raises(RuntimeError, match="missing"):
        llm.engine.rollout([[1]])

    send_model_by_ipc(llm, other_policy)
    assert llm.engine.rollout([[1]], max_new_tokens=1).weight_version == "1"
    assert_has_weights(llm, other_policy)


def test_cuda_handle_reaches_the_rank_with_the_uuid_of_its_gpu(make_llm, monkeypatch):
    llm = make_llm()
    shape = torch.Size([128])
    trainer_device_index = 7
    tensor_arguments = (torch.Tensor, shape, (1,), 0, torch.TypedStorage, torch.bfloat16)
    ipc_arguments = (b"memory", 256, 0, False, b"/torch_1_2_3", 0, b"event", True)
    handle = (rebuild_cuda_tensor, (*tensor_arguments, trainer_device_index, *ipc_arguments))
    recorded_arguments = []

    def record_arguments(*arguments):
        recorded_arguments.append(arguments)
        return torch.ones(shape)

    monkeypatch.setattr(sglang_pickles, "_rebuild_cuda_tensor", record_arguments)
    arguments = (NORM, torch.bfloat16, shape, {"0": handle, "1": None}, True)
    asyncio.run(llm.collective_rpc("update_weight_cuda_ipc", arguments))
    assert recorded_arguments == [(None, (128,), [1], 0, None, torch.bfloat16, "0", *ipc_arguments)]


def test_collapsed_image_prompt_matches_transformers_after_an_update_without_the_tower(
    make_llm, tmp_path
):
    model = make_tiny_vision_model("idefics3")
    llm = make_llm(save_vision_checkpoint(model, tmp_path), limit_mm_per_prompt={"image": 1})
    send_by_ipc(llm, "lm_head.weight", model.lm_head.weight.neg_(), is_last=True)
    image = make_image(0)
    inputs = process_chat(make_tiny_processor("idefics3"), make_chat(image, "?"))
    prompt = dedup_media_tokens(inputs["input_ids"][0].tolist(), {IMAGE_TOKEN_ID})
    params = SamplingParams(temperature=0, max_tokens=4)
    output = asyncio.run(generate_output(llm, prompt, params, multi_modal_data={"image": [image]}))
    token_ids = output.outputs[0].token_ids
    assert compute_response_logits(model, inputs, token_ids).argmax(-1).tolist() == token_ids
