"""The multi-GPU comparison. Its processes import mock engines, so that they start quickly."""

import json

import pytest

from benchmarks import multi_gpu
from benchmarks.replica_process import ReplicaSettings, start_rollout, time_share
from benchmarks.workloads import FORCED_WORKLOADS, ForcedWorkload

WORKLOAD = ForcedWorkload(
    prompt_count=1, group_size=2, prompt_length=8, median_length=3, max_length=4
)
# It logs each call. With two ranks, it fails to start.
MOCK_SGLANG = """
import json, os

class Engine:
    def __init__(self, tp_size, log_path, **options):
        assert tp_size == 1
        self.log_path = log_path

    def generate(self, input_ids, sampling_params, return_logprob):
        with open(self.log_path, "a") as file:
            file.write(json.dumps([os.environ["CUDA_VISIBLE_DEVICES"], input_ids]) + "\\n")
        return [{"output_ids": [1] * params["max_new_tokens"]} for params in sampling_params]

    def flush_cache(self): pass
    def shutdown(self): pass
"""
MOCK_VLLM = """
from types import SimpleNamespace as SamplingParams

class LLM:
    def __init__(self, **options): pass
    def reset_prefix_cache(self): pass

    def generate(self, prompts, all_params, use_tqdm):
        outputs = [SamplingParams(token_ids=[1] * params.max_tokens) for params in all_params]
        return [SamplingParams(outputs=[output]) for output in outputs]
"""


@pytest.fixture
def two_gpus(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,5")
    monkeypatch.setattr("torch.cuda.device_count", lambda: 2)
    monkeypatch.setitem(FORCED_WORKLOADS, "reason-8b", WORKLOAD)


def test_replicas_divide_the_groups_and_a_failure_is_reported(
    two_gpus, tmp_path, monkeypatch, capsys
):
    (tmp_path / "sglang.py").write_text(MOCK_SGLANG)
    (tmp_path / "vllm.py").write_text(MOCK_VLLM)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.syspath_prepend(tmp_path)
    measure_layout = multi_gpu.measure_layout

    def measure_without_own_engine(arguments, engine_name, tp_size):
        if engine_name != "rollout":
            return measure_layout(arguments, engine_name, tp_size)
        layout = {"tp_size": tp_size, "dp_size": 2 // tp_size}
        return [
            multi_gpu.Measurement(
                workload_name="reason-8b", engine_name="rollout", tokens_per_second=1e9, **layout
            )
        ]

    monkeypatch.setattr(multi_gpu, "measure_layout", measure_without_own_engine)
    log_path = tmp_path / "calls.jsonl"
    results_path = tmp_path / "results.json"
    exit_status = multi_gpu.main(
        [
            *("--workloads", "reason-8b", "--repeats", "1", "--json", str(results_path)),
            *("--sglang-options", json.dumps({"log_path": str(log_path)})),
        ]
    )
    assert exit_status == 1

    prompts_by_gpu = dict(map(json.loads, log_path.read_text().splitlines()))
    assert prompts_by_gpu.keys() == {"3", "5"}
    assert all(first == second for first, second in prompts_by_gpu.values())
    assert prompts_by_gpu["3"] != prompts_by_gpu["5"]
    header, replica_row, tp_row = map(str.split, capsys.readouterr().out.splitlines())
    assert header[3:] == ["rollout", "sglang", "vllm", "speedup"]
    assert replica_row[:3] == ["reason-8b", "1", "2"]
    assert "failed" not in replica_row
    assert tp_row[4] == "failed"
    vllm_throughput = json.loads(results_path.read_text())[-1]["tokens_per_second"]
    assert tp_row[-1] == f"{1e9 / vllm_throughput:.2f}x"


def test_tp_size_must_divide_the_gpu_count(two_gpus, capsys):
    with pytest.raises(SystemExit):
        multi_gpu.main(["--tp-sizes", "3"])
    assert "must divide the number of visible GPUs, 2" in capsys.readouterr().err


def test_own_engine_runs_a_workload(model_path):
    settings = ReplicaSettings(
        engine_name="rollout",
        model_path=model_path,
        tp_size=1,
        dp_size=1,
        process_index=0,
        process_count=1,
        max_running_requests=2,
        context_length=64,
        memory_fraction=multi_gpu.MEMORY_FRACTION,
        extra_options={"device": "cpu", "dtype": "float32", "max_total_tokens": 256},
    )
    engine = start_rollout(settings)
    try:
        token_count, seconds = time_share(engine, WORKLOAD, settings)
    finally:
        engine.shutdown()
    assert token_count >= WORKLOAD.group_size
    assert seconds > 0
