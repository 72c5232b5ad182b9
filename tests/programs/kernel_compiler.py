"""Compiles the Triton kernels for the architectures in `sys.argv`, such as 89, without a GPU.

Each workload runs on the CPU, which records its calls of the reference ops. The calls are then
repeated on the Triton ops with meta tensors, and every launch only compiles its kernel. The program
prints the shared memory of each kernel as JSON. It needs TRITON_INTERPRET=0.
"""

import json
import sys
import tempfile
from functools import partial
from types import SimpleNamespace
from unittest.mock import patch

import torch
from torch.utils._pytree import tree_map_only
from transformers import AutoConfig
from triton.backends.compiler import GPUTarget
from triton.runtime import JITFunction, driver

from rollout import Engine
from rollout.engine.distributed.fused_all_reduce import FusedAllReduce, get_buffer_bytes
from rollout.engine.memory.region import make_meta_arena
from rollout.kernels.gpu.ops import TritonOps
from rollout.kernels.layer_options import NormOptions
from rollout.kernels.reference.ops import ReferenceOps
from rollout.kernels.tables import MAX_CANDIDATE_COUNT, SHARD_SUMMARY_FIELD_COUNT
from tests.utils.hybrid_models import HYBRID_CONFIGS
from tests.utils.kernel_inputs import make_request_state, make_sampler_output, make_token_batch
from tests.utils.models import CONFIG, SMALL_ENGINE_OPTIONS

ENGINE_OPTIONS = SMALL_ENGINE_OPTIONS | {"dtype": "bfloat16", "load_format": "dummy"}
TP_SIZE = 4
SAMPLING_PARAMS = {"n": 2, "max_new_tokens": 2, "top_p": 0.9, "repetition_penalty": 1.1}
LARGEST_TREE_OPTIONS = {
    "speculative_algorithm": "auto",
    "speculative_training_share": 0,
    "speculative_num_steps": 4,
    "speculative_num_draft_tokens": 16,
}
# Head sizes and expert counts are those of published models, since they determine the tile sizes.
DENSE_CONFIG = {
    "model_type": "qwen3",
    "num_attention_heads": 16,
    "num_key_value_heads": 1,
    "head_dim": 128,
}
HYBRID_MOE_CONFIG = HYBRID_CONFIGS["qwen3_next"] | {
    "model_type": "qwen3_next",
    "head_dim": 256,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "num_experts": 512,
    "num_experts_per_tok": 10,
}
# Each workload is a model's config and the engine's options.
WORKLOADS = [
    (DENSE_CONFIG, LARGEST_TREE_OPTIONS),
    (HYBRID_MOE_CONFIG, {"speculative_algorithm": None}),
]


def copy_to_meta_device(tensor):
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def record_calls(model_config, engine_options):
    """Run a rollout on the CPU, and return the equivalent calls of the Triton ops."""
    calls = []

    def record_and_call(triton_op, reference_op, *arguments, **keywords):
        meta_arguments, meta_keywords = tree_map_only(
            torch.Tensor, copy_to_meta_device, (arguments, keywords)
        )
        calls.append(partial(triton_op, *meta_arguments, **meta_keywords))
        return reference_op(*arguments, **keywords)

    recording_ops = {
        name: staticmethod(partial(record_and_call, getattr(TritonOps, name), reference_op))
        for name, reference_op in vars(ReferenceOps).items()
        if isinstance(reference_op, staticmethod)
    }
    with tempfile.TemporaryDirectory() as directory, patch.multiple(ReferenceOps, **recording_ops):
        AutoConfig.for_model(**CONFIG | model_config).save_pretrained(directory)
        with Engine(directory, **ENGINE_OPTIONS | engine_options) as engine:
            engine.rollout(list(range(100)), SAMPLING_PARAMS, top_logprobs_num=2)
    return calls


def make_block_logits_call():
    """Only DFlash calls this op, and a workload has no draft checkpoint."""
    return partial(
        TritonOps.gather_block_logits,
        block_logits=torch.empty(7, 4, 151_936, device="meta"),
        positions=torch.empty(32, dtype=torch.int32, device="meta"),
        first_parent=4,
        accumulate=True,
        out=torch.empty(4, 151_936, device="meta"),
    )


def make_tensor_parallel_calls():
    """The workloads have a single rank."""
    allocate = make_meta_arena()
    token_count = 4
    hidden_size = 5120
    buffer_bytes = get_buffer_bytes(TP_SIZE, hidden_size, torch.bfloat16)
    peers = FusedAllReduce(
        buffers=[allocate(torch.uint8, buffer_bytes) for _ in range(TP_SIZE)],
        memory_owner=None,
        rank=2,
        hidden_size=hidden_size,
        dtype=torch.bfloat16,
        timeout_seconds=300,
    ).peers
    partial_sums = allocate(torch.float32, 2, token_count, hidden_size)
    residual = allocate(torch.bfloat16, token_count, hidden_size)
    norm_arguments = (partial_sums, None, residual, residual[0], 1e-6, residual)
    inputs = {
        "tokens": make_token_batch(rows=[0] * token_count, positions=[0] * token_count),
        "requests": make_request_state(row_count=1),
        "sampled": make_sampler_output(token_count),
    }
    shortlists = allocate(torch.float32, TP_SIZE, token_count, MAX_CANDIDATE_COUNT, 2)
    summaries = allocate(torch.float32, TP_SIZE, token_count, SHARD_SUMMARY_FIELD_COUNT)
    return [
        partial(TritonOps.publish_partial_sums, partial_sums, peers),
        partial(TritonOps.apply_add_rms_norm, *norm_arguments, NormOptions(peers=peers)),
        partial(
            TritonOps.summarize_logits_shard,
            logits=allocate(torch.float32, token_count, 37_984),
            token_ids=range(37_984, 2 * 37_984),
            workspace=allocate(torch.uint8, 1 << 20),
            summaries=summaries[0],
            **inputs,
        ),
        partial(TritonOps.sample_from_summaries, summaries, **inputs),
        partial(
            TritonOps.merge_draft_shortlists,
            shortlists=shortlists,
            top_k=2,
            parents=inputs["tokens"],
            requests=inputs["requests"],
            candidates=shortlists[0],
        ),
    ]


def make_window_slots_call():
    """Only a model with sliding windows calls this op."""
    token_values = torch.empty(32, dtype=torch.int32, device="meta")
    return partial(
        TritonOps.compute_window_slots,
        page_tables=token_values.new_empty(3, 8, 64),
        rows=token_values,
        kv_indices=token_values,
        slots=token_values,
        page_size=16,
        out=token_values.new_empty(3, 32),
    )


def compile_calls(calls, architecture):
    """Return the largest shared memory size, in bytes, of each kernel that `calls` launch."""
    shared_bytes_by_kernel = {}
    compiled_keys = set()
    run_kernel = JITFunction.run

    def compile_kernel(kernel, *arguments, warmup, **keywords):
        # To save time, a kernel is compiled once for each tile size and pipeline depth.
        tile_sizes = [value for name, value in keywords.items() if name.startswith("BLOCK")]
        key = (kernel.__name__, keywords.get("num_stages"), *tile_sizes)
        if key in compiled_keys:
            return
        compiled_keys.add(key)
        metadata = run_kernel(kernel, *arguments, warmup=True, **keywords).metadata
        previous_bytes = shared_bytes_by_kernel.get(metadata.name, 0)
        shared_bytes_by_kernel[metadata.name] = max(previous_bytes, metadata.shared)

    # Triton and the engine cache by device index, so each architecture has its own index.
    mock_driver = SimpleNamespace(
        get_current_device=lambda: architecture,
        get_current_stream=lambda _device: 0,
        get_current_target=lambda: GPUTarget("cuda", architecture, warp_size=32),
    )
    major, minor = divmod(architecture, 10)
    properties = SimpleNamespace(
        major=major, minor=minor, multi_processor_count=128, total_memory=24 << 30
    )
    driver.set_active(mock_driver)
    with (
        patch.object(JITFunction, "run", compile_kernel),
        patch.multiple(
            torch.cuda,
            is_initialized=lambda: True,
            current_device=lambda: architecture,
            get_device_properties=lambda _index: properties,
        ),
    ):
        for call in calls:
            call()
    return shared_bytes_by_kernel


def main(architectures):
    calls = [call for workload in WORKLOADS for call in record_calls(*workload)]
    calls.append(make_block_logits_call())
    calls.append(make_window_slots_call())
    calls += make_tensor_parallel_calls()
    print(json.dumps({name: compile_calls(calls, int(name)) for name in architectures}))


if __name__ == "__main__":
    main(sys.argv[1:])
