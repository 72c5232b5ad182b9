"""The GPU ops of an engine that has tuned configurations."""

import torch
from torch import Tensor

from rollout.kernels.gpu import attention, linear
from rollout.kernels.gpu.gemm_large_m import run_large_m_gemm
from rollout.kernels.gpu.gemm_small_m import run_small_m_gemm
from rollout.kernels.gpu.gemm_swiglu import apply_swiglu, run_swiglu_gemm
from rollout.kernels.gpu.ops import TritonOps
from rollout.kernels.layer_options import Activation
from rollout.kernels.ops import GemmOperand
from rollout.kernels.tables import AttentionMetadata, LayerKV, TokenBatch
from rollout.kernels.tuned_configs import (
    AttentionShape,
    GemmChoice,
    GemmShape,
    TunedConfigs,
    TunedEntry,
    get_dtype_name,
    pad_query_count,
)
from rollout.kernels.tuning import AttentionConfig
from rollout.kernels.workspace import view_workspace


class TunedTritonOps(TritonOps):
    """A shape or row count without an entry runs like `TritonOps`."""

    def __init__(self, tuned_configs: TunedConfigs) -> None:
        self._entries: dict[GemmShape | AttentionShape, list[TunedEntry]] = {}
        for entry in tuned_configs.entries:
            self._entries.setdefault(entry.shape, []).append(entry)

    def run_linear(self, x: GemmOperand, weight: GemmOperand, workspace: Tensor) -> Tensor:
        assert isinstance(x, Tensor) and isinstance(weight, Tensor)
        choice = self._find_gemm_choice(x, len(weight), is_swiglu=False)
        if choice is None:
            return linear.run_linear(x, weight, workspace)
        config = choice.config
        if config is None:
            return linear.run_cublas_gemm(x, weight, workspace)[None]
        partial_sums = view_workspace(workspace, torch.float32, config.split_k, len(x), len(weight))
        if choice.kernel == "small_m":
            run_small_m_gemm(x, weight, None, partial_sums, config, is_swiglu=False)
        else:
            run_large_m_gemm(x, weight, partial_sums, config.split_k, config)
        return partial_sums

    def run_swiglu_linear(
        self,
        x: GemmOperand,
        weight: GemmOperand,
        bias: Tensor | None,
        workspace: Tensor,
        out: Tensor,
        activation: Activation = "silu",
    ) -> None:
        assert isinstance(x, Tensor) and isinstance(weight, Tensor)
        choice = self._find_gemm_choice(x, out.shape[1], is_swiglu=True)
        if choice is None or bias is not None:  # A bias needs more shared memory than was timed.
            linear.run_swiglu_linear(x, weight, bias, workspace, out, activation)
        elif choice.config is None:
            apply_swiglu(linear.run_cublas_gemm(x, weight, workspace), None, out, activation)
        elif choice.kernel == "small_m":
            run_small_m_gemm(
                x, weight, None, out, choice.config, is_swiglu=True, activation=activation
            )
        else:
            run_swiglu_gemm(x, weight, None, out, choice.config, activation)

    def run_paged_attention(  # type: ignore[override]  # It has only the arguments of KernelOps.
        self,
        queries: Tensor,
        kv: LayerKV,
        page_table: Tensor,
        tokens: TokenBatch,
        metadata: AttentionMetadata,
        sliding_window: int,
        out: Tensor,
    ) -> None:
        token_count, head_count, head_size = queries.shape
        kv_head_count = kv.k.shape[1]
        shape = AttentionShape(
            dtype=get_dtype_name(kv.k.dtype),
            kv_head_count=kv_head_count,
            head_size=head_size,
            query_count=pad_query_count(metadata.node_count * head_count // kv_head_count),
        )
        choice = self._find_choice(shape, token_count // metadata.node_count)
        assert not isinstance(choice, GemmChoice)
        attention.run_paged_attention(
            queries, kv, page_table, tokens, metadata, sliding_window, out, tuned_row_config=choice
        )

    def _find_gemm_choice(self, x: Tensor, N: int, is_swiglu: bool) -> GemmChoice | None:
        M, K = x.shape
        shape = GemmShape(dtype=get_dtype_name(x.dtype), N=N, K=K, is_swiglu=is_swiglu)
        choice = self._find_choice(shape, M)
        assert not isinstance(choice, AttentionConfig)
        return choice

    def _find_choice(
        self, shape: GemmShape | AttentionShape, row_count: int
    ) -> GemmChoice | AttentionConfig | None:
        for entry in self._entries.get(shape, ()):
            if entry.min_row_count <= row_count <= entry.max_row_count:
                return entry.choice
        return None
