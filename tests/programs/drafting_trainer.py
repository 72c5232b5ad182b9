"""Run under torchrun: two trainer ranks that share one tensor-parallel speculative engine."""

import sys
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from rollout import Engine
from rollout.engine import core as core_module
from rollout.engine.spec_decode.training.model import TrainableDraftModel
from tests.utils.draft_models import (
    CHAIN_OPTIONS,
    assert_same_samples,
    compute_acceptance_length,
    generate_seeded,
    get_meta_info,
    get_verify_counts,
    make_draft_options,
)
from tests.utils.draft_training import CONTINUOUS_TRAINING_OPTIONS
from tests.utils.eagle_formats import EAGLE1_CHECKPOINTS
from tests.utils.models import LM_HEAD, SMALL_ENGINE_OPTIONS, VOCAB_LIMIT, make_random_prompts
from tests.utils.stepping import get_core

FC_WEIGHT = "draft.fc.weight"

target_path, draft_path, temporary_directory = sys.argv[1:]
dist.init_process_group("gloo")
rank = dist.get_rank()
prompts = make_random_prompts(3 + 6 * rank)
make_local_engine = partial(Engine, target_path, **SMALL_ENGINE_OPTIONS | {"random_seed": rank})
make_tp_engine = partial(make_local_engine, placement="trainer", tp_size=2, watchdog_timeout=60)
with make_local_engine() as baseline_engine:
    expected_by_length = {
        length: generate_seeded(baseline_engine, prompts, max_new_tokens=length)
        for length in (20, 90)
    }
    target_lm_head = baseline_engine.get_weights_by_name(LM_HEAD, VOCAB_LIMIT)


def assert_equal_on_both_ranks(value):
    values = [None, None]
    dist.all_gather_object(values, value)
    assert values[0] == values[1]


def generate_and_compare(engine, max_new_tokens=20):
    """Generate, assert that the samples equal those without speculation, and return them."""
    results = generate_seeded(engine, prompts, max_new_tokens=max_new_tokens)
    assert_same_samples(results, expected_by_length[max_new_tokens])
    return results


def raise_oom(*_):
    raise torch.OutOfMemoryError("out of memory")


def check_rank_with_other_draft_weights_verifies_first_ranks_drafts():
    with make_tp_engine(**make_draft_options(draft_path), **CHAIN_OPTIONS) as engine:
        fc_weight = torch.tensor(engine.get_weights_by_name(FC_WEIGHT, 1000))
        if rank == 1:
            fc_weight.fill_(torch.nan)
        engine.update_weights_from_tensor({FC_WEIGHT: fc_weight})
        assert compute_acceptance_length(generate_and_compare(engine)) > 1.5


def check_eagle1_model_drafts_with_sharded_target_lm_head():
    path = EAGLE1_CHECKPOINTS["eagle1"].write_files(Path(temporary_directory, str(rank)))
    options = make_draft_options(path) | CHAIN_OPTIONS
    with make_tp_engine(**options) as tp_engine, make_local_engine(**options) as local_engine:
        verify_counts = get_verify_counts(generate_and_compare(tp_engine))
        assert verify_counts == get_verify_counts(generate_and_compare(local_engine))


def check_adaptive_engine_trains_between_preemptions():
    with make_tp_engine(page_size=4, max_total_tokens=160, **CONTINUOUS_TRAINING_OPTIONS) as engine:
        speculator = get_core(engine).speculator
        with pytest.MonkeyPatch.context() as monkeypatch:
            monkeypatch.setattr(core_module, "MIN_MID_ROLLOUT_TRAINING_SECONDS", 0.1)
            generate_and_compare(engine)
            results = generate_and_compare(engine, max_new_tokens=90)
        if rank == 1:
            assert get_meta_info(results, "num_retractions") != [0]
        engine.train_draft(0)
        assert speculator.trainer.step_count > 0
        assert engine.get_weights_by_name(f"draft.{LM_HEAD}", VOCAB_LIMIT) == target_lm_head
        assert_equal_on_both_ranks(speculator.trainer.step_count)
        assert_equal_on_both_ranks(speculator.controller.acceptance_rate)
        assert_equal_on_both_ranks(engine.get_weights_by_name(FC_WEIGHT))

        with pytest.MonkeyPatch.context() as monkeypatch:
            monkeypatch.setattr(TrainableDraftModel, "train_step", raise_oom)
            with pytest.raises(torch.OutOfMemoryError):
                engine.train_draft(0)
        generate_and_compare(engine)


check_rank_with_other_draft_weights_verifies_first_ranks_drafts()
check_eagle1_model_drafts_with_sharded_target_lm_head()
check_adaptive_engine_trains_between_preemptions()
dist.destroy_process_group()
