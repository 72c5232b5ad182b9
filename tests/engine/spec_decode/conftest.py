from types import SimpleNamespace

import pytest

from rollout import Engine
from rollout.engine.spec_decode.training import model, session, sizes, trainer
from rollout.engine.spec_decode.training.feature_buffer import FeatureBuffer
from tests.utils.draft_models import (
    CHAIN_OPTIONS,
    DRAFT_NOISE_SCALES,
    MANUAL_TRAINING_OPTIONS,
    generate_seeded,
    make_draft_options,
    make_predictable_model,
    write_draft_checkpoint,
)
from tests.utils.draft_training import (
    EVALUATION_PROMPTS,
    get_network,
    get_trainer,
    run_training_steps,
)
from tests.utils.models import (
    SMALL_ENGINE_OPTIONS,
    make_random_prompts,
    make_tiny_tokenizer,
    save_checkpoint,
)


@pytest.fixture(scope="session")
def target_model():
    return make_predictable_model()


@pytest.fixture(scope="session")
def target_path(target_model, tmp_path_factory):
    return save_checkpoint(target_model, tmp_path_factory.mktemp("target"), make_tiny_tokenizer())


@pytest.fixture(scope="session")
def draft_paths(target_model, tmp_path_factory):
    """Draft checkpoints for `target_model`, by quality: "good", "poor" and "random"."""
    return {
        quality: write_draft_checkpoint(tmp_path_factory.mktemp(quality), target_model, noise_scale)
        for quality, noise_scale in DRAFT_NOISE_SCALES.items()
    }


@pytest.fixture(scope="session")
def trained_draft(target_path, tmp_path_factory):
    """A draft checkpoint trained from scratch, with seeded results from before and after."""
    path = tmp_path_factory.mktemp("trained")
    options = SMALL_ENGINE_OPTIONS | MANUAL_TRAINING_OPTIONS | CHAIN_OPTIONS
    with Engine(target_path, **options | {"chunked_prefill_size": 256}) as engine:
        results_before = generate_seeded(engine, EVALUATION_PROMPTS)
        generate_seeded(engine, make_random_prompts(*[2] * 32), max_new_tokens=28)
        run_training_steps(engine, 30)
        engine.flush_cache()
        engine.save_draft(path)
        results_after = generate_seeded(engine, EVALUATION_PROMPTS)
    return SimpleNamespace(path=path, results_before=results_before, results_after=results_after)


@pytest.fixture
def training_engine(make_engine, target_path, trained_draft):
    """An engine that starts from `trained_draft` and has samples in its replay buffer."""
    options = make_draft_options(trained_draft.path) | MANUAL_TRAINING_OPTIONS | CHAIN_OPTIONS
    engine = make_engine(target_path, **options)
    generate_seeded(engine, EVALUATION_PROMPTS)
    return engine


@pytest.fixture
def fake_clock(monkeypatch):
    """Replaces the trainer's clock with one that advances by 10 ms per training step."""
    clock = SimpleNamespace(seconds=0.0)
    sample_batch = FeatureBuffer.sample_batch

    def advance_clock_and_sample(*args):
        clock.seconds += 0.01
        sample_batch(*args)

    monkeypatch.setattr(FeatureBuffer, "sample_batch", advance_clock_and_sample)
    for module in (trainer, session):
        monkeypatch.setattr(module, "time", SimpleNamespace(perf_counter=lambda: clock.seconds))
    return clock


@pytest.fixture
def fast_training(monkeypatch):
    """Makes a loaded draft model learn in a few small steps, as one from scratch does."""
    monkeypatch.setattr(sizes, "CPU_BATCH_TOKEN_COUNT", 128)
    monkeypatch.setattr(model, "BASE_LEARNING_RATE", 0.2)


@pytest.fixture
def compute_training_logits(monkeypatch):
    """Returns a function that runs a training step's forward pass, but does not update weights.

    It returns the logits by (position of the newest verified token, depth), for the predictions
    whose parents are in the same window. On all ranks but the first, there are none.
    """
    monkeypatch.setattr(sizes, "CPU_BATCH_TOKEN_COUNT", 64)
    arguments_by_model = {}

    def record_arguments(self, batch, target_lm_head, draft_lm_head):
        arguments_by_model[self] = (batch, draft_lm_head)

    def compute_training_logits(engine):
        run_training_steps(engine, 1)
        trainable_model = get_trainer(engine).model
        if trainable_model is None:
            return {}
        batch, lm_head = arguments_by_model[trainable_model]
        passes = get_network(engine).compute_passes(batch, trainable_model.get_ema_weights())
        positions = batch.positions.tolist()
        logits = {}
        for depth, (hidden_states, token_indices) in enumerate(passes):
            indices = range(len(positions))[token_indices]
            for index, hidden_state in zip(indices, hidden_states, strict=True):
                if index - depth >= batch.window_starts[index]:
                    logits[positions[index - depth], depth] = lm_head @ hidden_state
        return logits

    monkeypatch.setattr(model.TrainableDraftModel, "train_step", record_arguments)
    return compute_training_logits
