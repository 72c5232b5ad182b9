"""The benchmark command, on a tiny model and with smaller workloads."""

import json
from dataclasses import replace

import pytest
from transformers import AutoTokenizer

from benchmarks import (
    draft_training,
    logprob_gap,
    long_step_cost,
    mtp_step_cost,
    rank_step_cost,
    sleep_wake,
    step_cost,
    stress,
    thinking,
)
from benchmarks.options import parse_arguments
from benchmarks.roofline import BYTES_PER_SECOND, compute_step_roofline_seconds
from benchmarks.suite import run_suite
from benchmarks.workloads import (
    FORCED_WORKLOADS,
    NATURAL_WORKLOADS,
    THINKING_WORKLOADS,
    ForcedWorkload,
    NaturalWorkload,
)
from rollout.engine.spec_decode.training import sizes
from tests.utils.hybrid_models import make_tiny_hybrid_model

SMALL_AGENT_WORKLOAD = ForcedWorkload(
    prompt_count=1,
    group_size=2,
    prompt_length=64,
    median_length=4,
    max_length=8,
    turn_count=2,
    tool_output_length=4,
)
SMALL_NATURAL_WORKLOAD = NaturalWorkload(prompt_count=1, group_size=2, max_length=4, step_count=2)


@pytest.fixture
def run_benchmarks(model_path, tmp_path, monkeypatch):
    monkeypatch.setitem(FORCED_WORKLOADS, "agent-1.5b", SMALL_AGENT_WORKLOAD)
    for name in NATURAL_WORKLOADS:
        monkeypatch.setitem(NATURAL_WORKLOADS, name, SMALL_NATURAL_WORKLOAD)
    monkeypatch.setattr(sleep_wake, "TRAINING_SECONDS", 0)
    monkeypatch.setattr(logprob_gap, "GROUP_SIZE", 1)
    monkeypatch.setattr(logprob_gap, "MAX_NEW_TOKENS", 8)
    results_path = tmp_path / "results.json"
    common_arguments = [
        f"--shape={model_path}",
        f"--model={model_path}",
        f"--think-model={model_path}",
        '--engine={"kv_cache_bytes": 2000000}',
        f"--json={results_path}",
    ]

    def run_command(*arguments):
        run_suite(parse_arguments([*common_arguments, *arguments]))
        return json.loads(results_path.read_text())["results"]

    return run_command


@pytest.fixture
def questions_path(tmp_path):
    path = tmp_path / "questions.jsonl"
    path.write_text('{"question": "What is 1 + 1?"}\n{"question": "What is 2 + 2?"}\n' * 2)
    return path


def test_both_interfaces_do_the_same_work(run_benchmarks):
    generate, rollout = run_benchmarks("agent-1.5b", "--interface=both", '--sampling={"top_k": 5}')
    assert generate["note"] == "through generate()"
    assert rollout["note"] == "through rollout()"
    details = generate["details"]
    for field in ("generated_tokens", "prompt_tokens", "cached_tokens"):
        assert details[field] == rollout["details"][field] > 0
    assert generate["value"] == min(details["run_1_seconds"], details["run_2_seconds"])
    assert "baselines" not in generate, "the baselines were timed on other shapes"


def test_conversations_generate_as_many_tokens_as_the_batched_run(run_benchmarks):
    batched, asynchronous = run_benchmarks("agent-1.5b", "async-agent", "--repeats=1")
    assert batched["details"]["generated_tokens"] == asynchronous["details"]["generated_tokens"]


def test_real_weight_benchmarks_report_throughput_and_gap(run_benchmarks, questions_path):
    narrow, gap = run_benchmarks("gsm8k-narrow", "gap", f"--gsm8k={questions_path}", "--repeats=1")
    details = narrow["details"]
    assert narrow["value"] == details["generated_tokens"] / details["run_1_seconds"]
    assert 0 < gap["details"]["engine_gap"] < 0.01


@pytest.mark.slow
def test_speculation_benchmarks_report_each_result(
    run_benchmarks, questions_path, tmp_path, monkeypatch
):
    monkeypatch.setattr(step_cost, "STEP_COUNT", 2)
    monkeypatch.setattr(step_cost, "ROW_COUNTS", (1, 32))
    monkeypatch.setattr(step_cost, "PROMPT_LENGTH", 8)
    monkeypatch.setattr(draft_training, "MAX_TRAINING_RESPONSE_LENGTH", 8)
    results = run_benchmarks(
        "steps-1.5b",
        "agent-1.5b",
        "taught",
        f"--gsm8k={questions_path}",
        f"--gsm8k-train={questions_path}",
        "--teach=0",
        "--repeats=1",
        "--useless-head",
        f"--head={tmp_path / 'draft'}",
    )
    assert [result["name"] for result in results] == [
        "agent-1.5b",
        "agent-1.5b+draft",
        *(f"steps-1.5b-{depth}" for depth in (0, 1, 3)),
        *(f"taught-{name}" for name in (*NATURAL_WORKLOADS, "acceptance", "tree")),
    ]
    assert results[1]["details"]["over_no_draft"] == results[1]["value"] / results[0]["value"]
    assert (tmp_path / "draft" / "model.safetensors").exists()
    assert results[-1]["value"] >= 1
    assert results[-1]["details"]["verification_steps"] > 0


@pytest.fixture
def small_thinking_workloads(monkeypatch):
    for name, workload in THINKING_WORKLOADS.items():
        small_workload = replace(
            workload,
            prompt_count=1,
            group_size=2,
            max_length=4,
            step_count=min(workload.step_count, 2),
            first_question_index=min(workload.first_question_index, 1),
        )
        monkeypatch.setitem(THINKING_WORKLOADS, name, small_workload)
    monkeypatch.setattr(sizes, "CPU_BATCH_TOKEN_COUNT", 16)
    monkeypatch.setattr(thinking, "TRAINING_PROMPT_COUNT", 2)
    monkeypatch.setattr(thinking, "MAX_TRAINING_RESPONSE_LENGTH", 4)
    monkeypatch.setattr(thinking, "WARM_UP_CONTEXT_LENGTH", 4)
    monkeypatch.setattr(thinking, "make_staggered_lengths", lambda count: [1] * count)


@pytest.mark.usefixtures("small_thinking_workloads")
def test_thinking_benchmarks_train_reuse_and_save_tokens(
    run_benchmarks, questions_path, model_path, tmp_path
):
    options = [f"--math={questions_path}", f"--think-draft={tmp_path / 'draft'}", "--repeats=1"]
    draft, wide, narrow, cold = run_benchmarks(
        "think-*",
        f"--math-train={questions_path}",
        "--think-budget=0",
        '--engine={"kv_cache_bytes": 2000000, "speculative_num_steps": 1}',
        f"--save-tokens={tmp_path / 'tokens'}",
        *options,
    )
    assert "OVER the budget of 0 s" in draft["note"]
    assert wide["details"]["draft_checks"] > 0
    assert cold["details"]["step_2_tokens_per_second"] > 0
    records = {}
    for result in (draft, wide, narrow, cold):
        lines = (tmp_path / "tokens" / f"{result['name']}.jsonl").read_text().splitlines()
        records[result["name"]] = [json.loads(line) for line in lines]
        token_count = sum(len(record["output_ids"]) for record in records[result["name"]])
        assert token_count == result["details"]["generated_tokens"]
    assert [record["step"] for record in records["think-cold-3b"]] == [1, 1, 2, 2]
    tokenizer = AutoTokenizer.from_pretrained(model_path)
    prompt = tokenizer.decode(records["think-narrow-3b"][0]["input_ids"])
    assert "What is 2 + 2? Put the final answer in \\boxed{}." in prompt

    (reloaded,) = run_benchmarks("think-draft", "think-3b", *options)
    assert reloaded["note"] == "with a frozen draft model"


@pytest.mark.usefixtures("small_thinking_workloads")
def test_plain_thinking_run_has_no_drafts_and_needs_enough_questions(
    run_benchmarks, questions_path, capsys
):
    arguments = ["think-*", f"--math={questions_path}", "--think-plain", "--repeats=1"]
    assert [result["note"] for result in run_benchmarks(*arguments)] == ["without speculation"] * 2
    assert "Skipping think-cold-3b" in capsys.readouterr().out
    questions_path.write_text('{"question": "What is 1 + 1?"}\n')
    with pytest.raises(ValueError, match="has 1 questions, expected at least 2"):
        run_benchmarks("think-narrow-3b", *arguments[1:])


def test_long_step_costs_cover_each_token_count_that_fits(run_benchmarks, monkeypatch):
    monkeypatch.setattr(long_step_cost, "CONTEXT_LENGTHS", (32, 10**6))
    monkeypatch.setattr(long_step_cost, "ROW_COUNTS", (1, 2))
    monkeypatch.setattr(long_step_cost, "STEP_COUNT", 2)
    monkeypatch.setattr(long_step_cost, "RUN_COUNT", 2)
    plain, _, deep = results = run_benchmarks("long-steps-3b")
    assert [result["name"] for result in results] == [f"long-steps-3b-32x{n}" for n in (1, 4, 8)]
    assert deep["details"]["2_rows_over_plain"] == deep["value"] / plain["value"]


def test_mtp_step_cost_is_compared_with_a_plain_step(run_benchmarks, tmp_path, monkeypatch):
    monkeypatch.setattr(mtp_step_cost, "CONTEXT_LENGTH", 4)
    monkeypatch.setattr(mtp_step_cost, "ROW_COUNT", 2)
    monkeypatch.setattr(long_step_cost, "STEP_COUNT", 2)
    monkeypatch.setattr(long_step_cost, "RUN_COUNT", 2)
    make_tiny_hybrid_model().config.save_pretrained(tmp_path / "shape")
    [result] = run_benchmarks("mtp-step-4b", f"--shape={tmp_path / 'shape'}")
    assert result["value"] == result["details"]["mtp_ms"] / result["details"]["plain_ms"]


def test_rank_step_cost_is_compared_with_its_roofline(run_benchmarks, monkeypatch):
    monkeypatch.setattr(rank_step_cost, "CONTEXT_LENGTH", 32)
    monkeypatch.setattr(rank_step_cost, "ROW_COUNTS", (2, 10**4))
    monkeypatch.setattr(long_step_cost, "STEP_COUNT", 2)
    monkeypatch.setattr(long_step_cost, "RUN_COUNT", 2)
    [result] = run_benchmarks("tp4-rank-32b")
    assert result["name"] == "tp4-rank-32b-2"
    details = result["details"]
    assert result["value"] == pytest.approx(details["step_ms"] / details["roofline_ms"])


def test_step_roofline_reads_weights_and_kv_once():
    shapes = {
        "model.embed_tokens.weight": (1000, 100),
        "model.layers.0.self_attn.k_proj.weight": (20, 100),
        "model.layers.0.self_attn.o_proj.weight": (100, 40),
    }
    byte_count = 2 * (106_000 + 8 * 50 * 2 * 20)
    seconds = compute_step_roofline_seconds(shapes, row_count=8, context_length=50)
    assert seconds == pytest.approx(byte_count / BYTES_PER_SECOND)


def test_sleep_wake_runs_and_gsm8k_is_skipped_without_its_file(run_benchmarks, capsys):
    result = run_benchmarks("gsm8k-*", "switch-1.5b")[-1]
    assert result["name"] == "switch-1.5b"
    assert 0 < sum(result["details"].values()) <= result["value"]
    assert "Skipping gsm8k-wide and gsm8k-narrow" in capsys.readouterr().out


@pytest.mark.slow
def test_cycles_leak_no_descriptors_in_either_placement(run_benchmarks, monkeypatch):
    monkeypatch.setattr(sleep_wake, "LEAK_CYCLE_COUNT", 11)
    local, worker = run_benchmarks("leaks-1.5b")
    assert "worker" in worker["note"]
    assert "worker" not in local["note"]
    assert local["details"]["descriptors"] <= 0
    assert worker["details"]["descriptors"] <= 0


@pytest.mark.slow
def test_startup_is_timed_cold_and_warm(run_benchmarks):
    results = run_benchmarks("startup")
    assert [result["name"] for result in results] == ["startup-cold", "startup-warm"]
    assert all(0 < result["details"]["imports"] < result["value"] for result in results)


def test_stress_benchmarks_halve_the_kv_and_scale_the_work(run_benchmarks, monkeypatch):
    workload = ForcedWorkload(
        prompt_count=2, group_size=2, prompt_length=16, median_length=10**6, max_length=40
    )
    monkeypatch.setitem(FORCED_WORKLOADS, "reason-1.5b", workload)
    scaled_workloads = {"prompt_length": replace(workload, max_length=2)}
    monkeypatch.setattr(stress, "SCALED_WORKLOADS", scaled_workloads)
    half_kv, tenfold = run_benchmarks("half-kv", "tenfold")
    assert half_kv["details"]["generated_tokens"] == 160
    assert "KV for 9" in half_kv["note"]
    assert tenfold["details"]["large_roofline"] > tenfold["details"]["small_roofline"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["short"], "no benchmark matches 'short'"),
        (["--sampling", "[1]"], "JSON object"),
        (["--repeats", "0"], "at least 1"),
        (["--think-budget", "nan"], "finite number"),
        (["--math", "absent"], "--math: there is no file"),
        (["--shape", "absent"], "no config.json"),
    ],
)
def test_invalid_arguments_are_rejected(capsys, arguments, message):
    with pytest.raises(SystemExit):
        parse_arguments(arguments)
    assert message in capsys.readouterr().err
