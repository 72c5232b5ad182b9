"""Memory as the CUDA driver reports it, and the lifetime of CUDA graphs.

These tests need exclusive use of the GPU.
"""

import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch

from rollout import Engine
from rollout.engine.device.cuda_graph import CudaGraphCache
from rollout.engine.device.stream import DeviceStream, get_blas_workspace_pool
from rollout.engine.spec_decode.eagle.initialization import build_default_config
from rollout.engine.spec_decode.training.model import TrainableDraftModel
from rollout.engine.spec_decode.training.sizes import estimate_session_bytes
from tests.utils.assertions import assert_matches
from tests.utils.models import SMALL_ENGINE_OPTIONS, make_random_prompts, make_tiny_model
from tests.utils.stepping import get_core, get_model_info

pytestmark = pytest.mark.gpu

MIB = 1 << 20
LARGE_KV_OPTIONS = {
    "device": "cuda",
    "max_total_tokens": None,
    "kv_cache_bytes": 1024 * MIB,
    "json_model_override_args": {"max_position_embeddings": 32768},
}
FILL_GPU_PROGRAM = """
import sys, torch
size_bytes = torch.cuda.mem_get_info()[0] - (256 << 20)
tensor = torch.empty(size_bytes, dtype=torch.uint8, device="cuda")
print("allocated", flush=True)
sys.stdin.read()
"""


def get_free_bytes():
    torch.cuda.synchronize()
    free_bytes, _ = torch.cuda.mem_get_info()
    return free_bytes


def cache_unused_block(size_bytes):
    """Allocate and free a tensor, whose memory stays in torch's caching allocator."""
    torch.empty(size_bytes, dtype=torch.uint8, device="cuda")


def get_graphs(engine):
    """Return the graph objects themselves, so that a recapture under the same key is detected."""
    return dict(get_core(engine).model_runner.graph_cache._graphs)


def get_workspace_pool_segments(engine):
    return get_blas_workspace_pool(engine.device).snapshot()


@contextmanager
def fill_gpu_from_another_process():
    torch.cuda.empty_cache()
    command = [sys.executable, "-c", FILL_GPU_PROGRAM]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as process:
        assert process.stdout.readline() == "allocated\n"
        yield


def test_resume_without_enough_memory_raises_and_can_be_retried(make_engine, policy):
    engine = make_engine(**LARGE_KV_OPTIONS)
    engine.release_memory_occupation()
    with fill_gpu_from_another_process():
        initial_free_bytes = get_free_bytes()
        for _ in range(3):
            with pytest.raises(
                torch.OutOfMemoryError, match=r"needs [\d,]+ bytes.* [\d,]+ are free"
            ):
                engine.resume_memory_occupation()
        assert get_free_bytes() >= initial_free_bytes
        with pytest.raises(RuntimeError, match="released"):
            engine.update_weights_from_tensor(policy.state_dict())
        with pytest.raises(torch.OutOfMemoryError):
            make_engine(**LARGE_KV_OPTIONS)
    with engine.awake(policy):
        assert_matches(engine, policy)


def test_resume_reclaims_memory_cached_by_trainer(make_engine, policy):
    engine = make_engine(**LARGE_KV_OPTIONS)
    engine.release_memory_occupation()
    torch.cuda.empty_cache()
    cache_unused_block(get_free_bytes() - 256 * MIB)
    assert get_free_bytes() < 512 * MIB
    with engine.awake(policy):
        assert_matches(engine, policy)


def test_draft_training_capture_reclaims_cached_memory(make_engine, monkeypatch):
    engine = make_engine(device="cuda", speculative_algorithm="auto", speculative_training_share=0)
    engine.rollout(make_random_prompts(20), max_new_tokens=20)
    original_train_step = TrainableDraftModel.train_step

    def train_and_fill_cache(*args, **kwargs):
        original_train_step(*args, **kwargs)
        if torch.cuda.is_current_stream_capturing():
            cache_unused_block(256 * MIB)
        else:
            cache_unused_block(get_free_bytes() - 64 * MIB)

    monkeypatch.setattr(TrainableDraftModel, "train_step", train_and_fill_cache)
    engine.train_draft(0)
    assert get_core(engine).speculator.trainer.step_count == 1


def test_draft_training_stays_within_its_estimate_and_frees_its_memory(make_engine):
    sizes = {"hidden_size": 1024, "intermediate_size": 3072, "head_dim": 128}
    engine = make_engine(
        device="cuda",
        dtype="bfloat16",
        load_format="dummy",
        json_model_override_args=sizes,
        speculative_algorithm="auto",
        speculative_training_share=0,
    )
    engine.rollout(make_random_prompts(20), max_new_tokens=20)
    engine.train_draft(0)  # creates the libraries' workspaces
    reserved_bytes = torch.cuda.memory_reserved()
    torch.cuda.reset_peak_memory_stats()
    engine.train_draft(0.5)

    draft_config = build_default_config(get_model_info(engine).spec, engine.vocab_limit)
    resolved_config = get_core(engine).resolved_config
    estimated_bytes = estimate_session_bytes(
        draft_config.build_training_spec(), torch.bfloat16, resolved_config
    )
    peak_bytes = torch.cuda.max_memory_reserved() - reserved_bytes
    assert estimated_bytes / 2 < peak_bytes <= estimated_bytes
    assert torch.cuda.memory_reserved() <= reserved_bytes + 4 * MIB


def test_graphs_use_new_weights_after_update(make_engine, policy, other_policy):
    engine = make_engine(device="cuda")

    def get_weight_addresses():
        table = get_core(engine).model_runner.weights.table
        return {name: weight.data_ptr() for name, weight in table.tensors.items()}

    assert_matches(engine, policy)
    expected_graphs = get_graphs(engine)
    expected_addresses = get_weight_addresses()
    assert expected_graphs
    engine.update_weights_from_tensor(
        {name: weight.cuda() for name, weight in other_policy.state_dict().items()}
    )
    assert_matches(engine, other_policy)
    engine.release_memory_occupation()
    with engine.awake(policy):
        assert_matches(engine, policy)
    assert get_weight_addresses() == expected_addresses
    assert get_graphs(engine) == expected_graphs


def test_graphs_stay_valid_after_trainer_clears_cublas_workspaces(make_engine, policy):
    engine = make_engine(device="cuda")
    for _ in range(2):
        assert_matches(engine, policy)
        torch._C._cuda_clearCublasWorkspaces()
        torch.cuda.empty_cache()
    assert sum(segment["total_size"] for segment in get_workspace_pool_segments(engine)) >= MIB


def test_cublas_workspace_stays_in_private_pool_after_graph_is_discarded():
    stream = DeviceStream(torch.device("cuda", torch.cuda.current_device()))
    graph_cache = CudaGraphCache(stream)
    with stream.activate():
        matrix = torch.ones(64, 64, device=stream.device)
        result = torch.empty_like(matrix)
        graph_cache.run_step("matmul", lambda: torch.mm(matrix, matrix, out=result))
        stream.synchronize()
        graph_cache.discard_graph("matmul")
        expected_bytes = torch.cuda.memory_allocated()
        torch.mm(matrix, matrix, out=result)  # This would allocate a missing workspace.
        assert torch.cuda.memory_allocated() == expected_bytes


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_update_converts_weights_from_another_gpu(make_engine, other_policy):
    engine = make_engine(device="cuda:0")
    weights = other_policy.state_dict()
    engine.update_weights_from_tensor(
        {name: weight.to("cuda:1", torch.float64) for name, weight in weights.items()}
    )
    assert_matches(engine, other_policy)


def test_update_waits_for_work_on_trainer_stream(make_engine, other_policy):
    engine = make_engine(device="cuda")
    final_weights = {name: weight.cuda() for name, weight in other_policy.state_dict().items()}
    sent_weights = {name: torch.zeros_like(weight) for name, weight in final_weights.items()}
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)
        for name, weight in sent_weights.items():
            weight.copy_(final_weights[name])
        engine.update_weights_from_tensor(sent_weights)
    assert_matches(engine, other_policy)


@pytest.mark.parametrize("variable", ["PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF"])
def test_release_frees_memory_with_expandable_segments(checkpoint, variable):
    result = subprocess.run(
        [sys.executable, "-m", "tests.engine.memory.test_gpu_memory", checkpoint],
        cwd=Path(__file__).parents[3],
        env=os.environ | {variable: "expandable_segments:True"},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert result.returncode == 0, result.stderr


def check_release_and_resume(checkpoint):
    """Run two sleep and wake cycles, and return the engine without shutting it down."""
    policy = make_tiny_model()
    matrix = torch.ones(64, 64, device="cuda")
    (matrix @ matrix).sum().item()  # Loads cuBLAS before the baseline is measured.
    baseline_free_bytes = get_free_bytes()
    engine = Engine(checkpoint, **SMALL_ENGINE_OPTIONS | LARGE_KV_OPTIONS)
    graphs_by_cycle = []
    for _ in range(2):
        with engine.awake(policy):
            prompts = make_random_prompts(20)
            assert_matches(engine, policy, prompts, n=64, temperature=1, max_new_tokens=4)
            awake_bytes = baseline_free_bytes - get_free_bytes()
            assert awake_bytes > 1000 * MIB, awake_bytes
        remaining_bytes = baseline_free_bytes - get_free_bytes()
        assert remaining_bytes < 256 * MIB, remaining_bytes
        graphs_by_cycle.append(get_graphs(engine))
    assert graphs_by_cycle[0]
    assert graphs_by_cycle[0] == graphs_by_cycle[1]
    return engine


if __name__ == "__main__":
    # The process must also exit cleanly while an engine is alive.
    live_engine = check_release_and_resume(sys.argv[1])
