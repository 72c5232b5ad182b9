"""TRL's trainers with the engine attached."""

import copy
import logging

import pytest
import torch
import trl
from peft import LoraConfig
from trl import DistillationConfig, DistillationTrainer, RLOOConfig, RLOOTrainer

from rollout.trainers import trl as trl_adapter
from rollout.trainers.support import TrainerChangedError, TrainerCompatibility
from rollout.trainers.trl import attach
from tests.trainers.trl.training import (
    ENGINE_OPTIONS,
    GROUP_SIZE,
    STEP_COUNT,
    TRAINING_SETTINGS,
    assert_rollouts_match_trainer,
    compute_uppercase_fraction,
    make_dataset,
    make_grpo_trainer,
    make_model,
    make_tool_trainer,
)
from tests.utils.models import EOS, make_tiny_tokenizer
from tests.utils.processes import start_python


@pytest.fixture(autouse=True)
def _reset_warnings(monkeypatch):
    """Each warning is logged once per `TrainerCompatibility`, so each test gets a new one."""
    compatibility = TrainerCompatibility("TRL", trl_adapter.TRL.tested_version)
    monkeypatch.setattr(trl_adapter, "TRL", compatibility)


@pytest.mark.parametrize("use_lora", [False, True])
def test_grpo_samples_from_the_updated_weights_and_releases_memory(tmp_path, use_lora):
    lora_config = LoraConfig(r=8, lora_alpha=32, target_modules="all-linear")
    trainer = make_grpo_trainer(tmp_path, {"peft_config": lora_config} if use_lora else None)
    with attach(trainer, **ENGINE_OPTIONS) as engine:
        trainer.train()
        with pytest.raises(RuntimeError, match="released"):
            engine.rollout([[1]])
    assert_rollouts_match_trainer(trainer)
    for metrics in trainer.state.log_history[:STEP_COUNT]:
        assert metrics["engine/switch_seconds"] > 0
        assert metrics["engine/rollout_seconds"] > 0


@pytest.mark.parametrize(
    ("settings", "has_sampling_mask"),
    [
        ({"top_p": 0.8}, True),
        ({"top_k": 5}, True),
        ({"min_p": 0.2}, True),
        ({"generation_kwargs": {"top_p": 0.8}}, True),
        ({"generation_kwargs": {"min_tokens": 16}}, False),
        ({"vllm_structured_outputs_regex": "[a-z ]{4,}"}, False),
        ({"top_k": 20, "generation_kwargs": {"min_tokens": 16}}, True),
    ],
    ids=str,
)
def test_importance_ratio_is_one_when_sampling_excludes_tokens(
    tmp_path, settings, has_sampling_mask
):
    trainer = make_grpo_trainer(tmp_path, **settings)
    with attach(trainer, **ENGINE_OPTIONS):
        trainer.train()
    assert_rollouts_match_trainer(trainer)
    assert all(("sampling_mask" in batch) == has_sampling_mask for batch in trainer.batches)


def test_sampling_mask_has_the_top_k_token_ids(tmp_path):
    trainer = make_grpo_trainer(tmp_path, top_k=3)
    prompt = [1, 2, 3]
    with attach(trainer, **ENGINE_OPTIONS) as engine, engine.awake(trainer.model):
        _, [completion], _, _, [sampling_mask] = trainer.vllm_generation.generate([prompt], None, 1)
    logits = trainer.initial_model(torch.tensor([prompt + completion])).logits[0]
    expected_ids = logits[len(prompt) - 1 : -1].topk(3).indices.sort().values
    assert [sorted(token_ids) for token_ids in sampling_mask] == expected_ids.tolist()


def test_rollout_func_gets_logprobs_that_need_no_sampling_mask(tmp_path):
    def generate_rollouts(prompts, trainer):
        prompt_ids = trainer.processing_class.apply_chat_template(
            prompts, add_generation_prompt=True, return_dict=False
        )
        _, completion_ids, logprobs, _, _ = trainer.vllm_generation.generate(prompt_ids, None, 1)
        return {
            "prompt_ids": prompt_ids,
            "completion_ids": completion_ids,
            "logprobs": [[top[0] for top in sequence] for sequence in logprobs],
        }

    trainer = make_grpo_trainer(tmp_path, {"rollout_func": generate_rollouts}, top_p=0.8)
    with attach(trainer, **ENGINE_OPTIONS):
        trainer.train()
    assert_rollouts_match_trainer(trainer)


def test_tool_turns_of_a_batch_share_one_weight_update(tmp_path):
    trainer = make_tool_trainer(tmp_path, top_p=0.8)
    with attach(trainer, **ENGINE_OPTIONS, weight_version="0") as engine:
        trainer.train()
        assert engine.weight_version == str(STEP_COUNT)
    assert_rollouts_match_trainer(trainer)
    assert any((batch["completion_mask"] > batch["tool_mask"]).any() for batch in trainer.batches)


def test_two_ranks_train_as_replicas_and_with_tensor_parallelism(tmp_path):
    torchrun = "-m torch.distributed.run --standalone --local-addr=127.0.0.1 --nproc-per-node=2"
    with start_python(*torchrun.split(), "-m", "tests.trainers.trl.train_rank", tmp_path) as ranks:
        output, _ = ranks.communicate(timeout=600)
    assert ranks.returncode == 0, output


def make_rloo_trainer(output_directory, model, tokenizer):
    config = RLOOConfig(
        str(output_directory), num_generations=GROUP_SIZE, beta=0.0, top_k=3, **TRAINING_SETTINGS
    )
    return RLOOTrainer(
        model, compute_uppercase_fraction, config, make_dataset(), processing_class=tokenizer
    )


def make_distillation_trainer(output_directory, model, tokenizer):
    config = DistillationConfig(str(output_directory), top_k=3, **TRAINING_SETTINGS)
    teacher = make_model(tokenizer, seed=1)
    return DistillationTrainer(model, teacher, config, make_dataset(), processing_class=tokenizer)


def is_within_top_k(model, prompt, completion, top_k):
    logits = model(torch.tensor([prompt + completion])).logits[0, len(prompt) - 1 : -1]
    sampled_logits = logits[range(len(completion)), completion]
    return bool((sampled_logits >= logits.topk(top_k).values[:, -1] - 1e-4).all())


@pytest.mark.parametrize("make_trainer", [make_rloo_trainer, make_distillation_trainer])
def test_rloo_and_distillation_sample_from_the_updated_weights(tmp_path, make_trainer, monkeypatch):
    tokenizer = make_tiny_tokenizer()
    model = make_model(tokenizer)
    initial_model = copy.deepcopy(model)
    trainer = make_trainer(tmp_path, model, tokenizer)
    matches_current_model = []
    matches_initial_model = []

    with attach(trainer, **ENGINE_OPTIONS):
        original_generate = trainer.vllm_generation.generate

        def generate_and_compare(**kwargs):
            output = original_generate(**kwargs)
            samples = list(zip(output.prompt_ids, output.completion_ids, strict=True))
            matches_current_model.append(
                all(is_within_top_k(model, *sample, top_k=3) for sample in samples)
            )
            matches_initial_model.append(
                all(is_within_top_k(initial_model, *sample, top_k=3) for sample in samples)
            )
            return output

        monkeypatch.setattr(trainer.vllm_generation, "generate", generate_and_compare)
        trainer.train()
    assert matches_current_model == [True, True]
    assert matches_initial_model == [True, False]


def test_generation_kwargs_and_all_eos_token_ids_take_effect(tmp_path):
    generation_kwargs = {"min_tokens": 3, "logit_bias": {0: 60, 5: 30}}
    trainer = make_grpo_trainer(tmp_path, top_k=2, generation_kwargs=generation_kwargs)
    with attach(trainer, **ENGINE_OPTIONS) as engine, engine.awake(trainer.model):
        output = trainer.vllm_generation.generate([[1, 2]], None, 1)
    assert trainer.eos_token_ids == [EOS, 0]
    assert output.completion_ids == [[5, 5, 5, 0]]
    assert output.logprobs == [[[pytest.approx(0, abs=1e-4)]] * 4]


def test_prompt_that_fills_the_context_raises(tmp_path):
    trainer = make_grpo_trainer(tmp_path, vllm_max_model_length=16)
    with attach(trainer, **ENGINE_OPTIONS) as engine, engine.awake(trainer.model):
        backend = trainer.vllm_generation
        assert backend.llm.llm_engine.model_config.max_model_len == 16
        with pytest.raises(ValueError, match="vllm_max_model_length"):
            backend.generate([[1] * 16], None, 1)


@pytest.mark.parametrize(
    ("settings", "setting_name"),
    [
        ({"repetition_penalty": 1.1}, "repetition_penalty"),
        (
            {"vllm_structured_outputs_regex": "a+", "generation_kwargs": {"presence_penalty": 0.1}},
            "structured_outputs",
        ),
        ({"vllm_mode": "server"}, "vllm_mode"),
        ({"generation_kwargs": {"seed": 1}}, "seed"),
        ({"generation_kwargs": {"bad_words": ["a"]}}, "bad_words"),
        ({"top_p": 0}, "top_p"),
        ({"loss_type": "vespo"}, "vllm_importance_sampling_mode"),
    ],
)
def test_unsupported_setting_raises_with_its_name(tmp_path, settings, setting_name):
    trainer = make_grpo_trainer(tmp_path, **settings)
    with pytest.raises(ValueError, match=setting_name):
        attach(trainer, **ENGINE_OPTIONS)
    assert not trainer.use_vllm


def test_tensor_parallel_trainer_is_unsupported(tmp_path):
    trainer = make_grpo_trainer(tmp_path)
    trainer._tp_size = 2
    with pytest.raises(ValueError, match=r"parallelism_config\.tp_size=2"):
        attach(trainer, **ENGINE_OPTIONS)


def test_other_trainer_class_raises_with_the_supported_ones():
    with pytest.raises(ValueError, match="GRPOTrainer, RLOOTrainer, DistillationTrainer, not str"):
        attach("trainer")


def test_ignored_setting_is_logged_once(tmp_path, caplog):
    with caplog.at_level(logging.WARNING, "rollout"):
        for _ in range(2):
            trainer = make_grpo_trainer(tmp_path, vllm_model_impl="transformers")
            attach(trainer, **ENGINE_OPTIONS).shutdown()
    assert caplog.text.count("vllm_model_impl='transformers' has no effect") == 1


def test_missing_private_attribute_raises_with_the_tested_version(tmp_path):
    trainer = make_grpo_trainer(tmp_path)
    del trainer._metrics
    with pytest.raises(TrainerChangedError, match=r"_metrics.*TRL 1\.21\.1"):
        attach(trainer, **ENGINE_OPTIONS)


def test_installed_version_is_the_tested_one():
    assert trl.__version__ == trl_adapter.TRL.tested_version


def test_older_version_raises_with_the_required_one(tmp_path, monkeypatch):
    trainer = make_grpo_trainer(tmp_path)
    monkeypatch.setattr(trl, "__version__", "1.16.0")
    with pytest.raises(TrainerChangedError, match=r"needs TRL 1\.21\.1 or later, but 1\.16\.0"):
        attach(trainer, **ENGINE_OPTIONS)


def test_newer_version_logs_one_warning(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(trl, "__version__", "1.100.0")
    for _ in range(2):
        attach(make_grpo_trainer(tmp_path), **ENGINE_OPTIONS).shutdown()
    assert caplog.text.count("tested with TRL 1.21.1, but the newer 1.100.0") == 1
