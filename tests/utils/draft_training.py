"""Helpers for tests of online draft training."""

from tests.utils.models import make_random_prompts
from tests.utils.stepping import get_core

# The draft model is trained for as long as generation takes.
CONTINUOUS_TRAINING_OPTIONS = {"speculative_algorithm": "auto", "speculative_training_share": 1}
EVALUATION_PROMPTS = make_random_prompts(3, 5, 9, 20, seed=1)


def get_trainer(engine):
    return get_core(engine).speculator.trainer


def get_network(engine):
    return get_core(engine).model_runner.drafter.trainable.network


def get_weight_store(engine):
    return get_core(engine).speculator.weight_store


def run_training_steps(engine, step_count):
    for _ in range(step_count):
        engine.train_draft(0)  # an interval always has at least one step


def copy_draft_weights(engine):
    """Return host copies of the device weights that the drafter reads."""
    device_tensors = get_weight_store(engine).device_tensors
    return {name: tensor.to("cpu", copy=True) for name, tensor in device_tensors.items()}


def release_and_reload(engine, model):
    engine.release_memory_occupation()
    engine.resume_memory_occupation()
    engine.update_weights_from_tensor(model)
