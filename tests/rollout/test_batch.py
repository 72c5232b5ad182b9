"""`RolloutBatch` as a container and as a model's input, and its report."""

import pickle

import numpy as np
import pytest
import torch

from rollout import RolloutReport
from tests.utils.assertions import assert_close
from tests.utils.models import EOS, VOCAB_LIMIT, force_token_sequence, make_random_prompts

TENSOR_NAMES = (
    *("prompt_ids", "prompt_mask", "response_ids", "response_mask", "logprobs", "entropies"),
    *("top_token_ids", "top_logprobs", "token_versions"),
    *("input_ids", "attention_mask", "position_ids"),
)


@pytest.fixture
def batch(engine):
    """It has every optional tensor, and both its prompts and its responses are padded."""
    return engine.rollout(
        make_random_prompts(3, 20),
        [{"max_new_tokens": 9}, {"max_new_tokens": 2, "top_k": 5}],
        labels="ab",
        n=2,
        ignore_eos=True,
        logprobs="raw",
        top_logprobs_num=3,
        return_entropy=True,
        return_kept_set=True,
    )


def test_joined_tensors_give_the_sampled_logprobs_in_transformers(batch, policy):
    logits = policy(
        input_ids=batch.input_ids,
        attention_mask=batch.attention_mask,
        position_ids=batch.position_ids,
    ).logits[:, batch.prompt_ids.shape[1] - 1 : -1, :VOCAB_LIMIT]
    logprobs = logits.log_softmax(2).gather(2, batch.response_ids[..., None])[..., 0]
    assert_close(logprobs * batch.response_mask, batch.logprobs)
    for positions, mask in zip(batch.position_ids, batch.attention_mask, strict=True):
        assert positions[mask.bool()].tolist() == list(range(mask.sum()))


@pytest.mark.parametrize(
    ("index", "rows"),
    [
        (-1, [3]),
        (slice(None, None, -2), [3, 1]),
        ([2, 0, 2], [2, 0, 2]),
        ([], []),
        (torch.tensor([1]), [1]),
        (torch.tensor([False, True, True, False]), [1, 2]),
        (np.array([3, 0]), [3, 0]),
    ],
)
def test_index_selects_the_same_rows_of_every_field(batch, index, rows):
    expected_texts = [batch.texts[row] for row in rows]
    selection = batch[index]
    assert len(selection) == len(rows)
    for name in TENSOR_NAMES:
        assert getattr(selection, name).equal(getattr(batch, name)[rows])
    assert selection.texts == expected_texts
    assert selection.labels == [batch.labels[row] for row in rows]
    assert selection.finish_reasons == ["length"] * len(rows)
    assert [masks is None for masks in selection.kept_sets] == [row < 2 for row in rows]


@pytest.mark.parametrize("index", [4, [True], [[0]], (0, 1), 0.5, "logprobs"])
def test_invalid_index_raises_index_error(batch, index):
    with pytest.raises(IndexError):
        batch[index]


def test_to_moves_every_tensor_of_a_copy(batch):
    moved = batch.to("meta")
    for name in TENSOR_NAMES:
        assert getattr(batch, name).is_cpu
        assert getattr(moved, name).is_meta
    assert moved.texts == batch.texts
    with pytest.raises(TypeError):
        batch.to(torch.float16)


def test_batch_without_rows_is_true(engine):
    empty_batch = engine.rollout([])
    assert len(empty_batch) == 0
    assert empty_batch


def test_numpy_stores_batches_as_objects(batch):
    array = np.array([batch, batch[0]])
    assert array.shape == (2,)
    assert array[0] is batch
    assert np.random.default_rng(0).choice([batch]) is batch


def test_pickle_from_before_top_logprobs_opens(engine):
    batch = engine.rollout([1], n=2, max_new_tokens=3)
    del batch.top_token_ids, batch.top_logprobs
    restored = pickle.loads(pickle.dumps(batch))
    assert restored.top_logprobs is None
    assert restored.to("cpu")[1].texts == batch.texts[1:]


def test_report_dict_has_lengths_and_the_truncation_rate(engine):
    force_token_sequence(engine, [1, 2, 3, 4, EOS])
    batch = engine.rollout([[1], [9, 3], [4], [9, 9, 9, 4]], max_new_tokens=3)
    metrics = batch.report.to_dict("rollout/")
    expected = {
        "rollout/sample_count": 4,
        "rollout/mean_prompt_length": 2,
        "rollout/min_response_length": 1,
        "rollout/mean_response_length": 1.75,
        "rollout/max_response_length": 3,
        "rollout/truncation_rate": 0.25,
    }
    assert expected.items() <= metrics.items()
    assert all(type(value) in (int, float) for value in metrics.values())
    assert RolloutReport().to_dict("rollout/").keys() == metrics.keys()
    assert engine.score(batch).report.truncation_rate == 0
