"""Formats tuning results as a table."""

from rollout.autotune.search import TuningResult
from rollout.kernels.tuned_configs import AttentionEntry, AttentionShape, GemmShape, TunedEntry

ROW_FORMAT = "{:>11}  {:>10}  {:>8}  {:>7}  {}"


def format_results(results: list[TuningResult]) -> str:
    """`results` are those of one shape."""
    lines = [
        _describe_shape(results[0].shape),
        ROW_FORMAT.format("rows", "default us", "best us", "speedup", "best configuration"),
    ]
    for result in results:
        min_row_count, max_row_count = result.row_range
        line = ROW_FORMAT.format(
            f"{min_row_count}-{max_row_count}",
            f"{result.default_seconds * 1e6:.1f}",
            f"{result.best_seconds * 1e6:.1f}",
            f"{result.default_seconds / result.best_seconds:.2f}x",
            "default" if result.best_entry is None else _describe_choice(result.best_entry),
        )
        lines.append(line)
    reasons = {
        _describe_choice(entry): reason for result in results for entry, reason in result.rejections
    }
    lines += [f"Rejected {choice}: {reason}" for choice, reason in reasons.items()]
    return "\n".join(lines)


def _describe_shape(shape: GemmShape | AttentionShape) -> str:
    if isinstance(shape, AttentionShape):
        return (
            f"Attention, {shape.kv_head_count} KV heads of size {shape.head_size}, up to "
            f"{shape.query_count} queries per KV head"
        )
    if shape.is_swiglu:
        return f"SwiGLU GEMM, N={shape.N}, K={shape.K}"
    return f"GEMM and norm, N={shape.N}, K={shape.K}"


def _describe_choice(entry: TunedEntry) -> str:
    if isinstance(entry, AttentionEntry):
        block_m, block_n, num_stages, num_warps = entry.choice
        return f"{block_m}x{block_n}, stages={num_stages}, warps={num_warps}"
    config = entry.choice.config
    if config is None:
        return "cuBLAS"
    return (
        f"{entry.choice.kernel} {config.block_m}x{config.block_n}x{config.block_k}, "
        f"stages={config.num_stages}, split_k={config.split_k}"
    )
