"""The workloads of a model, the lookup of their entries, and the `rollout tune` command."""

import pytest
import torch

from rollout.autotune import attention_workload, gemm_workload
from rollout.autotune.timer import GraphTimer
from rollout.autotune.tuner import list_workloads
from rollout.cli.main import main
from rollout.engine.config import parse_engine_config
from rollout.engine.device.tuning_cache import (
    DIRECTORY_VARIABLE,
    load_tuned_configs,
    open_tuning_cache,
)
from rollout.kernels.gpu import attention, linear, tuned_ops
from rollout.kernels.gpu.tuned_ops import TunedTritonOps
from rollout.kernels.tuned_configs import AttentionShape, collect_entries
from rollout.kernels.tuning import H100_PROFILE
from tests.utils.kernels import DEVICE, HALF_DTYPE, assert_close
from tests.utils.models import make_random_prompts

DTYPE_NAME = str(HALF_DTYPE).removeprefix("torch.")


@pytest.fixture(autouse=True)
def small_workloads(monkeypatch):
    monkeypatch.setattr(gemm_workload, "ROW_COUNTS", (16, 48))
    monkeypatch.setattr(attention_workload, "ROW_COUNTS", (2,))
    monkeypatch.setattr(attention_workload, "MAX_CONTEXT_LENGTH", 80)
    monkeypatch.setattr(attention_workload, "KV_BYTES", 1 << 18)


def list_model_workloads(model_path, device="cpu", **options):
    config = parse_engine_config({"model_path": str(model_path), "dtype": DTYPE_NAME, **options})
    return list_workloads(config, torch.device(device))


def describe_shape(shape):
    if isinstance(shape, AttentionShape):
        return ("attention", shape.kv_head_count, shape.query_count)
    return ("swiglu" if shape.is_swiglu else "linear", shape.N, shape.K)


def test_workloads_have_the_shapes_of_one_rank(checkpoint):
    assert [describe_shape(workload.shape) for workload in list_model_workloads(checkpoint)] == [
        ("linear", 256, 128),
        ("linear", 128, 256),
        ("linear", 128, 128),
        ("swiglu", 256, 128),
        ("attention", 2, 16),
        ("attention", 2, 32),
    ]
    sharded_workloads = list_model_workloads(checkpoint, tp_size=2)
    assert [describe_shape(workload.shape) for workload in sharded_workloads[:3]] == [
        ("linear", 128, 128),
        ("swiglu", 128, 128),
        ("attention", 1, 16),
    ]
    with pytest.raises(ValueError, match="only bfloat16 and float16"):
        list_model_workloads(checkpoint, dtype="float32")


@pytest.mark.parametrize("workload_index", [1, 3, 5], ids=["linear", "swiglu", "attention"])
def test_entries_select_their_kernels_and_match_default(checkpoint, monkeypatch, workload_index):
    workload = list_model_workloads(checkpoint, DEVICE)[workload_index]
    calls = []

    def record_calls(module, name):
        function = getattr(module, name)

        def record_and_call(*arguments, **keywords):
            calls.append((name, keywords))
            return function(*arguments, **keywords)

        monkeypatch.setattr(module, name, record_and_call)

    for name in ("run_small_m_gemm", "run_large_m_gemm", "run_swiglu_gemm"):
        record_calls(tuned_ops, name)
    record_calls(linear, "run_cublas_gemm")
    record_calls(attention, "launch_kernel")
    for module in (gemm_workload, attention_workload):
        monkeypatch.setattr(module, "get_device_profile", lambda device: H100_PROFILE)
        monkeypatch.setattr(
            module, "get_ops", lambda _, tuned_configs: TunedTritonOps(tuned_configs)
        )
    make_trial = workload.allocate_inputs()
    row_range = workload.row_ranges[-1]
    expected = make_trial(row_range.max_row_count, None).compute_result().to(HALF_DTYPE)

    for entry in workload.list_candidates(row_range)[:3]:
        calls.clear()
        actual = make_trial(row_range.max_row_count, entry).compute_result()
        assert_close(actual.to(HALF_DTYPE), expected)
        [(name, keywords)] = calls
        if isinstance(entry.shape, AttentionShape):
            launched_values = [keywords[key] for key in ("BLOCK_N", "num_stages", "num_warps")]
            assert launched_values == list(entry.choice[1:])
        elif entry.shape.is_swiglu and entry.choice.kernel == "large_m":
            assert name == "run_swiglu_gemm"
        else:
            assert name == f"run_{entry.choice.kernel}_gemm"
            calls.clear()
            make_trial(row_range.min_row_count - 1, entry).compute_result()
            assert calls == []  # The default rules run another module's small-M GEMM.


def test_attention_runs_if_kv_bytes_has_fewer_pages_than_rows(checkpoint, monkeypatch):
    monkeypatch.setattr(attention_workload, "KV_BYTES", 1 << 16)
    workload = list_model_workloads(checkpoint, DEVICE, page_size=256)[-1]
    assert workload.allocate_inputs()(2, None).compute_result().isfinite().all()


def test_command_rejects_the_cpu(checkpoint, capsys):
    assert main(["tune", str(checkpoint), "--device", "cpu"]) == 1
    assert "needs an NVIDIA GPU" in capsys.readouterr().err


@pytest.mark.gpu
def test_later_engines_use_the_tuned_file(checkpoint, make_engine, tmp_path, monkeypatch, capsys):
    measure_seconds = GraphTimer.__call__

    def penalize_default(timer, trial):
        assert measure_seconds(timer, trial) > 0
        return 2e-6 if trial.entry is None else 1e-6

    monkeypatch.setattr(GraphTimer, "__call__", penalize_default)
    monkeypatch.setattr("rollout.autotune.timer.LAUNCH_COUNT", 2)
    monkeypatch.setattr("rollout.autotune.timer.REPLAY_COUNT", 1)
    monkeypatch.setenv(DIRECTORY_VARIABLE, str(tmp_path))
    options = {"device": "cuda", "dtype": "bfloat16", "speculative_algorithm": None}
    prompts = make_random_prompts(5, 20)
    default_engine = make_engine(**options)
    assert main(["tune", str(checkpoint), "--dtype", "bfloat16", "--seconds", "600"]) == 0
    assert "Rejected" not in capsys.readouterr().out
    device = torch.device("cuda", 0)
    tuned_configs = open_tuning_cache(device).read_configs()
    assert (len(tuned_configs.gemms), len(tuned_configs.attention)) == (8, 2)

    choices = []
    find_choice = TunedTritonOps._find_choice

    def record_choice(ops, shape, row_count):
        choices.append(find_choice(ops, shape, row_count))
        return choices[-1]

    monkeypatch.setattr(TunedTritonOps, "_find_choice", record_choice)
    batch = make_engine(**options).rollout(prompts, max_new_tokens=6, ignore_eos=True)
    assert {entry.choice for entry in tuned_configs.entries} & set(choices)
    assert_close(batch.logprobs.bfloat16(), default_engine.score(batch).logprobs.bfloat16())
    deterministic_config = parse_engine_config(
        {"model_path": str(checkpoint), "enable_deterministic_inference": True}
    )
    assert load_tuned_configs(deterministic_config, device) == collect_entries([])
