"""Updates of `draft.` weights, and speculation under tensor parallelism."""

from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file

from rollout import Engine
from tests.utils import weight_transports
from tests.utils.draft_models import (
    MANUAL_TRAINING_OPTIONS,
    SAMPLING_VARIANTS,
    TREE_OPTIONS,
    assert_same_samples,
    assert_same_samples_and_verify_counts,
    assert_same_tensors,
    compute_acceptance_length,
    generate_seeded,
    get_meta_info,
    get_verify_counts,
    make_draft_options,
)
from tests.utils.models import LM_HEAD, NORM, SMALL_ENGINE_OPTIONS, make_random_prompts
from tests.utils.processes import start_python

PROMPTS = make_random_prompts(3, 9)
FC_WEIGHT = "draft.fc.weight"


@pytest.fixture(scope="module", params=[1, 2], ids=["local", "workers"])
def tp_size(request):
    return request.param


@pytest.fixture(scope="module")
def shared_engine(target_path, draft_paths, tp_size):
    """Its KV cache is small enough to cause preemption, and its buckets split the weights."""
    options = (
        SMALL_ENGINE_OPTIONS
        | make_draft_options(draft_paths["good"])
        | TREE_OPTIONS
        | MANUAL_TRAINING_OPTIONS
        | {"page_size": 4, "max_total_tokens": 160, "weight_bucket_bytes": 50_000}
    )
    with Engine(target_path, tp_size=tp_size, **options) as engine:
        yield engine


@pytest.fixture
def speculative_engine(shared_engine, draft_paths):
    shared_engine.update_weights_from_disk(draft_paths["good"])
    return shared_engine


def load_draft_tensors(path):
    tensors = load_file(f"{path}/model.safetensors")
    return {f"draft.{name}": tensor for name, tensor in tensors.items()}


def read_engine_tensors(engine, names):
    return {name: torch.tensor(engine.get_weights_by_name(name, 1000)) for name in names}


def send_state_dict(engine, draft_model, tp_size, directory):
    engine.update_weights_from_tensor(draft_model.state_dict())


def send_checkpoint_path(engine, draft_model, tp_size, directory):
    engine.update_weights_from_disk(draft_model.path)


TRANSPORTS = [
    send_state_dict,
    send_checkpoint_path,
    weight_transports.send_in_many_calls,
    weight_transports.send_serialized,
    weight_transports.send_by_buffer,
    weight_transports.send_by_broadcast,
]


@pytest.mark.slow
def test_samples_and_acceptance_match_single_rank_also_under_preemption(
    make_engine, target_path, draft_paths, speculative_engine
):
    reference_engine = make_engine(
        target_path, **make_draft_options(draft_paths["good"]), **TREE_OPTIONS
    )
    for prompts, params, max_new_tokens in (
        (make_random_prompts(1, 2, 5, 16, 17, 33, 9), SAMPLING_VARIANTS, 10),
        (PROMPTS, None, 90),
    ):
        results, expected = (
            generate_seeded(engine, prompts, params, max_new_tokens=max_new_tokens)
            for engine in (speculative_engine, reference_engine)
        )
        assert_same_samples_and_verify_counts(results, expected)
        assert compute_acceptance_length(results) > 1.5
    assert any(get_meta_info(results, "num_retractions"))


@pytest.mark.parametrize("send_weights", TRANSPORTS, ids=lambda function: function.__name__)
@pytest.mark.slow
def test_draft_update_changes_only_draft_weights(
    speculative_engine, tp_size, draft_paths, send_weights, tmp_path
):
    engine = speculative_engine
    results_before = generate_seeded(engine, PROMPTS)
    target_checksums = engine.weight_checksums()
    weight_version = engine.weight_version
    tensors = load_draft_tensors(draft_paths["random"])
    # Each transport runs with the KV cache released at one `tp_size`, and resident at the other.
    if TRANSPORTS.index(send_weights) % 2 == tp_size % 2:
        engine.release_memory_occupation(["kv_cache"])
    draft_model = SimpleNamespace(state_dict=lambda: tensors, path=draft_paths["random"])
    send_weights(engine, draft_model, tp_size, tmp_path)
    engine.resume_memory_occupation()

    results = generate_seeded(engine, PROMPTS)
    assert_same_samples(results, results_before)
    assert compute_acceptance_length(results) < 0.7 * compute_acceptance_length(results_before)
    assert_same_tensors(read_engine_tensors(engine, tensors), tensors)
    assert engine.weight_checksums() == target_checksums
    assert engine.weight_version == weight_version


def test_release_and_target_update_keep_draft_weights(
    speculative_engine, target_model, draft_paths
):
    engine = speculative_engine
    expected_counts = get_verify_counts(generate_seeded(engine, PROMPTS))
    engine.release_memory_occupation()
    engine.resume_memory_occupation()
    engine.update_weights_from_tensor(target_model)
    assert get_verify_counts(generate_seeded(engine, PROMPTS)) == expected_counts

    target_weights = target_model.state_dict()
    engine.update_weights_from_tensor({name: -target_weights[name] for name in (LM_HEAD, NORM)})
    generate_seeded(engine, PROMPTS, max_new_tokens=1)
    expected_tensors = load_draft_tensors(draft_paths["good"])
    assert_same_tensors(read_engine_tensors(engine, expected_tensors), expected_tensors)
    engine.update_weights_from_tensor(target_model)


def test_training_continues_from_updated_weights(speculative_engine, draft_paths, tmp_path):
    generate_seeded(speculative_engine, PROMPTS)
    speculative_engine.train_draft(0)
    speculative_engine.update_weights_from_disk(draft_paths["random"])
    speculative_engine.train_draft(0)
    speculative_engine.save_draft(tmp_path)
    trained_weight = load_draft_tensors(tmp_path)[FC_WEIGHT]
    updated_weight = load_draft_tensors(draft_paths["random"])[FC_WEIGHT]
    assert 0 < (trained_weight - updated_weight).abs().max() < 2e-3


def test_invalid_draft_tensor_raises_and_changes_nothing(speculative_engine, draft_paths, engine):
    expected_counts = get_verify_counts(generate_seeded(speculative_engine, PROMPTS))
    fc_weight = load_draft_tensors(draft_paths["good"])[FC_WEIGHT]
    for tensors, message in (
        ({FC_WEIGHT: -fc_weight, "draft.other.weight": fc_weight}, "draft.other.weight"),
        ({FC_WEIGHT: fc_weight[:1]}, "shape"),
        ({FC_WEIGHT: fc_weight.long()}, "int64"),
        ({"draft.d2t": torch.full((128,), -1)}, "outside"),
    ):
        with pytest.raises(ValueError, match=message):
            speculative_engine.update_weights_from_tensor(tensors)
    assert get_verify_counts(generate_seeded(speculative_engine, PROMPTS)) == expected_counts
    with pytest.raises(ValueError, match="speculative_algorithm"):
        engine.update_weights_from_tensor({FC_WEIGHT: fc_weight})


@pytest.mark.slow
def test_trainer_placement_drafts_and_trains_on_two_ranks(target_path, draft_paths, tmp_path):
    torchrun_arguments = [
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc-per-node=2",
    ]
    program = ["-m", "tests.programs.drafting_trainer", target_path, draft_paths["good"], tmp_path]
    with start_python(*torchrun_arguments, *program, CUDA_VISIBLE_DEVICES="") as launcher:
        launcher.communicate(timeout=400)
    assert launcher.returncode == 0
