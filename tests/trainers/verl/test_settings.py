"""Which of verl's settings are rejected, ignored or converted, before any engine starts."""

import asyncio

import pytest
import verl
from verl.utils.profiler import DistProfiler, ProfilerConfig
from verl.utils.profiler.config import TorchProfilerToolConfig
from verl.workers.config import (
    CheckpointEngineConfig,
    DistillationTeacherModelConfig,
    HFModelConfig,
    MtpConfig,
    RolloutConfig,
    RolloutQuantizationConfig,
)
from verl.workers.rollout.base import get_rollout_class
from verl.workers.rollout.replica import get_rollout_replica_class

from rollout.engine.model_loader.hub import read_saved_config
from rollout.engine.models.registry import build_model_spec, parse_hf_config
from rollout.trainers.support import TrainerChangedError
from rollout.trainers.verl import VERL
from rollout.trainers.verl.settings import get_trace_directory
from tests.utils.models import make_tiny_model, make_tiny_tokenizer, save_checkpoint

# The two lengths add up to the model's 512 positions.
ROLLOUT_SETTINGS = {"name": "rollout_engine", "prompt_length": 256, "response_length": 256}
FP8_ENGINE_KWARGS = {"rollout_engine": {"quantization": "fp8"}}


def make_adapter(checkpoint, model_settings=None, **rollout_settings):
    model_config = HFModelConfig(path=str(checkpoint), **model_settings or {})
    config = RolloutConfig(**ROLLOUT_SETTINGS | rollout_settings)
    return get_rollout_class("rollout_engine")(config, model_config, None, replica_rank=0)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"response_length": 257}, "response_length 257 exceeds the context of 512"),
        ({"max_model_len": 500}, "exceeds the context of 500"),
        (
            {"model_settings": {"override_config": {"max_position_embeddings": 300}}},
            "exceeds the context of 300",
        ),
        (
            {"quantization": RolloutQuantizationConfig(linear="FP8_BLOCK")},
            "rollout.quantization=.*FP8_BLOCK.*engine_kwargs.rollout_engine.quantization=fp8",
        ),
        ({"quantization": RolloutQuantizationConfig(config_file="a.json")}, "config_file='a.json'"),
        ({"quantization": "fp8"}, "rollout.quantization='fp8'"),
        (
            {"engine_kwargs": FP8_ENGINE_KWARGS, "model_settings": {"lora_rank": 8}},
            "model.lora.merge=False",
        ),
        (
            {"engine_kwargs": FP8_ENGINE_KWARGS, "model_settings": {"lora": {"rank": 8}}},
            "model.lora.merge=False",
        ),
        ({"data_parallel_size": 2}, "rollout.data_parallel_size=2"),
        ({"pipeline_model_parallel_size": 2}, "rollout.pipeline_model_parallel_size=2"),
        ({"logprobs_mode": "raw_logits"}, "rollout.logprobs_mode='raw_logits'"),
        ({"topk_log_probs": 8, "calculate_log_probs": False}, "rollout.topk_log_probs=8"),
        (
            {"topk_log_probs": 8, "calculate_log_probs": True, "logprobs_mode": "raw_logprobs"},
            "rollout.topk_log_probs=8",
        ),
        (
            {"checkpoint_engine": CheckpointEngineConfig(backend="vllm_nccl")},
            "checkpoint_engine.backend='vllm_nccl'",
        ),
        ({"engine_kwargs": {"rollout_engine": {"tp_size": 4}}}, "tp_size=4"),
        ({"engine_kwargs": {"rollout_engine": {"page_sise": 4}}}, "page_sise"),
    ],
)
def test_unsupported_setting_raises_with_its_name(checkpoint, settings, message):
    with pytest.raises(ValueError, match=message):
        make_adapter(checkpoint, **settings)


def test_lora_is_accepted_merged_with_fp8_and_unmerged_without(checkpoint):
    fp8_adapter = make_adapter(
        checkpoint, {"lora_rank": 8, "lora": {"merge": True}}, engine_kwargs=FP8_ENGINE_KWARGS
    )
    unquantized_adapter = make_adapter(checkpoint, {"lora_rank": 8})
    assert fp8_adapter.engine_options["quantization"] == "fp8"
    assert unquantized_adapter.engine_options.get("quantization") is None


def test_mtp_rollout_reads_the_head_from_the_checkpoint(checkpoint):
    mtp_config = MtpConfig(enable=True, enable_rollout=True, speculative_num_steps=2)
    options = make_adapter(checkpoint, load_format="dummy", mtp=mtp_config).engine_options
    assert options["speculative_algorithm"] == "NEXTN"
    assert options["speculative_num_steps"] == 2
    assert options["load_format"] == "auto"
    adapter = make_adapter(checkpoint, mtp=MtpConfig(enable=True))
    assert "speculative_algorithm" not in adapter.engine_options


def test_only_replicas_with_profiled_ranks_record_traces(caplog):
    def get_directories(trainer_profiler=None, **settings):
        """Return the trace directories of two replicas with two ranks each."""
        settings = {"tool": "torch", "enable": True, "save_path": "traces"} | settings
        config = RolloutConfig(
            **ROLLOUT_SETTINGS, tensor_model_parallel_size=2, profiler=ProfilerConfig(**settings)
        )
        return [get_trace_directory(config, rank, trainer_profiler) for rank in range(2)]

    def make_trainer_profiler(is_discrete):
        tool_config = TorchProfilerToolConfig(discrete=is_discrete)
        return DistProfiler(0, ProfilerConfig(tool="torch", enable=True), tool_config)

    assert get_directories() == ["traces", None]
    assert get_directories(ranks=[3]) == [None, "traces"]
    assert get_directories(all_ranks=True) == ["traces", "traces"]
    assert get_directories(make_trainer_profiler(is_discrete=True)) == ["traces", None]
    assert get_directories(make_trainer_profiler(is_discrete=False)) == [None, None]
    assert get_directories(enable=False) == [None, None]
    assert get_directories(tool="nsys") == [None, None]
    assert "rollout.profiler.tool='nsys'" in caplog.text
    assert "rollout.profiler.enable=True" in caplog.text


def test_ignored_setting_is_logged_once(checkpoint, caplog):
    make_adapter(checkpoint)
    assert "no effect" not in caplog.text
    for _ in range(2):
        make_adapter(checkpoint, enforce_eager=True, enable_prefix_caching=False)
    assert caplog.text.count("rollout.enforce_eager") == 1
    assert caplog.text.count("rollout.enable_prefix_caching") == 1


def test_override_config_applies_to_the_engine_model(tmp_path):
    save_checkpoint(make_tiny_model("qwen2"), tmp_path, make_tiny_tokenizer())
    overrides = {"num_hidden_layers": 1, "rms_norm_eps": 0.25}
    adapter = make_adapter(tmp_path, {"override_config": overrides})
    hf_config = parse_hf_config(
        read_saved_config(str(tmp_path), "path"), adapter.engine_options["json_model_override_args"]
    )
    assert build_model_spec(hf_config).layer_count == 1
    assert hf_config.rms_norm_eps == 0.25


def test_plugin_allows_a_top_k_teacher_only_for_this_backend():
    def validate_teacher(backend_name):
        config = DistillationTeacherModelConfig(inference=RolloutConfig(name=backend_name))
        config.validate_and_prepare_for_distillation(use_topk=True, topk=8)

    validate_teacher("rollout_engine")
    with pytest.raises(NotImplementedError):
        validate_teacher("trtllm")


def test_plugin_allows_topk_log_probs_only_for_this_backend():
    settings = {"topk_log_probs": 8, "calculate_log_probs": True}
    assert RolloutConfig(name="rollout_engine", **settings).topk_log_probs == 8
    with pytest.raises(ValueError, match="vLLM rollout only"):
        RolloutConfig(name="sglang", **settings)


def test_installed_version_is_the_tested_one():
    assert verl.__version__ == VERL.tested_version


def test_older_version_raises_with_the_required_one(checkpoint, monkeypatch):
    monkeypatch.setattr(verl, "__version__", "0.9.1")
    with pytest.raises(TrainerChangedError, match=r"needs verl 0\.10\.0 or later, but 0\.9\.1"):
        make_adapter(checkpoint)


def test_reward_model_across_nodes_is_unsupported_and_newer_version_logs_one_warning(
    monkeypatch, caplog
):
    monkeypatch.setattr(verl, "__version__", "0.11.0")
    replica_class = get_rollout_replica_class("rollout_engine")
    for replica_rank in range(2):
        config = RolloutConfig(**ROLLOUT_SETTINGS | {"tensor_model_parallel_size": 2})
        replica = replica_class(replica_rank, config, None, gpus_per_node=1, is_reward_model=True)
        with pytest.raises(ValueError, match="must fit on one node"):
            asyncio.run(replica.launch_servers())
    assert caplog.text.count("tested with verl 0.10.0, but the newer 0.11.0") == 1
