"""Two GRPO steps of OpenRLHF's unmodified training command."""

import json
import os
import re
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, PreTrainedModel

from tests.utils.models import VOCAB_LIMIT, make_tiny_model, make_tiny_tokenizer, save_checkpoint
from tests.utils.processes import ROOT, start_python

TEST_DIRECTORY = Path(__file__).parent
TEMPERATURE = 1.3
PROMPTS_PER_STEP = 2
GROUP_SIZE = 4
BATCH_SIZE = PROMPTS_PER_STEP * GROUP_SIZE
BF16_TOLERANCE = 0.2  # bf16 changes this model's logprobs by up to about 0.1
ENGINE_OPTIONS = {
    "device": "cpu",
    "max_total_tokens": 4096,
    "max_running_requests": 16,
    "weight_version": "0",
}
COMMON_ARGUMENTS = f"""
    --algo.advantage.estimator group_norm --algo.advantage.is_correction_level token
    --algo.kl.init_coef 0
    --rollout.batch_size {PROMPTS_PER_STEP} --rollout.n_samples_per_prompt {GROUP_SIZE}
    --rollout.temperature {TEMPERATURE} --rollout.top_p 0.8
    --rollout.max_new_tokens 24 --rollout.micro_batch_size 4
    --train.batch_size {BATCH_SIZE} --train.micro_batch_size 4
    --actor.adam.lr 0.01 --actor.lr_scheduler constant
    --ds.zero_stage 1 --ds.attn_implementation sdpa
    --data.max_len 192 --data.input_key prompt
    --ckpt.save_steps 1 --ckpt.save_hf --ckpt.disable_ds
    --vllm.enforce_eager --vllm.enable_prefix_caching
"""


@dataclass
class TrainingRun:
    stdout: str
    samples: list[dict]  # as `agent.py` records them
    initial_model: PreTrainedModel
    updated_model: PreTrainedModel  # after the first step


def run_training(output_directory, arguments, gpu_ids, first_repeated_index=2 * BATCH_SIZE):
    model = make_tiny_model(vocab_size=VOCAB_LIMIT, tie_word_embeddings=True)
    checkpoint = save_checkpoint(model, output_directory / "model", make_tiny_tokenizer())
    dataset_path = output_directory / "prompts.jsonl"
    samples_path = output_directory / "samples.jsonl"
    prompts = ["Say " + "ab" * count for count in range(2 * PROMPTS_PER_STEP)]
    dataset_path.write_text("\n".join(json.dumps({"prompt": prompt}) for prompt in prompts))
    command = [
        *("-m", "tests.trainers.openrlhf.train"),
        *COMMON_ARGUMENTS.split(),
        *arguments.split(),
        *("--actor.model_name_or_path", checkpoint),
        *("--data.prompt_dataset", dataset_path),
        *("--train.agent_func_path", TEST_DIRECTORY / "agent.py"),
        *("--ckpt.path", output_directory / "steps"),
        *("--ckpt.output_dir", output_directory / "final"),
        *("--engine-options", json.dumps(ENGINE_OPTIONS)),
    ]
    # pytest's temporary paths are too long for Ray's Unix sockets.
    with tempfile.TemporaryDirectory() as ray_directory:
        environment = {
            "PYTHONPATH": os.pathsep.join(map(str, [ROOT, TEST_DIRECTORY / "stubs", *sys.path])),
            "CUDA_VISIBLE_DEVICES": gpu_ids,
            "DS_ACCELERATOR": "cpu",
            "HF_HUB_OFFLINE": "1",
            "HF_DATASETS_CACHE": str(output_directory / "datasets"),
            "RAY_TMPDIR": ray_directory,
            "RAY_worker_niceness": "0",  # the default priority starves workers on a busy machine
            "SAMPLES_FILE": str(samples_path),
            "FIRST_REPEATED_SAMPLE_INDEX": str(first_repeated_index),
        }
        with start_python(*command, **environment) as process:
            stdout, _ = process.communicate(timeout=1200)
    assert process.returncode == 0, stdout

    samples = [json.loads(line) for line in samples_path.read_text().splitlines()]
    assert len(samples) == 2 * BATCH_SIZE
    assert len({tuple(sample["token_ids"]) for sample in samples}) == len(samples)
    # The actors import the copy of the shim that Ray distributed.
    assert all(sample["vllm_path"].startswith(ray_directory) for sample in samples)
    return TrainingRun(
        stdout=stdout,
        samples=samples,
        initial_model=load_bf16_weights(checkpoint),
        updated_model=load_bf16_weights(output_directory / "steps" / "global_step1_hf"),
    )


def load_bf16_weights(checkpoint):
    """Return an fp32 model with weights rounded to bf16, as OpenRLHF holds them."""
    return AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.bfloat16).float()


@torch.no_grad()
def compute_logprob_errors(model, sample):
    """Return, for each response token, the absolute difference from the model's logprob."""
    token_ids = torch.tensor(sample["token_ids"])
    prompt_length = sample["prompt_length"]
    logits = model(token_ids[None]).logits[0, prompt_length - 1 : -1]
    logprobs = (logits / TEMPERATURE).log_softmax(-1)
    expected = logprobs.gather(1, token_ids[prompt_length:, None])[:, 0]
    return (expected - torch.tensor(sample["logprobs"])).abs()


def test_colocated_tensor_parallel_engine_gets_updates_over_ipc(tmp_path, capfd):
    arguments = """
        --train.colocate_all --vllm.enable_sleep --actor.num_gpus_per_node 2
        --vllm.num_engines 1 --vllm.tensor_parallel_size 2 --vllm.sync_with_ray
    """
    run = run_training(tmp_path, arguments, gpu_ids="5,3")
    assert sorted(run.samples[0]["gpu_ids"]) == [3, 5]
    first_step_samples = run.samples[:BATCH_SIZE]
    second_step_samples = run.samples[BATCH_SIZE:]
    for sample in first_step_samples:
        assert compute_logprob_errors(run.initial_model, sample).max() < BF16_TOLERANCE
    for sample in second_step_samples:
        assert compute_logprob_errors(run.updated_model, sample).max() < BF16_TOLERANCE
    stale_errors = [
        compute_logprob_errors(run.initial_model, sample) for sample in second_step_samples
    ]
    assert torch.cat(stale_errors).mean() > 2 * BF16_TOLERANCE

    # OpenRLHF's own measure: the mean of the negative log importance ratio.
    reported_kls = re.findall(r"Global step.*'vllm_kl': ([^,}]+)", run.stdout)
    assert len(reported_kls) == 2
    assert all(abs(float(kl)) < 0.01 for kl in reported_kls)
    log = run.stdout + capfd.readouterr().err
    for setting_name in ("enforce_eager", "enable_prefix_caching", "--vllm.sync_with_ray"):
        assert log.count(f"{setting_name}=True has no effect") == 1


def test_separate_engines_get_broadcast_updates_during_partial_rollouts(tmp_path):
    arguments = """
        --train.async_enable --train.partial_rollout_enable --actor.num_gpus_per_node 1
        --vllm.num_engines 2 --vllm.sync_backend gloo
    """
    run = run_training(tmp_path, arguments, gpu_ids="0,1,2", first_repeated_index=GROUP_SIZE)
    interrupted_samples = []
    for sample in run.samples:
        matches_initial = compute_logprob_errors(run.initial_model, sample) < BF16_TOLERANCE
        matches_updated = compute_logprob_errors(run.updated_model, sample) < BF16_TOLERANCE
        # The initial weights sample a prefix of the response, and the updated ones the rest.
        prefix_length = int(matches_initial.cumprod(0).sum())
        assert matches_updated[prefix_length:].all()
        assert matches_initial.all() or sample["sample_index"] >= GROUP_SIZE
        if not matches_initial.all() and not matches_updated.all():
            interrupted_samples.append(sample)
    assert interrupted_samples
