"""TRL's GRPO trainer on vision-language models."""

import pytest
from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer

from rollout.trainers.trl import attach
from tests.trainers.trl.training import (
    ENGINE_OPTIONS,
    GROUP_SIZE,
    STEP_COUNT,
    TRAINING_SETTINGS,
    compute_uppercase_fraction,
)
from tests.utils.vision_models import (
    make_image,
    make_tiny_processor,
    make_tiny_vision_model,
    suppress_placeholders,
)


@pytest.mark.parametrize("model_type", ["idefics3", "qwen3_vl"])
def test_grpo_with_images_samples_from_the_updated_weights(model_type, tmp_path):
    model = suppress_placeholders(make_tiny_vision_model(model_type)).requires_grad_(True)
    initial_weights = {name: weight.clone() for name, weight in model.state_dict().items()}
    prompt = [{"role": "user", "content": "What is this?"}]
    dataset = Dataset.from_list(
        [{"prompt": prompt, "image": make_image(seed)} for seed in range(4)]
    )
    trainer = GRPOTrainer(
        model,
        compute_uppercase_fraction,
        GRPOConfig(str(tmp_path), num_generations=GROUP_SIZE, **TRAINING_SETTINGS),
        dataset,
        processing_class=make_tiny_processor(model_type),
    )
    with attach(trainer, **ENGINE_OPTIONS):
        trainer.train()
    for metrics in trainer.state.log_history[:STEP_COUNT]:
        assert metrics["sampling/sampling_logp_difference/max"] < 1e-3
    patch_name = next(name for name in initial_weights if "patch_embed" in name)
    assert (model.state_dict()[patch_name] - initial_weights[patch_name]).abs().mean() > 1e-3
