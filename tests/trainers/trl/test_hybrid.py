"""TRL trains a model with Gated DeltaNet layers."""

from trl import GRPOConfig

from rollout.trainers.trl import attach
from tests.trainers.trl.training import (
    ENGINE_OPTIONS,
    GROUP_SIZE,
    TRAINING_SETTINGS,
    RecordingGRPOTrainer,
    assert_rollouts_match_trainer,
    compute_uppercase_fraction,
    make_dataset,
)
from tests.utils.hybrid_models import make_tiny_hybrid_model
from tests.utils.models import make_tiny_tokenizer


def test_grpo_samples_from_the_updated_weights_of_a_hybrid_model(tmp_path):
    tokenizer = make_tiny_tokenizer()
    trainer = RecordingGRPOTrainer(
        make_tiny_hybrid_model(vocab_size=len(tokenizer)).requires_grad_(True),
        compute_uppercase_fraction,
        GRPOConfig(str(tmp_path), num_generations=GROUP_SIZE, **TRAINING_SETTINGS),
        make_dataset(),
        processing_class=tokenizer,
    )
    with attach(trainer, **ENGINE_OPTIONS):
        trainer.train()
    assert_rollouts_match_trainer(trainer)
