import json
import pickle
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from rollout import Engine
from rollout.engine import config_resolver
from rollout.engine.sampling.vocabulary import read_vocabulary
from rollout.executor.local import LocalExecutor
from rollout.executor.rpc import SubmitSamples
from rollout.executor.serialization import decode_message, encode_message
from rollout.grammars.compiler import CompilerProcess, GrammarCompiler
from tests.utils.draft_models import (
    CHAIN_OPTIONS,
    DRAFT_NOISE_SCALES,
    TREE_OPTIONS,
    make_draft_options,
    make_predictable_model,
    write_draft_checkpoint,
)
from tests.utils.grammars import CHOICE, JSON, RECURSIVE, REGEX, compute_output_masks
from tests.utils.models import (
    SMALL_ENGINE_OPTIONS,
    VOCAB_LIMIT,
    make_tiny_tokenizer,
    save_checkpoint,
)

PROMPT = [5, 6, 7]
LONG_REGEX = {"regex": "([a-z]{1,3}[ -9]){8}"}
SLOW_GRAMMAR = {"json_schema": '{"items":' * 5000 + "{}" + "}" * 5000}


@pytest.fixture(scope="module", autouse=True)
def shared_compiler_process():
    """All engines here have one vocabulary, and starting a process takes seconds."""
    process = CompilerProcess(read_vocabulary(make_tiny_tokenizer(), VOCAB_LIMIT))
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(GrammarCompiler, "_get_process", lambda _: process)
        yield
    process.close()


@pytest.fixture(scope="module")
def shared_engine(checkpoint):
    with Engine(checkpoint, **SMALL_ENGINE_OPTIONS) as engine:
        yield engine


def sample_outputs(engine, grammars, **params):
    """Return the output ids of two seeded samples for each grammar."""
    defaults = {"n": 2, "max_new_tokens": 24, "sampling_seed": 0} | params
    results = engine.generate(
        input_ids=[PROMPT] * len(grammars),
        sampling_params=[defaults | grammar for grammar in grammars],
    )
    return [result["output_ids"] for result in results]


@torch.no_grad()
def compute_logits(policy, batch):
    """Return transformers' logits before each response token. All prompts are `PROMPT`."""
    prompt_ids = torch.tensor(PROMPT).expand(len(batch), -1)
    logits = policy(torch.cat([prompt_ids, batch.response_ids], dim=1)).logits
    return logits[:, len(PROMPT) - 1 : -1, :VOCAB_LIMIT]


@pytest.mark.slow
def test_seeded_samples_satisfy_their_grammars_and_have_masked_logprobs(device_engine, policy):
    checks = [
        (REGEX, 400, lambda text: re.fullmatch(REGEX["regex"], text)),
        (CHOICE, 500, lambda text: text in CHOICE["choice"]),
        (JSON, 20, lambda text: json.loads(text)["b"] in ("é", 12)),
        (RECURSIVE, 80, lambda text: text.count("(") == text.count(")")),
    ]
    for grammar, sample_count, is_valid in checks:
        batch = device_engine.rollout(
            [PROMPT], grammar, n=sample_count, temperature=0.8, max_new_tokens=40, sampling_seed=1
        )
        logits = compute_logits(policy, batch) / 0.8
        assert batch.finish_reasons.count("stop") > sample_count / 4
        for row, length in enumerate(batch.response_mask.sum(1).tolist()):
            output_ids = batch.response_ids[row, :length]
            masks = compute_output_masks(grammar, output_ids.tolist())
            logprobs = logits[row, :length].masked_fill(~masks, -torch.inf).log_softmax(1)
            expected = logprobs[range(length), output_ids]
            assert (batch.logprobs[row, :length] - expected).abs().max() < 1e-4
            assert batch.finish_reasons[row] == "length" or is_valid(batch.texts[row])


@pytest.mark.parametrize("grammar", [REGEX, RECURSIVE])
def test_policy_logprobs_are_unmasked_and_kept_sets_are_the_masks(shared_engine, policy, grammar):
    batch = shared_engine.rollout(
        [PROMPT], grammar, max_new_tokens=8, logprobs="policy", return_kept_set=True
    )
    output_ids = batch.response_ids[0]
    expected = compute_logits(policy, batch)[0].log_softmax(1)[range(len(output_ids)), output_ids]
    torch.testing.assert_close(batch.logprobs[0], expected, atol=1e-4, rtol=0)
    masks = compute_output_masks(grammar, output_ids.tolist())
    expected_sets = [mask.nonzero()[:, 0].tolist() for mask in masks]
    assert [token_ids.tolist() for token_ids in batch.kept_sets[0]] == expected_sets


def test_batching_preemption_and_a_full_table_change_no_sample(
    shared_engine, make_engine, monkeypatch
):
    grammars = [LONG_REGEX, {}, JSON, RECURSIVE, REGEX]
    expected = [ids for grammar in grammars for ids in sample_outputs(shared_engine, [grammar])]
    assert sample_outputs(shared_engine, grammars) == expected

    monkeypatch.setattr(config_resolver, "MAX_GRAMMAR_TABLE_CAPACITY", 600)
    monkeypatch.setattr("rollout.engine.scheduler.prefill_policy.HEADROOM_TOKENS", 0)
    engine = make_engine(max_total_tokens=64, page_size=4)
    assert sample_outputs(engine, grammars) == expected
    assert engine.load().preemptions > 0


def test_grammar_survives_a_release_and_a_stored_partial_rollout(shared_engine):
    params = {"n": 2, "max_new_tokens": 24, "sampling_seed": 0}
    expected = sample_outputs(shared_engine, [LONG_REGEX])
    batch = shared_engine.rollout([PROMPT] * 2, [{"choice": ["a"]}, LONG_REGEX], enough=1, **params)
    shared_engine.release_memory_occupation(["kv_cache"])
    shared_engine.resume_memory_occupation()
    batch = shared_engine.rollout([], unfinished=pickle.loads(pickle.dumps(batch.unfinished)))
    rows = zip(batch.response_ids, batch.response_mask.bool(), strict=True)
    assert [ids[mask].tolist() for ids, mask in rows] == expected


@pytest.mark.parametrize("tree_options", [CHAIN_OPTIONS, TREE_OPTIONS], ids=["chain", "tree"])
def test_speculation_changes_no_sample(make_engine, device, tmp_path, tree_options):
    model = make_predictable_model()
    path = save_checkpoint(model, tmp_path / "target", make_tiny_tokenizer())
    draft_path = write_draft_checkpoint(tmp_path, model, DRAFT_NOISE_SCALES["good"])
    baseline = make_engine(path, device=device)
    engine = make_engine(path, device=device, **make_draft_options(draft_path), **tree_options)
    grammars = [LONG_REGEX, {"regex": "[^a-m]*"}, {}]
    assert sample_outputs(engine, grammars) == sample_outputs(baseline, grammars)
    batch = engine.rollout([PROMPT], grammars[1], n=4, max_new_tokens=24)
    assert batch.report.accepted_drafts > 0
    grammars.append(RECURSIVE)
    assert sample_outputs(engine, grammars) == sample_outputs(baseline, grammars)


def test_compiled_grammars_reach_a_worker(shared_engine, monkeypatch):
    grammars = [LONG_REGEX, RECURSIVE]
    expected = sample_outputs(shared_engine, grammars)

    def submit_through_message(executor, samples):
        message = encode_message(SubmitSamples.from_samples(samples))
        executor.execute_command(decode_message(message, SubmitSamples))

    monkeypatch.setattr(LocalExecutor, "submit_samples", submit_through_message)
    assert sample_outputs(shared_engine, grammars) == expected


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"regex": "(a"}, "`regex`: Regex parsing error .* parenthesis is not closed"),
        ({"json_schema": {"type": "foo"}}, '`json_schema`: Unsupported type "foo"'),
        ({"json_schema": "{"}, "`json_schema`: .*JSON"),
        ({"json_schema": {"const": {1, 2}}}, "`json_schema` is not JSON"),
        ({"json_schema": {"not": {}}}, "`json_schema`: xgrammar does not enforce `not`"),
        ({"ebnf": "root ::= x"}, '`ebnf`: .*"x" is not defined'),
        ({"ebnf": 'root ::= "a" root'}, "`ebnf`: no text matches it"),
        ({"structural_tag": "{}"}, "`structural_tag`"),
        ({"choice": []}, "choice"),
        ({"choice": ["a" * 1000] * 1000}, "`choice` is longer than 131072"),
        ({"regex": "a" * 200_000}, "length <= 131072 - at `regex`"),
        ({"regex": "a", "choice": ["a"]}, "`regex` cannot be combined with `choice`"),
        ({"regex": "a", "ignore_eos": True}, "`ignore_eos`"),
        ({"regex": "a", "min_new_tokens": 1}, "`min_new_tokens`"),
    ],
)
def test_invalid_grammar_is_rejected(shared_engine, params, message):
    with pytest.raises(ValueError, match=message):
        shared_engine.rollout([PROMPT], params)


def test_slow_compilation_is_ended_and_delays_no_other_grammar(shared_engine):
    with ThreadPoolExecutor() as pool:
        slow_call = pool.submit(shared_engine.rollout, [PROMPT], SLOW_GRAMMAR)
        assert shared_engine.rollout([PROMPT], regex="new").texts == ["new"]
        assert not slow_call.done()
        with pytest.raises(ValueError, match="too complex"):
            slow_call.result()
