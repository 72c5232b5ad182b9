"""The real server and adapter in one process, with local calls in place of Ray's."""

import asyncio
import functools
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from peft import LoraConfig, get_peft_model
from verl.utils.fsdp_utils import collect_lora_params, replace_lora_wrapper
from verl.workers.config import HFModelConfig, RolloutConfig
from verl.workers.engine.fsdp.utils import unfuse_moe_params
from verl.workers.rollout.replica import RolloutMode

from rollout import SampleError
from rollout.trainers.verl.adapter import EngineAdapter
from rollout.trainers.verl.server import ReplicaServer
from rollout.trainers.verl.worker_calls import connect_worker
from tests.utils.models import (
    EOS,
    MOE_CONFIGS,
    NORM,
    VOCAB_LIMIT,
    make_tiny_model,
    make_tiny_tokenizer,
    save_checkpoint,
)

PROMPT = [1, 2, 3, 4]
RESPONSE_LENGTH = 16


@pytest.fixture(scope="module", autouse=True)
def _single_rank_process_group():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


def run_in_event_loop(async_test):
    @functools.wraps(async_test)
    def run_test(*args, **kwargs):
        asyncio.run(async_test(*args, **kwargs))

    return run_test


class LocalActorHandle:
    """Replaces a Ray actor handle: `handle.method.remote(...)` runs on the test's event loop."""

    def __init__(self, actor):
        self.actor = actor
        self.event_loop = asyncio.get_running_loop()

    def __getattr__(self, method_name):
        async def call_method(*arguments):
            if method_name == "__ray_call__":
                function, *function_arguments = arguments
                return await asyncio.to_thread(function, self.actor, *function_arguments)
            return await getattr(self.actor, method_name)(*arguments)

        def submit_call(*arguments):
            future = asyncio.run_coroutine_threadsafe(call_method(*arguments), self.event_loop)
            return asyncio.wrap_future(future)

        return SimpleNamespace(remote=submit_call)


def start_replica(checkpoint, **settings):
    """Return the server and the adapter of a colocated replica with one rank."""
    config = RolloutConfig(
        name="rollout_engine",
        dtype="float32",
        tensor_model_parallel_size=1,
        prompt_length=16,
        response_length=RESPONSE_LENGTH,
        max_num_seqs=8,
        ignore_eos=True,
        **settings,
    )
    adapter = EngineAdapter(config, HFModelConfig(path=str(checkpoint)), None, replica_rank=0)
    worker = SimpleNamespace(server_adapter=adapter)
    server = ReplicaServer(config, [LocalActorHandle(worker)])
    connect_worker(worker, LocalActorHandle(server), RolloutMode.COLOCATED)
    return server, adapter


def compute_logits(model, output):
    """Return the logits from which each token of `output` was sampled."""
    return model(torch.tensor([PROMPT + output.token_ids])).logits[0, len(PROMPT) - 1 : -1]


def assert_logprobs_match(model, output, temperature=1.0):
    """Compare with verl's normalization: over the whole vocabulary, after the temperature."""
    logprobs = (compute_logits(model, output) / temperature).log_softmax(-1)
    expected = logprobs[range(len(logprobs)), output.token_ids]
    torch.testing.assert_close(torch.tensor(output.log_probs), expected, atol=1e-4, rtol=0)


async def assert_still_waiting(task):
    finished_tasks, _ = await asyncio.wait([task], timeout=0.3)
    assert not finished_tasks


@pytest.mark.parametrize(
    "sampling_params",
    [{"top_p": 0.8}, {"top_k": 5}, {"min_p": 0.2}, {"min_tokens": 8, "ignore_eos": False}],
    ids=str,
)
@run_in_event_loop
async def test_logprobs_match_the_trainer_when_sampling_excludes_tokens(
    checkpoint, policy, sampling_params
):
    server, _ = start_replica(checkpoint)
    sampling_params = sampling_params | {"temperature": 1.3, "logprobs": True}
    output = await server.generate("request", PROMPT, sampling_params, session_id="session")
    assert_logprobs_match(policy, output, temperature=1.3)


@run_in_event_loop
async def test_raw_logprobs_mode_ignores_the_temperature(checkpoint, policy):
    server, _ = start_replica(checkpoint, logprobs_mode="raw_logprobs")
    output = await server.generate("request", PROMPT, {"temperature": 1.3, "logprobs": True})
    assert_logprobs_match(policy, output, temperature=1.0)


@run_in_event_loop
async def test_stop_reason_distinguishes_eos_from_the_length_limit(checkpoint):
    server, _ = start_replica(checkpoint)
    truncated = await server.generate("a", PROMPT, {})
    stopped = await server.generate("b", PROMPT, {"ignore_eos": False, "logit_bias": {EOS: 100}})
    assert truncated.stop_reason == "length"
    assert stopped.stop_reason == "completed"


@pytest.mark.parametrize(
    ("top_k", "recorded_count", "is_complete"),
    [(3, 5, True), (8, 5, False), (-1, VOCAB_LIMIT, True)],
)
@run_in_event_loop
async def test_topk_log_probs_returns_the_sampled_distribution(
    checkpoint, policy, top_k, recorded_count, is_complete
):
    server, _ = start_replica(checkpoint, topk_log_probs=recorded_count, calculate_log_probs=True)
    sampling_params = {
        "temperature": 1.3,
        "top_k": top_k,
        "logprobs": True,
        "topk_log_probs": recorded_count,
    }
    output = await server.generate("request", PROMPT, sampling_params)

    logits = compute_logits(policy, output) / 1.3
    if top_k > 0:
        logits[logits < logits.topk(top_k).values[:, -1:]] = -torch.inf
    expected = logits.log_softmax(-1)
    top_ids = torch.tensor(output.extra_fields["response_topk_ids"]).long()
    top_logprobs = torch.tensor(output.extra_fields["response_topk_log_probs"])
    torch.testing.assert_close(
        top_logprobs, expected.topk(recorded_count).values, atol=1e-4, rtol=0
    )
    torch.testing.assert_close(top_logprobs, expected.gather(1, top_ids), atol=1e-4, rtol=0)
    sampled_logprobs = expected[range(RESPONSE_LENGTH), output.token_ids]
    assert output.log_probs == pytest.approx(sampled_logprobs.tolist(), abs=1e-4)
    support_flags = output.extra_fields["response_support_complete"]
    assert support_flags.tolist() == [is_complete] * RESPONSE_LENGTH


def test_full_determinism_repeats_a_run_but_not_a_sample_or_a_step(checkpoint):
    async def generate_two_steps():
        server, adapter = start_replica(checkpoint, full_determinism=True)
        samples = []
        for global_step in (1, 2):
            await adapter.update_weights([], global_steps=global_step)
            requests = [server.generate("det-0", PROMPT, {}) for _ in range(4)]
            samples += [tuple(output.token_ids) for output in await asyncio.gather(*requests)]
        return samples

    first_samples = asyncio.run(generate_two_steps())
    assert len(set(first_samples)) == 8
    assert asyncio.run(generate_two_steps()) == first_samples


@run_in_event_loop
async def test_sleeping_teacher_queues_requests_and_keeps_its_weights(checkpoint):
    server, _ = start_replica(checkpoint)
    output_before_sleep = await server.generate("a", PROMPT, {"temperature": 0})
    await server.sleep()
    request = asyncio.create_task(server.generate("b", PROMPT, {"temperature": 0}))
    await assert_still_waiting(request)
    await server.wake_up()
    assert (await request).token_ids == output_before_sleep.token_ids


@run_in_event_loop
async def test_sample_with_non_finite_logits_raises_instead_of_aborting(checkpoint):
    server, adapter = start_replica(checkpoint)
    overflowing_weight = torch.full(adapter.engine.weight_shapes[NORM], 3e38)
    await adapter.update_weights([(NORM, overflowing_weight)])
    with pytest.raises(SampleError):
        await server.generate("request", PROMPT, {})


@run_in_event_loop
async def test_update_that_omits_frozen_weights_is_committed(checkpoint):
    server, adapter = start_replica(checkpoint)
    updated_policy = make_tiny_model(vocab_size=VOCAB_LIMIT)
    norm_weight = updated_policy.get_parameter(NORM).mul_(2)
    await adapter.update_weights([(NORM, norm_weight)], global_steps=1)
    output = await asyncio.wait_for(server.generate("request", PROMPT, {"logprobs": True}), 60)
    assert_logprobs_match(updated_policy, output)


@run_in_event_loop
async def test_update_that_fails_in_the_transport_is_not_served(checkpoint):
    server, adapter = start_replica(checkpoint)
    updated_policy = make_tiny_model(vocab_size=VOCAB_LIMIT, seed=1)

    async def receive_weights(should_fail):
        for index, named_tensor in enumerate(updated_policy.state_dict().items()):
            if should_fail and index == 5:
                raise ConnectionError
            yield named_tensor

    with pytest.raises(ConnectionError):
        await adapter.update_weights(receive_weights(should_fail=True), global_steps=1)
    with pytest.raises(RuntimeError, match="missing"):
        adapter.engine.rollout([PROMPT])

    await adapter.update_weights(receive_weights(should_fail=False), global_steps=1)
    output = await server.generate("request", PROMPT, {"logprobs": True})
    assert_logprobs_match(updated_policy, output)


@run_in_event_loop
async def test_all_linear_lora_on_moe_is_served_only_with_its_adapter(tmp_path):
    moe_config = MOE_CONFIGS["qwen3_moe"] | {"vocab_size": VOCAB_LIMIT}
    save_checkpoint(make_tiny_model("qwen3_moe", **moe_config), tmp_path, make_tiny_tokenizer())
    server, adapter = start_replica(tmp_path)
    lora_config = LoraConfig(r=8, lora_alpha=16, target_modules="all-linear")
    model = get_peft_model(make_tiny_model("qwen3_moe", seed=1, **moe_config), lora_config)
    model.requires_grad_(False).eval()
    peft_config = model.peft_config["default"]
    assert peft_config.target_parameters
    generator = torch.Generator().manual_seed(0)
    for name, parameter in model.named_parameters():
        if "lora_" in name:
            parameter.normal_(0, 0.1, generator=generator)

    # The same calls as verl's FSDP worker makes.
    base_weights = collect_lora_params(model, layered_summon=False, base_sync_done=False)
    renamed_weights = [
        (replace_lora_wrapper(name, peft_config), tensor) for name, tensor in base_weights.items()
    ]
    await adapter.update_weights(
        unfuse_moe_params(renamed_weights, "qwen3_moe"),
        peft_config=peft_config.to_dict(),
        base_sync_done=False,
        global_steps=1,
    )
    request = asyncio.create_task(server.generate("request", PROMPT, {"logprobs": True}))
    await assert_still_waiting(request)
    lora_weights = collect_lora_params(model, layered_summon=False, base_sync_done=True)
    await adapter.update_weights(
        lora_weights.items(), peft_config=peft_config.to_dict(), base_sync_done=True, global_steps=1
    )
    assert_logprobs_match(model, await request)


@run_in_event_loop
async def test_routing_replay_returns_the_experts_of_every_position(tmp_path):
    moe_config = {
        "vocab_size": VOCAB_LIMIT,
        "num_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 32,
    }
    save_checkpoint(make_tiny_model("qwen3_moe", **moe_config), tmp_path, make_tiny_tokenizer())
    server, adapter = start_replica(tmp_path, enable_rollout_routing_replay=True)
    model = make_tiny_model("qwen3_moe", seed=1, **moe_config)
    await adapter.update_weights(unfuse_moe_params(model.state_dict().items(), "qwen3_moe"))
    output = await server.generate("request", PROMPT, {})

    input_ids = torch.tensor([PROMPT + output.token_ids[:-1]])
    router_logits = model(input_ids, output_router_logits=True).router_logits
    expected_experts = torch.stack(router_logits, dim=1).topk(2).indices
    routed_experts = torch.tensor(output.routed_experts)
    assert routed_experts.sort().values.tolist() == expected_experts.sort().values.tolist()
