"""Seeded outputs, draft models and partial groups that earlier releases stored."""

import json
import pickle

import pytest
from safetensors.torch import load_file

from rollout import Engine
from tests.utils.assertions import assert_close
from tests.utils.stored_data import (
    BASE_OPTIONS,
    DATA_DIRECTORY,
    describe_batch,
    run_recorded_case,
    save_recorded_model,
)

CASE_LINES = (DATA_DIRECTORY / "seeded-outputs-0.2.0.jsonl").read_text().splitlines()
CASES = [json.loads(line) for line in CASE_LINES]
TOLERANCE = 1e-5


def assert_same_outputs(actual, expected):
    for field in ("token_ids", "finish_reasons"):
        assert actual[field] == expected[field]
    # The stored counts are those of static trees, which the engine's trees must at least match.
    assert actual["accepted_drafts"] >= expected["accepted_drafts"]
    for logprobs, expected_logprobs in zip(actual["logprobs"], expected["logprobs"], strict=True):
        assert_close(logprobs, expected_logprobs, TOLERANCE)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_seeded_outputs_are_reproduced(case, tmp_path):
    assert_same_outputs(run_recorded_case(case, tmp_path), case["expected"])


@pytest.mark.parametrize("release", ["0.1.0", "0.2.0"])
def test_stored_draft_model_loads_every_tensor(release, tmp_path):
    draft_directory = DATA_DIRECTORY / f"draft-model-{release}"
    with Engine(
        save_recorded_model(tmp_path),
        **BASE_OPTIONS,
        speculative_algorithm="auto",
        speculative_draft_model_path=draft_directory,
    ) as engine:
        engine.save_draft(tmp_path / "saved")
    expected = load_file(draft_directory / "model.safetensors")
    actual = load_file(tmp_path / "saved" / "model.safetensors")
    assert actual.keys() == expected.keys()
    for name, tensor in expected.items():
        assert actual[name].equal(tensor), name


@pytest.mark.parametrize("should_pickle_again", [False, True])
def test_stored_partial_groups_continue(should_pickle_again, tmp_path):
    expected = json.loads((DATA_DIRECTORY / "partial-groups-0.2.0.json").read_text())
    groups = pickle.loads((DATA_DIRECTORY / "partial-groups-0.2.0.pickle").read_bytes())
    if should_pickle_again:
        groups = pickle.loads(pickle.dumps(groups))
    with Engine(
        save_recorded_model(tmp_path, **expected["model"]),
        **BASE_OPTIONS,
        enable_return_routed_experts=True,
        weight_version="step-4",
    ) as engine:
        batch = engine.rollout([], unfinished=groups, **expected["arguments"])
    assert_same_outputs(describe_batch(batch), expected)
    assert batch.labels == expected["labels"]
    assert list(batch.versions) == expected["versions"]
    assert batch.token_versions.tolist() == expected["token_versions"]
    assert_close(batch.entropies, expected["entropies"], TOLERANCE)
    assert [[ids.tolist() for ids in sample] for sample in batch.kept_sets] == expected["kept_sets"]
    assert [experts.tolist() for experts in batch.routed_experts] == expected["routed_experts"]
