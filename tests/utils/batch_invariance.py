"""Runs the same tokens through every code path of each batch-invariant Triton op.

Each `find_*_differences` function returns a message for every path whose result is not bitwise
equal to that of the first path.
"""

from dataclasses import replace

import numpy as np
import torch

from rollout.engine.attention.planner import plan_decode_attention, plan_prefill_attention
from rollout.kernels import tuning
from rollout.kernels.gpu.gemm_large_m import run_large_m_gemm
from rollout.kernels.gpu.gemm_swiglu import run_swiglu_gemm
from rollout.kernels.gpu.launch import get_current_profile
from rollout.kernels.ops import get_ops
from rollout.kernels.tables import AttentionMetadata, LayerKV, SplitKVOutputs
from tests.utils.kernel_inputs import (
    PAGE_SIZE,
    make_nan_tensor,
    make_random_weight,
    make_token_batch,
    make_workspace,
)
from tests.utils.kernels import DEVICE, HALF_DTYPE, REFERENCE_OPS, assert_close, copy_to_device
from tests.utils.paged_attention import (
    compute_expected_attention,
    get_causal_key_indices,
    make_paged_kv,
)
from tests.utils.scheduling import GPU_LIKE_CONFIG

BATCH_INVARIANT_OPS = get_ops(torch.device("cuda"), batch_invariant=True)
# In descending order, so that the first result covers the tokens of all others.
TOKEN_COUNTS = [1000, 300, 100, 40, 20, 1] if DEVICE == "cuda" else [70, 1]
# The M with which each GemmConfig is run.
CONFIG_TOKEN_COUNT = 70


def find_model_differences(spec):
    """Check every op at the shapes of the model `spec`."""
    head_shape = (spec.head_count, spec.kv_head_count, spec.head_size)
    sliding_window = spec.layers[0].attention.sliding_window
    return [
        *find_linear_differences(N=spec.qkv_size, K=spec.hidden_size),
        *find_linear_differences(N=spec.hidden_size, K=spec.query_size),
        *find_linear_differences(N=spec.hidden_size, K=spec.intermediate_size),
        *find_swiglu_differences(N=spec.intermediate_size, K=spec.hidden_size, has_bias=False),
        *find_logits_differences(spec.vocab_size, spec.hidden_size),
        *find_norm_and_rope_differences(spec.hidden_size, *head_shape),
        *find_attention_differences(
            *head_shape, sliding_window, lengths=[513, 770, 4700, 40], prefix_length=496
        ),
    ]


def find_linear_differences(N, K):
    x, weight = _make_gemm_operands(N, K)
    workspace = copy_to_device(make_workspace())
    results = {}
    for M in TOKEN_COUNTS:
        # Python's sum adds the partial sums from left to right, as the kernels do.
        results[f"M={M}"] = sum(BATCH_INVARIANT_OPS.run_linear(x[:M], weight, workspace))
    expected = x.float() @ weight.float().T
    assert_close(results[f"M={len(x)}"].to(HALF_DTYPE), expected.to(HALF_DTYPE))

    split_k = tuning.select_split_k(weight, get_current_profile())
    for config in tuning.list_large_m_configs(CONFIG_TOKEN_COUNT, N, split_k):
        partial_sums = copy_to_device(make_nan_tensor(config.split_k, CONFIG_TOKEN_COUNT, N))
        run_large_m_gemm(x[:CONFIG_TOKEN_COUNT], weight, partial_sums, split_k, config)
        results[config] = sum(partial_sums)
    return _describe_differences(f"run_linear(N={N}, K={K})", results)


def find_swiglu_differences(N, K, has_bias):
    x, weight = _make_gemm_operands(2 * N, K)
    bias = copy_to_device(torch.randn(2 * N).to(HALF_DTYPE)) if has_bias else None
    results = {}
    for M in TOKEN_COUNTS:
        out = copy_to_device(make_nan_tensor(M, N, dtype=HALF_DTYPE))
        BATCH_INVARIANT_OPS.run_swiglu_linear(x[:M], weight, bias, workspace=None, out=out)
        results[f"M={M}"] = out
    for config in tuning.SWIGLU_TILE_COSTS:
        out = copy_to_device(make_nan_tensor(CONFIG_TOKEN_COUNT, N, dtype=HALF_DTYPE))
        run_swiglu_gemm(x[:CONFIG_TOKEN_COUNT], weight, bias, out, config)
        results[config] = out

    expected = copy_to_device(make_nan_tensor(len(x), N))
    fp32_bias = bias.float() if has_bias else None
    REFERENCE_OPS.run_swiglu_linear(x.float(), weight.float(), fp32_bias, None, expected)
    assert_close(results[f"M={len(x)}"], expected.to(HALF_DTYPE))
    return _describe_differences(f"run_swiglu_linear(N={N}, K={K})", results)


def find_logits_differences(vocab_size, hidden_size):
    x, weight = _make_gemm_operands(vocab_size, hidden_size)
    results = {}
    for M in TOKEN_COUNTS:
        out = copy_to_device(make_nan_tensor(M, vocab_size))
        BATCH_INVARIANT_OPS.compute_logits(x[:M], weight, out)
        results[f"M={M}"] = out
    expected = x.float() @ weight.float().T
    torch.testing.assert_close(results[f"M={len(x)}"], expected, atol=2e-4, rtol=0)
    return _describe_differences(f"compute_logits(N={vocab_size}, K={hidden_size})", results)


def find_norm_and_rope_differences(hidden_size, head_count, kv_head_count, head_size):
    """Pass the preceding GEMM's result as five partial sums, and as their sum."""
    token_count = 9
    qkv_size = (head_count + 2 * kv_head_count) * head_size
    hidden_sums = copy_to_device(torch.randn(5, token_count, hidden_size))
    qkv_sums = copy_to_device(torch.randn(5, token_count, qkv_size))
    cos_sin = copy_to_device(torch.randn(token_count, head_size))
    residual = copy_to_device(torch.randn(token_count, hidden_size).to(HALF_DTYPE))
    norm_weight = copy_to_device(torch.randn(hidden_size).to(HALF_DTYPE))
    qk_norm_weights = copy_to_device(torch.randn(2, head_size).to(HALF_DTYPE))
    slots = torch.arange(token_count, dtype=torch.int32, device=DEVICE)
    inputs_by_path = {
        "split_k=5": (hidden_sums, qkv_sums),
        "split_k=1": (sum(hidden_sums)[None], sum(qkv_sums)[None]),
    }

    norm_results = {}
    rope_results = {}
    for path, (norm_input, rope_input) in inputs_by_path.items():
        norm_results[path] = torch.empty_like(residual)
        BATCH_INVARIANT_OPS.apply_add_rms_norm(
            norm_input, None, residual.clone(), norm_weight, 1e-6, norm_results[path]
        )
        k, v = copy_to_device(
            make_nan_tensor(2, 1, kv_head_count, PAGE_SIZE, head_size, dtype=HALF_DTYPE)
        )
        queries = copy_to_device(
            make_nan_tensor(token_count, head_count, head_size, dtype=HALF_DTYPE)
        )
        BATCH_INVARIANT_OPS.apply_rope_and_store_kv(
            rope_input, None, qk_norm_weights, 1e-6, cos_sin, slots, LayerKV(k=k, v=v), queries
        )
        rope_results[path] = queries
    return [
        *_describe_differences("apply_add_rms_norm", norm_results),
        *_describe_differences("apply_rope_and_store_kv", rope_results),
    ]


def find_attention_differences(
    head_count, kv_head_count, head_size, sliding_window, lengths, prefix_length
):
    """Attend from the last three tokens of each row. All rows except the last share a prefix."""
    kv, page_table = make_paged_kv(lengths, kv_head_count, head_size, HALF_DTYPE, prefix_length)
    device_kv, device_page_table = copy_to_device((kv, page_table))
    row_count = len(lengths)
    rows = np.arange(row_count)
    tile_tokens = BATCH_INVARIANT_OPS.get_max_tile_tokens(
        head_count // kv_head_count, is_prefill=True
    )
    all_queries = torch.randn(row_count, 3, head_count, head_size).to(HALF_DTYPE)
    all_positions = np.array(lengths)[:, None] + [-3, -2, -1]

    def run_attention(queries, positions, metadata):
        tokens = make_token_batch(rows=[0] * positions.size, positions=positions.ravel().tolist())
        queries = queries.flatten(0, 1).contiguous()
        queries, tokens, metadata = copy_to_device((queries, tokens, metadata))
        out = torch.full_like(queries, torch.nan)
        BATCH_INVARIANT_OPS.run_paged_attention(
            queries, device_kv, device_page_table, tokens, metadata, sliding_window, out
        )
        return out.cpu().view(*positions.shape, head_count, head_size)

    def run_prefill():
        items = plan_prefill_attention(rows, all_positions[:, 0], [3] * row_count, tile_tokens)
        metadata = AttentionMetadata(tile_items=torch.from_numpy(items))
        return run_attention(all_queries, all_positions, metadata)

    def run_decode(node_count, parallel_item_count, use_cascade=False, batch_size=row_count):
        config = replace(
            GPU_LIKE_CONFIG,
            is_deterministic=True,
            use_cuda_graphs=False,
            decode_tile_tokens=tile_tokens,
            parallel_row_item_count=parallel_item_count,
        )
        prefix_ids = np.zeros_like(rows)
        if use_cascade:
            prefix_ids[:-1] = 1
        items = plan_decode_attention(
            rows, np.array(lengths), prefix_ids, prefix_ids * prefix_length, config, node_count
        )
        if use_cascade and tile_tokens >= 2 * node_count:
            assert len(items.prefix_items) > 0
        split_counts = np.pad(items.kv_split_counts, (0, batch_size - row_count))
        split_shape = (batch_size * node_count, int(split_counts.max()), head_count)
        metadata = AttentionMetadata(
            tile_items=torch.from_numpy(items.prefix_items),
            row_items=torch.from_numpy(items.row_items),
            split_outputs=SplitKVOutputs(
                split_counts=torch.from_numpy(split_counts).int(),
                outputs=make_nan_tensor(*split_shape, head_size),
                lse=make_nan_tensor(*split_shape, 2),
            ),
            node_count=node_count,
        )
        batch_rows = np.arange(batch_size) % row_count
        outputs = []
        for first_token in range(0, 3, node_count):
            step = slice(first_token, first_token + node_count)
            queries = all_queries[batch_rows, step].transpose(0, 1)
            outputs.append(run_attention(queries, all_positions[batch_rows, step].T, metadata))
        return torch.cat(outputs).transpose(0, 1)[:row_count]

    results = {
        "split-KV decode": run_decode(node_count=1, parallel_item_count=999),
        "prefill": run_prefill(),
        "unsplit draft chain": run_decode(node_count=3, parallel_item_count=1),
        "cascade draft chain": run_decode(node_count=3, parallel_item_count=999, use_cascade=True),
    }
    if DEVICE == "cuda":
        results |= {
            "unsplit decode": run_decode(node_count=1, parallel_item_count=1),
            "cascade decode": run_decode(node_count=1, parallel_item_count=999, use_cascade=True),
            "large-batch decode": run_decode(
                node_count=1, parallel_item_count=2 * row_count, batch_size=300
            ),
        }
    key_indices = get_causal_key_indices(all_positions.ravel().tolist(), sliding_window)
    expected = compute_expected_attention(
        all_queries.flatten(0, 1), kv, page_table, rows.repeat(3), key_indices
    )
    assert_close(results["prefill"].flatten(0, 1), expected)
    description = f"run_paged_attention({head_count=}, {kv_head_count=}, {head_size=})"
    return _describe_differences(description, results)


def _make_gemm_operands(N, K):
    x = torch.randn(max(TOKEN_COUNTS), K).to(HALF_DTYPE)
    weight = make_random_weight(N, K).to(HALF_DTYPE)
    return copy_to_device((x, weight))


def _describe_differences(op_description, results_by_path):
    """Compare each result with the first, on the tokens that both have."""
    (first_path, expected), *other_results = results_by_path.items()
    messages = []
    for path, actual in other_results:
        is_different = actual[: len(expected)] != expected[: len(actual)]
        if is_different.any():
            messages.append(
                f"{op_description}: {path} differs from {first_path} in "
                f"{int(is_different.sum())} of {is_different.numel()} values"
            )
    return messages
