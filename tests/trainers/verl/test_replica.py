"""One standalone replica on two Ray workers, called as verl's agent loops and trainer call it."""

import asyncio
import gzip

import pytest
import ray
import torch
from safetensors.torch import save_file
from verl.utils.profiler import ProfilerConfig
from verl.workers.config import CheckpointEngineConfig, HFModelConfig, RolloutConfig
from verl.workers.rollout.replica import get_rollout_replica_class

from benchmarks.through_verl import measure_time_ratio
from benchmarks.workloads import ForcedWorkload
from tests.utils.models import VOCAB_LIMIT, make_random_prompts, make_tiny_model

TIMEOUT_SECONDS = 300
LONG_RESPONSE_PARAMS = {"max_tokens": 4000, "ignore_eos": True}


@pytest.fixture(scope="module", autouse=True)
def _ray_cluster():
    ray.init(num_cpus=16, num_gpus=3, object_store_memory=200_000_000)
    yield
    ray.shutdown()


@pytest.fixture(scope="module")
def update_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("updates")


@pytest.fixture(scope="module")
def trace_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("traces")


@pytest.fixture(scope="module")
def replica(checkpoint, update_directory, trace_directory):
    transport_config = CheckpointEngineConfig(
        backend="files",
        engine_kwargs={"files": {"directory": str(update_directory)}},
        custom_backend_module="tests.trainers.verl.file_transport",
    )
    config = RolloutConfig(
        name="rollout_engine",
        dtype="float32",
        prompt_length=16,
        response_length=8,
        checkpoint_engine=transport_config,
        profiler=ProfilerConfig(tool="torch", enable=True, save_path=str(trace_directory)),
    )
    model_config = HFModelConfig(
        path=str(checkpoint), override_config={"max_position_embeddings": 4096}
    )
    replica_class = get_rollout_replica_class("rollout_engine")
    replica = replica_class(0, config, model_config, gpus_per_node=2, name_suffix="tests")
    asyncio.run(replica.init_standalone())
    return replica


def submit_prompt(replica, prompt, **sampling_params):
    return replica.server_handle.generate.remote(
        request_id="request",
        prompt_ids=prompt,
        sampling_params={"logprobs": True} | sampling_params,
        image_data=None,
        video_data=None,
        session_id="session",
    )


def generate_output(replica, prompt, **sampling_params):
    return ray.get(submit_prompt(replica, prompt, **sampling_params), timeout=TIMEOUT_SECONDS)


def compute_logprobs(model, token_ids):
    return model(torch.tensor([token_ids])).logits[0].log_softmax(-1)


def assert_sampled_from(model, prompt, output):
    logprobs = compute_logprobs(model, prompt + output.token_ids)[len(prompt) - 1 : -1]
    expected = logprobs[range(len(logprobs)), output.token_ids]
    torch.testing.assert_close(torch.tensor(output.log_probs), expected, atol=1e-3, rtol=0)


def test_teacher_request_returns_the_logprobs_of_the_prompt_tokens(replica, policy):
    [prompt] = make_random_prompts(12)
    output = generate_output(replica, prompt, max_tokens=1, prompt_logprobs=0, detokenize=False)
    expected = compute_logprobs(policy, prompt)[range(11), prompt[1:]]
    assert output.extra_fields["prompt_ids"] == [[token_id] for token_id in [*prompt[1:], 0]]
    logprobs = torch.tensor(output.extra_fields["prompt_logprobs"])
    torch.testing.assert_close(logprobs[:-1, 0], expected)


def test_teacher_request_returns_the_top_k_logprobs_of_the_prompt(replica, policy):
    [prompt] = make_random_prompts(12)
    output = generate_output(replica, prompt, max_tokens=1, prompt_logprobs=3, detokenize=False)
    expected = compute_logprobs(policy, prompt)[:-1].topk(3)
    assert output.extra_fields["prompt_ids"] == [*expected.indices.tolist(), [0] * 3]
    logprobs = torch.tensor(output.extra_fields["prompt_logprobs"])
    torch.testing.assert_close(logprobs[:-1], expected.values)


def test_default_max_tokens_is_the_remainder_of_prompt_and_response_length(replica):
    prompts = make_random_prompts(4, 21, 30)
    outputs = [generate_output(replica, prompt, ignore_eos=True) for prompt in prompts]
    assert [len(output.token_ids) for output in outputs] == [8, 3, 0]


def test_invalid_request_does_not_fail_its_batch(replica, policy):
    prompts = make_random_prompts(5, 6, 7)
    asyncio.run(replica.abort_all_requests())  # queues the requests, so that they form one batch
    valid_requests = [submit_prompt(replica, prompt) for prompt in prompts]
    invalid_request = submit_prompt(replica, [VOCAB_LIMIT])
    finished_requests, _ = ray.wait([*valid_requests, invalid_request], timeout=1)
    assert not finished_requests

    asyncio.run(replica.resume_generation())
    with pytest.raises(ValueError, match="outside the vocabulary"):
        ray.get(invalid_request, timeout=TIMEOUT_SECONDS)
    outputs = ray.get(valid_requests, timeout=TIMEOUT_SECONDS)
    for prompt, output in zip(prompts, outputs, strict=True):
        assert_sampled_from(policy, prompt, output)


def test_request_with_an_image_raises(replica):
    request = replica.server_handle.generate.remote("request", [1], {}, image_data=["image"])
    with pytest.raises(ValueError, match="image_data"):
        ray.get(request, timeout=TIMEOUT_SECONDS)


def test_reject_request_aborts_new_requests_immediately(replica):
    asyncio.run(replica.abort_all_requests(reject_request=True))
    output = generate_output(replica, [1, 2])
    asyncio.run(replica.resume_generation())
    assert output.stop_reason == "aborted"
    assert output.token_ids == []


def test_profiled_step_writes_one_trace_per_rank(replica, trace_directory):
    asyncio.run(replica.start_profile())
    generate_output(replica, [1, 2], max_tokens=2)
    for _ in range(2):  # as verl does over consecutive profiled steps
        asyncio.run(replica.stop_profile())
    traces = [gzip.decompress(path.read_bytes()) for path in trace_directory.iterdir()]
    assert len(traces) == 2
    assert all(b"aten::" in trace for trace in traces)


def test_weight_update_aborts_running_requests_and_queues_new_ones(
    replica, policy, update_directory
):
    [prompt] = make_random_prompts(9)
    updated_policy = make_tiny_model(vocab_size=VOCAB_LIMIT, seed=1)
    save_file(updated_policy.state_dict(), update_directory / "5.safetensors")
    long_request = submit_prompt(replica, prompt, **LONG_RESPONSE_PARAMS)
    # A short request does not wait for the long one.
    assert generate_output(replica, prompt, max_tokens=8, ignore_eos=True).stop_reason == "length"

    asyncio.run(replica.abort_all_requests())
    partial_output = ray.get(long_request, timeout=TIMEOUT_SECONDS)
    asyncio.run(replica.release_kv_cache())
    # More than Ray's default limit on an actor's concurrent calls.
    queued_requests = [submit_prompt(replica, prompt, max_tokens=2) for _ in range(1100)]
    updates = [worker.update_weights.remote(global_steps=5) for worker in replica.workers]
    ray.get(updates, timeout=TIMEOUT_SECONDS)
    asyncio.run(replica.resume_kv_cache())
    finished_requests, _ = ray.wait(queued_requests, timeout=0.5)
    assert not finished_requests
    asyncio.run(replica.resume_generation())

    assert partial_output.stop_reason == "aborted"
    assert partial_output.extra_fields["global_steps"] == 0
    assert 0 < len(partial_output.token_ids) < LONG_RESPONSE_PARAMS["max_tokens"]
    assert_sampled_from(policy, prompt, partial_output)
    outputs = ray.get(queued_requests, timeout=TIMEOUT_SECONDS)
    assert {output.extra_fields["global_steps"] for output in outputs} == {5}
    assert_sampled_from(updated_policy, prompt, outputs[0])


def test_worker_exit_fails_running_requests(replica):
    long_request = submit_prompt(replica, [1, 2, 3], **LONG_RESPONSE_PARAMS)
    generate_output(replica, [4])
    ray.kill(replica.workers[0])
    with pytest.raises(ray.exceptions.RayError) as failure:
        ray.get(long_request, timeout=TIMEOUT_SECONDS)
    assert not isinstance(failure.value, ray.exceptions.GetTimeoutError)


def test_benchmark_times_both_interfaces(tmp_path, capsys):
    model = make_tiny_model(
        vocab_size=40000, max_position_embeddings=1024, architectures=["LlamaForCausalLM"]
    )
    model.config.save_pretrained(tmp_path)
    workload = ForcedWorkload(
        prompt_count=2, group_size=2, prompt_length=8, median_length=4, max_length=8
    )
    assert measure_time_ratio(workload, tmp_path, repeat_count=1) > 0
    assert capsys.readouterr().out.count("runs of") == 2
