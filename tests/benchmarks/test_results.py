"""Comparisons with the baselines and with the roofline."""

import json

import pytest
import torch

from benchmarks.chart import plot_speedups, read_speedups
from benchmarks.results import THROUGHPUT_UNIT, Result, format_result, load_baselines
from benchmarks.roofline import compute_roofline_seconds
from benchmarks.workloads import FORCED_WORKLOADS, SHAPE_DIRECTORY
from rollout.engine.model_loader.weight_schema import WeightSchema
from rollout.engine.models.registry import build_model_spec, parse_hf_config


def test_chart_has_a_labeled_bar_for_each_result_with_baselines(tmp_path):
    baselines = {"SGLang": 6.0, "vLLM": 8.0}
    results = [
        {"name": "short-1.5b", "value": 2.0, "unit": "s", "baselines": baselines},
        {"name": "short-1.5b", "value": 3.0, "unit": "s", "baselines": baselines},
        {"name": "gsm8k-wide", "value": 12.0, "unit": THROUGHPUT_UNIT, "baselines": baselines},
        {"name": "gap", "value": 0.6, "unit": "x"},
    ]
    path = tmp_path / "results.json"
    path.write_text(json.dumps({"results": results}))
    (axes,) = plot_speedups(read_speedups([path])).axes
    assert [label.get_text() for label in axes.get_yticklabels()] == ["short-1.5b", "gsm8k-wide"]
    assert [bar.get_width() for bar in axes.patches] == [3.0, 1.5]
    assert [text.get_text() for text in axes.texts] == ["3.00x", "1.50x"]


def test_every_forced_workload_has_baselines_and_a_shape():
    assert FORCED_WORKLOADS.keys() <= load_baselines().keys()
    for workload in FORCED_WORKLOADS.values():
        assert (SHAPE_DIRECTORY / workload.shape / "config.json").is_file()


@pytest.mark.parametrize(("unit", "speedup"), [("s", "2.00x"), (THROUGHPUT_UNIT, "0.25x")])
def test_result_is_compared_with_the_faster_baseline(unit, speedup):
    result = Result(name="name", value=2, unit=unit, details={})
    assert f"{speedup} the faster baseline" in format_result(result, {"SGLang": 4, "vLLM": 8})


@pytest.mark.parametrize(
    ("name", "expected_seconds"),
    [("short", 2.23), ("context", 3.04), ("agent", 3.32), ("reason", 6.12), ("tail", 1.08)],
)
def test_roofline_matches_an_independent_estimate(name, expected_seconds):
    workload = FORCED_WORKLOADS[f"{name}-1.5b"]
    saved_config = json.loads((SHAPE_DIRECTORY / workload.shape / "config.json").read_text())
    spec = build_model_spec(parse_hf_config(saved_config, {}))
    weight_shapes = WeightSchema(spec, torch.bfloat16).shapes
    seconds = compute_roofline_seconds(workload, weight_shapes, seed=0)
    assert seconds == pytest.approx(expected_seconds, rel=0.03)
