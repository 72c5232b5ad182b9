"""The GEMMs of a model's dense layers, with random inputs."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from rollout.autotune.search import RowRange, Trial, TrialFactory, make_row_ranges
from rollout.engine.layers.spec import MLPSpec, ModelSpec, MoESpec
from rollout.kernels.ops import KernelOps, get_ops
from rollout.kernels.tuned_configs import (
    GemmEntry,
    GemmShape,
    TunedEntry,
    collect_entries,
    get_dtype_name,
)
from rollout.kernels.tuning import get_device_profile
from rollout.kernels.tuning_candidates import list_gemm_candidates
from rollout.kernels.workspace import SPLIT_K_WORKSPACE_BYTES

# The padded token counts of decode steps, more sparsely above 512.
ROW_COUNTS = (16, 32, 48, 64, 128, 192, 256, 320, 384, 448, 512, 640, 768, 1024, 1536, 2048)
# A step reads each weight from memory. So the launches alternate among more than fits in L2.
MIN_WEIGHT_BYTES = 256 << 20
MAX_WEIGHT_COUNT = 16
NORM_EPSILON = 1e-6


@dataclass(frozen=True, kw_only=True)
class GemmWorkload:
    shape: GemmShape
    dtype: torch.dtype
    device: torch.device

    @property
    def row_ranges(self) -> list[RowRange]:
        return make_row_ranges(ROW_COUNTS)

    def list_candidates(self, row_range: RowRange) -> list[GemmEntry]:
        profile = get_device_profile(self.device)
        return [
            GemmEntry(shape=self.shape, choice=choice, **row_range._asdict())
            for choice in list_gemm_candidates(self.shape, row_range.max_row_count, profile)
        ]

    def allocate_inputs(self) -> TrialFactory:
        return _GemmInputs(self.shape, self.dtype, self.device).make_trial


class _GemmInputs:
    def __init__(self, shape: GemmShape, dtype: torch.dtype, device: torch.device) -> None:
        max_row_count = ROW_COUNTS[-1]
        weight_row_count = 2 * shape.N if shape.is_swiglu else shape.N
        weight_bytes = weight_row_count * shape.K * dtype.itemsize
        weight_count = min(math.ceil(MIN_WEIGHT_BYTES / weight_bytes), MAX_WEIGHT_COUNT)
        self._is_swiglu = shape.is_swiglu
        self._x = torch.randn(max_row_count, shape.K, dtype=dtype, device=device)
        self._weights = self._x.new_empty(weight_count, weight_row_count, shape.K)
        self._weights.normal_(std=shape.K**-0.5)
        self._out = self._x.new_zeros(max_row_count, shape.N)
        self._residual = torch.zeros_like(self._out)
        self._norm_weight = self._x.new_ones(shape.N)
        output_bytes = max_row_count * weight_row_count * torch.float32.itemsize
        workspace_bytes = max(output_bytes, SPLIT_K_WORKSPACE_BYTES)
        self._workspace = torch.empty(workspace_bytes, dtype=torch.uint8, device=device)

    def make_trial(self, row_count: int, entry: TunedEntry | None) -> Trial:
        tuned_configs = collect_entries([] if entry is None else [entry])
        ops = get_ops(self._x.device, tuned_configs=tuned_configs)
        out = self._out[:row_count]

        def compute_result() -> Tensor:
            self._workspace.fill_(0xFF)  # NaN in every floating-point dtype
            out.fill_(torch.nan)
            return self._run_gemm(ops, row_count, 0).sum(0, dtype=torch.float32)

        def launch_kernels(index: int) -> None:
            partial_sums = self._run_gemm(ops, row_count, index)
            if not self._is_swiglu:  # The next kernel pays for split-K and for an fp32 result.
                residual = self._residual[:row_count]
                ops.apply_add_rms_norm(
                    partial_sums, None, residual, self._norm_weight, NORM_EPSILON, out
                )

        return Trial(
            row_count=row_count,
            entry=entry,
            compute_result=compute_result,
            launch_kernels=launch_kernels,
        )

    def _run_gemm(self, ops: KernelOps, row_count: int, index: int) -> Tensor:
        """Return the partial sums of the result."""
        x = self._x[:row_count]
        weight = self._weights[index % len(self._weights)]
        if not self._is_swiglu:
            return ops.run_linear(x, weight, self._workspace)
        out = self._out[:row_count]
        ops.run_swiglu_linear(x, weight, None, self._workspace, out)
        return out[None]


def list_gemm_workloads(
    spec: ModelSpec, dtype: torch.dtype, device: torch.device
) -> list[GemmWorkload]:
    """`spec` is one rank's shard. FP8 weights and the generic backend have other GEMMs."""
    if spec.is_quantized or spec.transformers_config is not None:
        return []
    ffns = [layer.ffn for layer in spec.layers]
    mlps = [ffn.shared_expert if isinstance(ffn, MoESpec) else ffn for ffn in ffns]
    mlp_sizes = [mlp.intermediate_size for mlp in mlps if isinstance(mlp, MLPSpec)]
    projection_sizes = []  # of the outputs of the layers that read the hidden state
    reduced_sizes = list(mlp_sizes)  # of the inputs of the layers that write it
    if spec.latent is None:
        projection_sizes.append(spec.qkv_size)
        reduced_sizes.append(spec.query_size)
    if spec.gated_delta is not None:
        projection_sizes.append(spec.gated_delta.projection_size)
        reduced_sizes.append(spec.gated_delta.value_size)
    if spec.tp_size > 1:
        # The choice also changes the size of an all-reduce, which one GPU cannot time.
        reduced_sizes = []

    name = get_dtype_name(dtype)
    hidden_size = spec.hidden_size
    shapes = [
        *(GemmShape(dtype=name, N=N, K=hidden_size, is_swiglu=False) for N in projection_sizes),
        *(GemmShape(dtype=name, N=hidden_size, K=K, is_swiglu=False) for K in reduced_sizes),
        *(GemmShape(dtype=name, N=N, K=hidden_size, is_swiglu=True) for N in mlp_sizes),
    ]
    return [
        GemmWorkload(shape=shape, dtype=dtype, device=device) for shape in dict.fromkeys(shapes)
    ]
