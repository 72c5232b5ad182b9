"""No request runs on a mixture of two models: when an update is open, and what closes it."""

from concurrent.futures import ThreadPoolExecutor

import msgspec
import pytest

from rollout import checksum
from rollout.weight_sync import Sender
from tests.utils.assertions import assert_matches
from tests.utils.models import make_tiny_model, save_checkpoint
from tests.utils.stepping import TIMEOUT_SECONDS
from tests.utils.weight_updates import QUERY_WEIGHT, assert_generation_raises

OPEN_UPDATE_MESSAGE = "update is open"
CLOSING_CALLS = {
    "end_weight_update": lambda engine: engine.end_weight_update(),
    "continue_generation": lambda engine: engine.continue_generation(),
    "flush_cache": lambda engine: engine.flush_cache(),
    "kv_resume": lambda engine: engine.resume_memory_occupation(["kv_cache"]),
}


@pytest.mark.parametrize("options", [{"weight_version": "8"}, {"flush_cache": False}], ids=str)
def test_request_between_two_calls_waits_for_full_coverage(
    engine_per_rank_count, other_policy, submit_request, options
):
    named_tensors = list(other_policy.named_parameters())
    old_version = engine_per_rank_count.weight_version
    engine_per_rank_count.update_weights_from_tensor(named_tensors[:10], **options)
    assert_generation_raises(engine_per_rank_count, OPEN_UPDATE_MESSAGE)
    future = submit_request(engine_per_rank_count, [1, 2, 3], temperature=0)
    assert not future.done()
    assert engine_per_rank_count.weight_version == old_version

    engine_per_rank_count.update_weights_from_tensor(named_tensors[10:], **options)
    result = future.result(TIMEOUT_SECONDS)
    batch = assert_matches(engine_per_rank_count, other_policy, [[1, 2, 3]], max_new_tokens=12)
    assert result["output_ids"] == batch.response_ids[0].tolist()
    assert result["meta_info"]["weight_version"] == batch.weight_version != old_version


def test_update_is_open_while_a_sender_has_more_buckets(engine_per_rank_count, other_policy):
    with Sender("cpu", 400_000) as sender:
        for index, entries in enumerate(sender.pack(other_policy.named_parameters())):
            if index > 0:
                assert_generation_raises(engine_per_rank_count, OPEN_UPDATE_MESSAGE)
            engine_per_rank_count.update_weights_from_buffer(
                *msgspec.to_builtins((sender.handle, entries))
            )
    assert index >= 2
    assert_matches(engine_per_rank_count, other_policy)


@pytest.mark.parametrize("closing_call", CLOSING_CALLS)
def test_closing_call_commits_a_labeled_partial_update(
    engine_per_rank_count, other_policy, closing_call
):
    changed_weights = {QUERY_WEIGHT: other_policy.state_dict()[QUERY_WEIGHT]}
    expected_model = make_tiny_model()
    expected_model.load_state_dict(changed_weights, strict=False)
    engine_per_rank_count.update_weights_from_tensor(changed_weights, weight_version=closing_call)
    assert_generation_raises(engine_per_rank_count, OPEN_UPDATE_MESSAGE)
    CLOSING_CALLS[closing_call](engine_per_rank_count)
    assert engine_per_rank_count.weight_version == closing_call
    assert_matches(engine_per_rank_count, expected_model)


@pytest.mark.parametrize("second_label", ["8", "9"])
def test_coverage_of_an_earlier_update_does_not_close_the_next(
    engine, policy, other_policy, second_label
):
    engine.update_weights_from_tensor(policy, weight_version="8")
    first_tensors = list(other_policy.named_parameters())[:10]
    engine.update_weights_from_tensor(first_tensors, weight_version=second_label)
    assert_generation_raises(engine, OPEN_UPDATE_MESSAGE)


def test_halves_with_different_labels_do_not_close_an_update(engine, other_policy):
    named_tensors = list(other_policy.named_parameters())
    engine.update_weights_from_tensor(named_tensors[:10], weight_version="8")
    engine.update_weights_from_tensor(named_tensors[10:], weight_version="9")
    assert_generation_raises(engine, OPEN_UPDATE_MESSAGE)


def test_explicit_update_commits_only_at_its_end(engine_per_rank_count, other_policy):
    old_version = engine_per_rank_count.weight_version
    with pytest.raises(RuntimeError, match="begin_weight_update"):
        engine_per_rank_count.end_weight_update()
    engine_per_rank_count.begin_weight_update()
    with pytest.raises(RuntimeError, match="already open"):
        engine_per_rank_count.begin_weight_update()
    engine_per_rank_count.update_weights_from_tensor(other_policy, weight_version="new")
    engine_per_rank_count.resume_memory_occupation()
    engine_per_rank_count.flush_cache()
    assert_generation_raises(engine_per_rank_count, "end_weight_update")
    assert engine_per_rank_count.weight_version == old_version
    engine_per_rank_count.end_weight_update()
    assert engine_per_rank_count.weight_version == "new"


@pytest.mark.parametrize("fault", ["missing", "checksums"])
def test_end_of_a_faulty_update_raises(engine_per_rank_count, other_policy, fault):
    weights = other_policy.state_dict()
    wrong_checksum = checksum(weights[QUERY_WEIGHT].T, engine_per_rank_count.dtype)
    if fault == "missing":
        del weights[QUERY_WEIGHT]
    old_version = engine_per_rank_count.weight_version
    engine_per_rank_count.release_memory_occupation()
    with engine_per_rank_count.awake():
        engine_per_rank_count.begin_weight_update()
        engine_per_rank_count.update_weights_from_tensor(weights)
        with pytest.raises(RuntimeError, match=f"{fault}.*{QUERY_WEIGHT}"):
            engine_per_rank_count.end_weight_update({QUERY_WEIGHT: wrong_checksum})
        assert_generation_raises(engine_per_rank_count)
    assert engine_per_rank_count.weight_version == old_version


def test_aborted_update_is_never_committed(engine_per_rank_count, policy, other_policy):
    engine_per_rank_count.abort_weight_update()  # does nothing, since no update is open
    old_version = assert_matches(engine_per_rank_count, policy).weight_version
    engine_per_rank_count.begin_weight_update()
    engine_per_rank_count.update_weights_from_tensor(list(other_policy.named_parameters())[:10])
    engine_per_rank_count.abort_weight_update()
    assert_generation_raises(engine_per_rank_count)
    assert engine_per_rank_count.weight_version == old_version
    engine_per_rank_count.update_weights_from_tensor(other_policy)
    assert_matches(engine_per_rank_count, other_policy)


def test_second_awake_block_raises_and_leaves_the_first_intact(engine, policy, other_policy):
    def enter_second_block():
        with engine.awake(policy):
            pass

    with engine.awake(other_policy), ThreadPoolExecutor(1) as pool:
        with pytest.raises(RuntimeError, match="another awake"):
            pool.submit(enter_second_block).result()
        with pytest.raises(RuntimeError, match="another awake"):
            enter_second_block()
        assert_matches(engine, other_policy)
    enter_second_block()


def test_awake_without_a_policy_applies_its_label(make_engine, policy):
    engine = make_engine(enable_weights_cpu_backup=True)
    for label in ("first", "second"):
        with engine.awake(weight_version=label):
            assert assert_matches(engine, policy).weight_version == label


def test_unlabeled_update_does_not_take_the_label_of_the_previous_one(
    engine_per_rank_count, policy, other_policy
):
    engine_per_rank_count.update_weights_from_tensor(policy, weight_version="previous")
    engine_per_rank_count.update_weights_from_tensor(other_policy)
    assert assert_matches(engine_per_rank_count, other_policy).weight_version != "previous"


def test_unlabeled_partial_update_after_a_labeled_one_is_not_open(engine, policy):
    engine.update_weights_from_tensor(policy, weight_version="previous")
    engine.update_weights_from_tensor({QUERY_WEIGHT: policy.state_dict()[QUERY_WEIGHT]})
    assert_matches(engine, policy)


def test_rejected_checkpoint_keeps_a_complete_update_that_has_served_no_request(
    engine_per_rank_count, other_policy, tmp_path
):
    incompatible_path = save_checkpoint(make_tiny_model(num_hidden_layers=1), tmp_path)
    engine_per_rank_count.update_weights_from_tensor(other_policy, weight_version="complete")
    with pytest.raises(ValueError, match="num_hidden_layers"):
        engine_per_rank_count.update_weights_from_disk(incompatible_path)
    assert assert_matches(engine_per_rank_count, other_policy).weight_version == "complete"


def test_label_may_arrive_with_a_tied_weight_after_full_coverage(make_engine, tmp_path):
    engine = make_engine(save_checkpoint(make_tiny_model(tie_word_embeddings=True), tmp_path))
    tied_policy = make_tiny_model(seed=1, tie_word_embeddings=True)
    engine.update_weights_from_tensor(tied_policy, flush_cache=False)
    assert_matches(engine, tied_policy)
    lm_head = {"lm_head.weight": tied_policy.lm_head.weight}
    engine.update_weights_from_tensor(lm_head, weight_version="8")
    assert assert_matches(engine, tied_policy).weight_version == "8"
