"""Top logprobs and sampling masks that the decode graph records."""

import json
import pickle

import numpy as np
import pytest

from rollout.engine.resolved_config import ResolvedConfig
from rollout.engine.sampling import detail_recorder
from tests.utils.assertions import assert_close
from tests.utils.draft_models import (
    DRAFT_NOISE_SCALES,
    TREE_OPTIONS,
    make_draft_options,
    make_predictable_model,
    write_draft_checkpoint,
)
from tests.utils.models import VOCAB_LIMIT, make_random_prompts
from tests.utils.stepping import get_core

STEP_COUNT = 3
COMMON_PARAMS = {"max_new_tokens": 11, "ignore_eos": True, "sampling_seed": 3}
# Each request's sampling parameters and top logprob count. Only small masks are lists of ids.
REQUEST_CASES = [
    ({"top_k": 3, "temperature": 0.7}, 2),
    ({"top_p": 0.95, "temperature": 20.0}, 0),
    ({"min_p": 0.3, "max_new_tokens": 5}, 1),
    ({"temperature": 0}, 40),
]


def generate_details(engine, kind, **options):
    return engine.generate(
        input_ids=make_random_prompts(5, 20, 9, 2),
        sampling_params=[COMMON_PARAMS | params for params, _ in REQUEST_CASES],
        top_logprobs_num=[top_count for _, top_count in REQUEST_CASES],
        logprobs=kind,
        return_logprob=True,
        return_sampling_mask=True,
        **options,
    )


def assert_same_details(actual, expected):
    for key in ("output_token_sampling_mask", "output_token_sampling_mask_length"):
        assert actual.get(key) == expected.get(key)
    key = "output_token_sampling_logprobs"
    assert_close(actual.get(key, []), expected.get(key, []))
    if "output_top_logprobs" in expected:
        actual_top = np.array(actual["output_top_logprobs"], float)
        expected_top = np.array(expected["output_top_logprobs"], float)
        assert_close(actual_top[..., 0], expected_top[..., 0])
        assert (actual_top[..., 1] == expected_top[..., 1]).all()


@pytest.mark.parametrize("has_drafts", [False, True])
def test_multi_step_details_equal_those_of_the_host(
    make_engine, device, tmp_path, monkeypatch, has_drafts
):
    model = make_predictable_model()
    options = {"speculative_algorithm": None}
    if has_drafts:
        draft_path = write_draft_checkpoint(tmp_path, model, DRAFT_NOISE_SCALES["good"])
        options = TREE_OPTIONS | make_draft_options(draft_path)
    engine = make_engine(device=device, **options)
    engine.update_weights_from_tensor(model)
    monkeypatch.setattr(ResolvedConfig, "get_step_count", lambda self, token_count: STEP_COUNT)
    model_runner = get_core(engine).model_runner
    execute_batch = model_runner.execute_batch
    batches = []

    def record_and_execute(batch):
        batches.append(batch)
        return execute_batch(batch)

    monkeypatch.setattr(model_runner, "execute_batch", record_and_execute)
    # Without prefetched words, the host fetches all masks after the step.
    for kind, prefetched_count in [("sampled", 128), ("temperature", 0), ("raw", 128)]:
        monkeypatch.setattr(detail_recorder, "PREFETCHED_WORDS_PER_TOKEN", prefetched_count)
        expected_results = generate_details(engine, kind, token_ids_logprob=[0])
        assert batches[-1].detail_indices
        batches.clear()
        results = generate_details(engine, kind)
        assert batches[1].step_count == STEP_COUNT
        assert not batches[1].detail_indices
        assert (engine.last_report.accepted_drafts > 0) == has_drafts
        for result, expected in zip(results, expected_results, strict=True):
            assert result["output_ids"] == expected["output_ids"]
            assert_same_details(result["meta_info"], expected["meta_info"])


@pytest.mark.parametrize("top_k", [2, VOCAB_LIMIT - 1], ids=["ids", "bitmap"])
def test_kept_sets_support_list_operations_json_and_pickle(engine, top_k):
    batch = engine.rollout([1], COMMON_PARAMS, top_k=top_k, return_kept_set=True)
    [masks] = batch.kept_sets
    expected = [mask.tolist() for mask in masks]
    assert np.shape(expected) == (COMMON_PARAMS["max_new_tokens"], top_k)
    assert batch.kept_sets == [expected]
    assert masks != expected[:-1]
    assert masks != [*expected[:-1], [VOCAB_LIMIT] * top_k]
    assert np.array_equal(masks[:1] + masks, expected[:1] + expected)
    assert np.array_equal(masks + masks, expected * 2)
    assert json.loads(json.dumps(masks, default=lambda value: value.tolist())) == expected
    assert pickle.loads(pickle.dumps(batch.kept_sets)) == [expected]


def test_large_masks_from_workers_are_sequences_of_id_arrays(two_workers):
    batch = two_workers.rollout([1], COMMON_PARAMS, top_k=VOCAB_LIMIT - 1, return_kept_set=True)
    [masks] = batch.kept_sets
    assert len(masks) == COMMON_PARAMS["max_new_tokens"]
    assert np.stack(masks[:]).shape == (len(masks), VOCAB_LIMIT - 1)
    assert masks[-1].dtype == np.int32
    assert all(
        token_id in mask
        for token_id, mask in zip(batch.response_ids[0].tolist(), masks, strict=True)
    )
