"""Tensor parallelism gives the results of one rank, in workers and in a trainer's ranks."""

from pathlib import Path

import pytest
import torch

from rollout.engine.model_loader.checkpoint import read_weights
from tests.utils.assertions import assert_close, assert_matches
from tests.utils.models import (
    EOS,
    REAL_MODEL,
    make_random_prompts,
    make_tiny_model,
    make_tiny_tokenizer,
    save_checkpoint,
)
from tests.utils.parity import assert_same_seeded_samples
from tests.utils.processes import start_torchrun


def test_two_ranks_match_one_rank(two_workers, engine):
    prompts = make_random_prompts(1, 17, 300, 300)
    for sampling in (
        {"max_new_tokens": 40},
        {"top_k": 20, "top_p": 0.9, "repetition_penalty": 1.3, "stop": ["a", "Q"]},
        {"max_new_tokens": 4, "logprobs": "raw", "logit_bias": {3: -torch.inf}},
        {"max_new_tokens": 9, "logprobs": "raw", "logit_bias": {EOS: 100}},
    ):
        assert_same_seeded_samples(two_workers, engine, prompts, **sampling)


def test_workers_return_top_logprobs_prompt_logprobs_and_sampling_masks(two_workers, engine):
    [prompt] = make_random_prompts(200)
    sampling_params = {"max_new_tokens": 3, "sampling_seed": 1 << 70}

    def generate_meta_info(tested_engine):
        result = tested_engine.generate(
            input_ids=prompt,
            sampling_params=sampling_params,
            return_logprob=True,
            logprob_start_len=0,
            top_logprobs_num=2,
            token_ids_logprob=[70],
        )
        return result["meta_info"]

    def flatten_logprobs_and_ids(positions):
        return [entry[:2] for entries in positions[1:] for entry in entries]

    def generate_sampling_masks(tested_engine):
        batch = tested_engine.rollout(prompt, sampling_params, top_k=3, return_kept_set=True)
        return [token_ids.tolist() for token_ids in batch.kept_sets[0]]

    actual = generate_meta_info(two_workers)
    expected = generate_meta_info(engine)
    for key in ("input_top_logprobs", "output_top_logprobs", "input_token_ids_logprobs"):
        assert_close(flatten_logprobs_and_ids(actual[key]), flatten_logprobs_and_ids(expected[key]))
    assert generate_sampling_masks(two_workers) == generate_sampling_masks(engine)


@pytest.mark.slow
def test_four_ranks_match_one_with_two_kv_heads_biases_and_an_odd_tied_vocabulary(
    make_engine, tmp_path
):
    config = {
        "num_attention_heads": 8,
        "vocab_size": 109,
        "attention_bias": True,
        "mlp_bias": True,
        "tie_word_embeddings": True,
    }
    checkpoint = save_checkpoint(make_tiny_model(**config), tmp_path, make_tiny_tokenizer())
    engine = make_engine(checkpoint, tp_size=4, weight_bucket_bytes=16_000)
    reference_engine = make_engine(checkpoint)
    assert_same_seeded_samples(
        engine, reference_engine, make_random_prompts(3, 40), max_new_tokens=10, ignore_eos=True
    )
    assert engine.weight_checksums() == reference_engine.weight_checksums()
    updated_model = make_tiny_model(seed=1, **config)
    with engine.awake(dict(reversed(updated_model.state_dict().items())), verify=True):
        assert_matches(engine, updated_model)


@pytest.mark.slow
def test_three_ranks_match_one_on_a_pretrained_model(make_engine):
    engine = make_engine(REAL_MODEL, tp_size=3)
    prompts = ["The capital of France is", "1, 2, 3,"]
    assert_same_seeded_samples(engine, make_engine(REAL_MODEL), prompts, max_new_tokens=8)


def get_mapped_address_ranges(directory):
    """Return the address ranges at which this process has mapped files in `directory`."""
    address_ranges = []
    for line in Path("/proc/self/maps").read_text().splitlines():
        if str(directory) in line:
            start, end = line.split()[0].split("-")
            address_ranges.append(range(int(start, 16), int(end, 16)))
    return address_ranges


def test_checkpoint_is_memory_mapped_so_that_a_rank_reads_only_its_shard(checkpoint):
    for _, tensor in read_weights(str(checkpoint)):
        address_ranges = get_mapped_address_ranges(checkpoint)
        assert any(tensor.data_ptr() in address_range for address_range in address_ranges)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tp_size": 3}, "tp_size=3 must divide num_attention_heads=4"),
        ({"tp_size": 0}, "tp_size"),
        ({"tp_size": 2, "placement": "local"}, "needs placement"),
        ({"dp_size": 2, "placement": "local"}, "dp_size=2 needs placement"),
        ({"dp_size": 65}, "limit of 64 workers"),
        ({"dp_size": 2, "tp_size": 2, "gpu_ids": [0, 1]}, "each of the 4 ranks"),
        ({"tp_size": 2, "gpu_ids": [0]}, "gpu_ids"),
        ({"placement": "trainer"}, "torch.distributed"),
        ({"watchdog_timeout": float("nan")}, "watchdog_timeout"),
    ],
)
def test_invalid_parallel_options_raise_before_any_worker_starts(
    make_engine, monkeypatch, options, message
):
    monkeypatch.delattr("subprocess.Popen")
    with pytest.raises(ValueError, match=message):
        make_engine(**options)


@pytest.mark.slow
def test_engines_in_four_trainer_ranks_pass_the_trainer_programs_checks(checkpoint, tmp_path):
    program = ("-m", "tests.programs.trainer", checkpoint, tmp_path)
    with start_torchrun(4, *program, CUDA_VISIBLE_DEVICES="") as launcher:
        launcher.communicate(timeout=400)
    assert launcher.returncode == 0
    assert {path.name for path in tmp_path.glob("passed *")} == {"passed 0", "passed 2"}
