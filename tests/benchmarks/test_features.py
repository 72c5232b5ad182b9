"""The benchmark of LoRA adapters, on a tiny model."""

import json

import pytest

from benchmarks import features
from benchmarks.workloads import FORCED_WORKLOADS, ForcedWorkload


@pytest.mark.parametrize("name", ["lora", "masks"])
def test_benchmark_returns_a_time_ratio(model_path, monkeypatch, name):
    workload = ForcedWorkload(
        prompt_count=2, group_size=2, prompt_length=8, median_length=3, max_length=4
    )
    monkeypatch.setitem(FORCED_WORKLOADS, "short-1.5b", workload)
    monkeypatch.setattr(features, "warm_up", lambda *_: None)
    options = {"max_total_tokens": 2048, "max_running_requests": 4, "dtype": "float32"}
    arguments = [name, "--shape", model_path, "--repeats", "1", "--engine", json.dumps(options)]
    assert features.main(arguments) > 0
