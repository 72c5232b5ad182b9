"""The mixture-of-experts benchmark, on a tiny model."""

import json

from benchmarks import experts
from tests.utils.models import CONFIG, MOE_CONFIGS


def test_dummy_weights_route_tokens_evenly_across_experts(tmp_path, monkeypatch):
    sizes = {
        "num_experts": 16,
        "num_experts_per_tok": 2,
        "num_hidden_layers": 6,
        "mlp_only_layers": [],
        "head_dim": 512,
    }
    config = CONFIG | MOE_CONFIGS["qwen3_moe"] | sizes | {"model_type": "qwen3_moe"}
    (tmp_path / "config.json").write_text(json.dumps(config))
    monkeypatch.setattr(experts, "ROW_COUNTS", (8,))
    monkeypatch.setattr(experts, "PROMPT_LENGTH", 16)
    monkeypatch.setattr(experts, "STEP_COUNT", 4)
    engine_options = {"device": "cpu", "dtype": "float32", "max_running_requests": 8}
    step_result, update_result = experts.measure_moe(tmp_path, engine_options)
    assert 9 < step_result.details["experts_touched"] < 12  # uniform routing gives 10.5
    assert update_result.details["tensors"] == 3 + 6 * (9 + 3 * 16)
