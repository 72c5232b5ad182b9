"""verl's unmodified trainer on the CPU. A run starts slowly, so each tests several features."""

import json
import string
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import pandas
import pytest
import torch
from safetensors.torch import load_file

from tests.utils.hybrid_models import make_tiny_hybrid_model
from tests.utils.models import MOE_CONFIGS, make_tiny_model, make_tiny_tokenizer, save_checkpoint
from tests.utils.processes import start_python
from tests.utils.vision_models import (
    encode_png,
    make_image,
    make_tiny_vision_model,
    save_vision_checkpoint,
    suppress_placeholders,
)

TEST_DIRECTORY = Path(__file__).parent
PROMPTS_PER_STEP = 4
GROUP_SIZE = 4
REWARDED_STEP_COUNT = 2  # later steps have zero reward

# Prefixes of verl's Hydra overrides.
ACTOR = "actor_rollout_ref.actor"
REFERENCE = "actor_rollout_ref.ref"
MODEL = "actor_rollout_ref.model"
ROLLOUT = "actor_rollout_ref.rollout"
ENGINE = f"+{ROLLOUT}.engine_kwargs.rollout_engine"
TEACHER = "distillation.teacher_models.teacher_model"
CORRECTION = "algorithm.rollout_correction"


def make_fsdp_settings(role):
    return {
        f"{role}.strategy": "fsdp2",
        f"{role}.use_torch_compile": False,
        f"{role}.fsdp_config.use_torch_compile": False,
        f"{role}.fsdp_config.dtype": "float32",
        f"+{role}.fsdp_config.mixed_precision.param_dtype": "fp32",
    }


CPU_SETTINGS = {
    "trainer.device": "cpu",
    "+ray_kwargs.ray_init.num_gpus": 3,
    "ray_kwargs.ray_init.num_cpus": 16,
    "+ray_kwargs.ray_init.object_store_memory": 200_000_000,
    "transfer_queue.backend.SimpleStorage.num_data_storage_units": 1,
    "reward.num_workers": 1,
    "data.dataloader_num_workers": 0,
    f"{ROLLOUT}.agent.num_workers": 1,
    f"{ROLLOUT}.dtype": "float32",
    f"+{MODEL}.override_config.attn_implementation": "sdpa",
    f"{MODEL}.use_remove_padding": False,
    f"{MODEL}.use_fused_kernels": False,
    **make_fsdp_settings(ACTOR),
    **make_fsdp_settings(REFERENCE),
}
GRPO_SETTINGS = {
    f"{ROLLOUT}.name": "rollout_engine",
    f"{ROLLOUT}.n": GROUP_SIZE,
    f"{ROLLOUT}.temperature": 0.8,
    f"{ROLLOUT}.top_p": 0.8,
    f"{ROLLOUT}.tensor_model_parallel_size": 1,
    "algorithm.adv_estimator": "grpo",
    "data.train_batch_size": PROMPTS_PER_STEP,
    "data.shuffle": False,
    "data.max_prompt_length": 48,
    "data.max_response_length": 24,
    "reward.custom_reward_function.path": TEST_DIRECTORY / "reward.py",
    f"{ACTOR}.ppo_mini_batch_size": PROMPTS_PER_STEP,
    f"{ACTOR}.use_dynamic_bsz": True,
    # Without momentum and weight decay, the weights stop changing once all rewards are zero.
    f"{ACTOR}.optim.lr": 1e-2,
    f"{ACTOR}.optim.betas": "[0.0,0.999]",
    f"{ACTOR}.optim.weight_decay": 0.0,
    # With coefficient 0, this loss only reports the distance from the initial weights' logprobs.
    f"{ACTOR}.use_kl_loss": True,
    f"{ACTOR}.kl_loss_type": "abs",
    f"{ACTOR}.kl_loss_coef": 0.0,
    "trainer.n_gpus_per_node": 2,
    "trainer.total_training_steps": 2,
    "trainer.val_before_train": False,
    "trainer.logger": "[file]",
}
LORA_SETTINGS = {f"{MODEL}.lora_rank": 8, f"{ACTOR}.optim.lr": 3e-2}
FIRST_RUN_SETTINGS = {
    # So large that an engine without this override would give clearly different logprobs.
    f"+{MODEL}.override_config.rms_norm_eps": 0.5,
    f"{ENGINE}.speculative_algorithm": "auto",
    f"{ENGINE}.speculative_num_steps": 2,
    f"{CORRECTION}.rollout_is": "sequence",
    "trainer.save_freq": 1,
}


@dataclass
class TrainingRun:
    """The outputs of one finished verl run."""

    output_directory: Path
    metrics_by_step: dict[int, dict]

    def read_response_groups(self, step):
        responses_by_prompt = defaultdict(list)
        rollout_path = self.output_directory / "rollouts" / f"{step}.jsonl"
        for sample in read_json_lines(rollout_path):
            responses_by_prompt[sample["input"]].append(sample["output"])
        return list(responses_by_prompt.values())

    def read_draft_weights(self, step):
        actor_directory = self.output_directory / "checkpoints" / f"global_step_{step}" / "actor"
        return load_file(actor_directory / "draft_head" / "model.safetensors")

    def assert_weights_changed(self, step):
        """Otherwise an engine with stale weights would match the trainer too."""
        assert self.metrics_by_step[step]["actor/kl_loss"] > 0.3

    def assert_logprobs_match_trainer(self, step, tolerance=1e-4):
        assert self.metrics_by_step[step]["training/rollout_probs_diff_max"] < tolerance
        self.assert_weights_changed(step)

    def assert_samples_differ(self, step):
        groups = self.read_response_groups(step)
        assert [len(group) for group in groups] == [GROUP_SIZE] * PROMPTS_PER_STEP
        # Two responses of a group may both be empty.
        assert all(len(set(group)) >= GROUP_SIZE - 1 for group in groups)


def read_json_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def write_dataset(path, has_images):
    rows = []
    for index in range(PROMPTS_PER_STEP * 10):
        is_rewarded = index < PROMPTS_PER_STEP * REWARDED_STEP_COUNT
        rows.append(
            {
                "data_source": "letters",
                "prompt": [{"role": "user", "content": f"Say {index}"}],
                "reward_model": {"ground_truth": string.ascii_letters if is_rewarded else ""},
                "extra_info": {"index": index},
            }
        )
        if has_images:
            rows[-1]["prompt"][0]["content"] += "<image>"
            # verl cannot index the M-RoPE positions of a batch whose lengths are all equal.
            image = make_image(index, width=24 + 8 * (index % PROMPTS_PER_STEP))
            rows[-1]["images"] = [{"bytes": encode_png(image)}]
    pandas.DataFrame(rows).to_parquet(path)


def run_training(checkpoint, output_directory, settings, has_images=False):
    dataset_path = output_directory / "prompts.parquet"
    metrics_path = output_directory / "metrics.jsonl"
    write_dataset(dataset_path, has_images)
    path_settings = {
        f"{MODEL}.path": checkpoint,
        "data.train_files": dataset_path,
        "data.val_files": dataset_path,
        "trainer.default_local_dir": output_directory / "checkpoints",
        "trainer.rollout_data_dir": output_directory / "rollouts",
        "hydra.run.dir": output_directory / "hydra",
    }
    all_settings = CPU_SETTINGS | GRPO_SETTINGS | path_settings | settings
    overrides = [f"{key}={value}" for key, value in all_settings.items()]
    environment = {
        "VERL_FILE_LOGGER_PATH": str(metrics_path),
        "HF_DATASETS_CACHE": str(output_directory / "cache"),
    }
    with start_python("-m", "tests.trainers.verl.train", *overrides, **environment) as process:
        output, _ = process.communicate(timeout=1200)
    print(output)
    assert process.returncode == 0
    metrics_by_step = {record["step"]: record["data"] for record in read_json_lines(metrics_path)}
    return TrainingRun(output_directory=output_directory, metrics_by_step=metrics_by_step)


def make_qwen_tokenizer():
    tokenizer = make_tiny_tokenizer()
    tokenizer.add_tokens(["<|im_end|>"])  # verl requires this token for Qwen models
    return tokenizer


@pytest.fixture(scope="module")
def hybrid_checkpoint(tmp_path_factory):
    tokenizer = make_qwen_tokenizer()
    model = make_tiny_hybrid_model(vocab_size=len(tokenizer))
    return save_checkpoint(model, tmp_path_factory.mktemp("hybrid"), tokenizer)


@pytest.fixture(scope="module")
def first_run(hybrid_checkpoint, tmp_path_factory):
    return run_training(hybrid_checkpoint, tmp_path_factory.mktemp("run"), FIRST_RUN_SETTINGS)


def test_two_replicas_of_a_hybrid_use_the_updated_weights_and_override_config(first_run):
    assert list(first_run.metrics_by_step) == [1, 2]
    first_run.assert_logprobs_match_trainer(step=2)
    first_run.assert_samples_differ(step=2)


def test_sequence_importance_ratio_is_one_under_top_p(first_run):
    for metrics in first_run.metrics_by_step.values():
        assert metrics["rollout_corr/rollout_is_min"] > 0.99
        assert metrics["rollout_corr/rollout_is_max"] < 1.01


def test_resumed_run_loads_the_draft_model_and_queries_a_teacher(hybrid_checkpoint, first_run):
    # A newly initialized draft model would depend on the seed, and a loaded one is not trained.
    resume_settings = {
        "trainer.total_training_steps": 3,
        f"{ROLLOUT}.seed": 7,
        f"{ENGINE}.speculative_training_share": 0,
    }
    teacher_settings = {
        "distillation.enabled": True,
        "distillation.nnodes": 1,
        "distillation.n_gpus_per_node": 1,
        "distillation.distillation_loss.loss_mode": "k3",
        f"{TEACHER}.model_path": hybrid_checkpoint,
        f"{TEACHER}.inference.tensor_model_parallel_size": 1,
    }
    settings = FIRST_RUN_SETTINGS | resume_settings | teacher_settings
    run = run_training(hybrid_checkpoint, first_run.output_directory, settings)
    assert list(run.metrics_by_step) == [3]
    run.assert_logprobs_match_trainer(step=3)
    assert torch.equal(
        run.read_draft_weights(step=3)["fc.weight"], run.read_draft_weights(step=2)["fc.weight"]
    )
    assert run.metrics_by_step[3]["actor/distillation/loss"] > 0


def test_colocate_async_trains_with_tensor_parallelism_tools_and_lora(checkpoint, tmp_path):
    # Samples are up to two steps old, so they match only after the weights have stopped changing.
    settings = {
        "trainer.v1.trainer_mode": "colocate_async",
        "trainer.total_training_steps": 5,
        f"{ROLLOUT}.tensor_model_parallel_size": 2,
        f"{ROLLOUT}.multi_turn.function_tool_path": TEST_DIRECTORY / "tools.py",
        f"{ROLLOUT}.agent.default_agent_loop": "tool_agent",
        f"{ROLLOUT}.multi_turn.format": "always",
        f"{ROLLOUT}.multi_turn.max_assistant_turns": 2,
        "data.max_response_length": 160,
    }
    run = run_training(checkpoint, tmp_path, LORA_SETTINGS | settings)
    run.assert_logprobs_match_trainer(step=5)
    run.assert_samples_differ(step=5)
    groups = run.read_response_groups(step=5)
    assert any("pong" in response for group in groups for response in group)
    assert run.metrics_by_step[5]["training/num_turns/max"] == 4


def test_full_determinism_with_merged_lora_gives_distinct_samples(checkpoint, tmp_path):
    settings = {
        f"{ROLLOUT}.full_determinism": True,
        f"{MODEL}.lora.merge": True,
        "trainer.n_gpus_per_node": 1,
    }
    run = run_training(checkpoint, tmp_path, LORA_SETTINGS | settings)
    run.assert_logprobs_match_trainer(step=2, tolerance=0.06)  # verl sends merged weights in bf16
    run.assert_samples_differ(step=1)
    run.assert_samples_differ(step=2)


def test_score_centering_with_all_linear_lora_on_moe_has_importance_ratio_one(tmp_path):
    tokenizer = make_qwen_tokenizer()
    model = make_tiny_model("qwen3_moe", vocab_size=len(tokenizer), **MOE_CONFIGS["qwen3_moe"])
    checkpoint = save_checkpoint(model, tmp_path / "model", tokenizer)
    settings = {
        "trainer.n_gpus_per_node": 1,
        f"{ROLLOUT}.topk_log_probs": 64,  # more than top_p keeps
        f"{ACTOR}.policy_loss.loss_mode": "bypass_mode",
    }
    correction_settings = {
        "bypass_mode": True,
        "loss_type": "reinforce",
        "rollout_is": "token",
        "rollout_is_threshold": 2.0,
        "score_centering": True,
    }
    for key, value in correction_settings.items():
        settings[f"++{CORRECTION}.{key}"] = value
        settings[f"++{ACTOR}.policy_loss.rollout_correction.{key}"] = value
    run = run_training(checkpoint, tmp_path, LORA_SETTINGS | settings)
    run.assert_weights_changed(step=2)
    for metrics in run.metrics_by_step.values():
        assert metrics["actor/rollout_corr/rollout_is_min"] > 0.99
        assert metrics["actor/rollout_corr/rollout_is_max"] < 1.01


def test_vision_model_trains_on_images(tmp_path):
    model = suppress_placeholders(make_tiny_vision_model("qwen3_vl"))
    checkpoint = save_vision_checkpoint(model, tmp_path / "model")
    settings = {
        "trainer.n_gpus_per_node": 1,
        "data.max_prompt_length": 96,
        # This model favors one token in any context, and one update makes top_p keep only that.
        f"{ROLLOUT}.temperature": 1.2,
        f"{ROLLOUT}.top_p": 1.0,
    }
    run = run_training(checkpoint, tmp_path, settings, has_images=True)
    run.assert_logprobs_match_trainer(step=2)
    run.assert_samples_differ(step=2)
