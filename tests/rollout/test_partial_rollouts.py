"""Filtering groups with `keep`, stopping at `enough`, and continuing `unfinished` groups."""

import pickle

import pytest
import torch

from rollout import SampleError
from tests.utils.assertions import (
    assert_close,
    compute_response_logprobs,
    get_responses,
    get_samples,
)
from tests.utils.models import VOCAB_LIMIT, make_random_prompts

SEEDED = {"n": 2, "ignore_eos": True, "sampling_seed": 1}


def make_token_limits(*token_counts):
    return [{"max_new_tokens": token_count} for token_count in token_counts]


def stop_one_group(engine, unfinished=()):
    """Return one group that has generated a few tokens: a new one, or the one given."""
    if unfinished:
        batch = engine.rollout([1], unfinished=unfinished, enough=1, max_new_tokens=3, **SEEDED)
    else:
        batch = engine.rollout([[1], [2]], make_token_limits(3, 200), enough=1, **SEEDED)
    assert len(batch.unfinished) == 1
    return pickle.loads(pickle.dumps(batch.unfinished))


@pytest.mark.slow
@pytest.mark.parametrize("engine_fixture", ["engine", "two_workers"])
def test_continued_group_matches_uninterrupted_group(request, engine_fixture):
    engine = request.getfixturevalue(engine_fixture)
    prompts = make_random_prompts(*range(4, 20))
    labels = list("abcdefghijklmnop")
    token_limits = make_token_limits(*(300 if label == "c" else 8 for label in labels))
    options = SEEDED | {"presence_penalty": 1.0, "return_entropy": True}
    batch = engine.rollout(prompts, token_limits, labels=labels, enough=15, **options)
    assert batch.labels[::2] == [label for label in labels if label != "c"]
    assert batch.response_ids.shape == (30, 8)
    (group,) = pickle.loads(pickle.dumps(batch.unfinished))
    generated_count = sum(len(sample.output_token_ids) for sample in group.samples)
    assert group.label == "c"
    assert 16 <= generated_count < 300
    assert engine.load().kv_tokens == 0

    expected = engine.rollout(prompts[2], token_limits[2], **options)
    for _ in range(2):  # Continuing a group does not modify it.
        continued = engine.rollout([], unfinished=[group], return_entropy=True)
        assert get_responses(continued) == get_responses(expected)
        assert continued.labels == ["c", "c"]
        assert continued.report.generated_tokens == 600 - generated_count
        assert continued.versions == expected.versions
        assert_close(continued.logprobs, expected.logprobs)
        assert_close(continued.entropies, expected.entropies)
    with pytest.raises(ValueError, match=r"unfinished\[0\].*began with"):
        engine.rollout([], unfinished=[group])


def test_keep_receives_groups_in_order_of_completion(engine):
    received = []

    def has_odd_label(group):
        received.append((group.labels, tuple(group.response_ids.shape)))
        return group.labels[0] % 2 == 1

    token_limits = make_token_limits(30, 20, 10, 1, 400, 400)
    batch = engine.rollout([[1]] * 6, token_limits, enough=2, keep=has_odd_label, **SEEDED)
    assert received == [([3, 3], (2, 1)), ([2, 2], (2, 10)), ([1, 1], (2, 20))]
    assert batch.labels == [1, 1, 3, 3]
    assert [group.label for group in batch.unfinished] == [0, 4, 5]
    empty_batch = engine.rollout([[1]] * 2, enough=5, keep=lambda _: False, max_new_tokens=2)
    assert len(empty_batch.response_ids) == 0


def test_complete_groups_beyond_enough_are_returned_as_unfinished(engine):
    batch = engine.rollout([[1], [2], [3]], enough=1, max_new_tokens=3, **SEEDED)
    continued = engine.rollout([], unfinished=batch.unfinished, enough=2)
    assert continued.report.generated_tokens == 0
    assert sorted(batch.labels + continued.labels) == [0, 0, 1, 1, 2, 2]
    with pytest.raises(ValueError, match="enough"):
        engine.rollout([1], enough=0)


def test_exception_from_keep_aborts_the_call_and_contains_its_groups(engine):
    prompts = [[1], [2], [3]]
    token_limits = make_token_limits(1, 6, 300)
    with pytest.raises(ZeroDivisionError) as error_info:
        engine.rollout(
            prompts, token_limits, keep=lambda group: 1 / (group.labels[0] - 1), **SEEDED
        )
    assert engine.load().aborted == 2
    assert engine.load().running == 0

    batch = error_info.value.batch
    assert batch.labels == [0, 0]
    assert [(group.label, group.complete) for group in batch.unfinished] == [(1, True), (2, False)]
    continued = engine.rollout([], unfinished=batch.unfinished)
    expected = engine.rollout(prompts, token_limits, **SEEDED)
    assert get_responses(batch) + get_responses(continued) == get_responses(expected)


def test_exception_from_keep_with_its_own_batch_is_chained(engine):
    def raise_sample_error(group):
        raise SampleError("from keep", group)

    with pytest.raises(SampleError, match="keep raised SampleError") as error_info:
        engine.rollout([1], keep=raise_sample_error, max_new_tokens=1)
    assert len(error_info.value.batch.unfinished) == 1
    assert error_info.value.__cause__.batch.labels == [0]


def test_group_continued_under_new_weights_reports_each_token_version(engine, policy, other_policy):
    with engine.awake(policy):
        unfinished = stop_one_group(engine)
    with engine.awake(other_policy):
        batch = engine.rollout([3], unfinished=unfinished, max_new_tokens=5, **SEEDED)
    assert batch.versions == ["1", "2"]
    assert batch.token_versions[2].tolist() == [1] * 5 + [-1] * 195
    samples = zip(batch.token_versions, get_samples(batch), strict=True)
    for token_versions, (prompt, response, logprobs) in samples:
        logprobs_by_version = torch.stack(
            [
                compute_response_logprobs(model, prompt, response, VOCAB_LIMIT)
                for model in (policy, other_policy)
            ]
        )
        expected = logprobs_by_version[token_versions[: len(response)], range(len(response))]
        assert_close(logprobs, expected)


@pytest.mark.parametrize("earlier_label", [None, "1"])
def test_version_from_another_engine_is_renamed_if_it_equals_the_default(
    make_engine, policy, other_policy, earlier_label
):
    with make_engine().awake(policy, weight_version=earlier_label) as engine:
        unfinished = stop_one_group(engine)
    earlier_length = len(unfinished[0].samples[0].output_token_ids)
    with make_engine().awake(other_policy) as engine:
        batch = engine.rollout([], unfinished=unfinished)
    earlier_version, current_version = batch.versions
    assert earlier_version.startswith("1@")
    assert current_version == batch.weight_version == "1"
    assert batch.token_versions[0].tolist() == [0] * earlier_length + [1] * (200 - earlier_length)


def test_version_from_another_engine_is_renamed_when_the_default_reaches_it(
    make_engine, policy, other_policy
):
    with make_engine().awake(policy) as engine:
        unfinished = stop_one_group(engine)
    engine = make_engine()
    unfinished = stop_one_group(engine, unfinished)
    with engine.awake(other_policy):
        versions = engine.rollout([], unfinished=unfinished).versions
    assert versions[0].startswith("1@")
    assert versions[1:] == ["0", "1"]


def test_version_labeled_by_the_user_is_not_renamed(make_engine, policy):
    with make_engine().awake(policy, weight_version=1) as engine:
        unfinished = stop_one_group(engine)
    with make_engine().awake(policy, weight_version=1) as engine:
        assert engine.rollout([], unfinished=unfinished).versions == ["1"]
