"""The configurations of the expert GEMMs, fitted on an H100."""

import math

from torch import Tensor

from rollout.kernels.tuning import (
    DeviceProfile,
    GemmConfig,
    fit_stages,
    look_up_config,
    supports_triton_gemms,
)

# For MoE, M is the mean number of tokens for each expert. `block_m` is about twice that, so that
# few experts need a second tile.
MOE_GATE_UP_CONFIGS = {
    8: GemmConfig(block_m=16, block_n=32, block_k=128, num_stages=4),
    16: GemmConfig(block_m=32, block_n=32, block_k=128, num_stages=4),
    40: GemmConfig(block_m=64, block_n=64, block_k=64, num_stages=4),
    math.inf: GemmConfig(block_m=128, block_n=128, block_k=64, num_stages=4, num_warps=8),
}
MOE_DOWN_CONFIGS = {
    8: GemmConfig(block_m=16, block_n=64, block_k=128, num_stages=3),
    16: GemmConfig(block_m=32, block_n=128, block_k=64, num_stages=3),
    40: GemmConfig(block_m=64, block_n=128, block_k=64, num_stages=3),
    math.inf: GemmConfig(block_m=128, block_n=128, block_k=64, num_stages=3),
}


def select_moe_config(
    x: Tensor, tokens_per_expert: float, profile: DeviceProfile, is_swiglu: bool
) -> GemmConfig:
    if not supports_triton_gemms(x, profile):
        # Small enough for any GPU and dtype.
        return GemmConfig(block_m=32, block_n=32 if is_swiglu else 64, block_k=32, num_stages=3)
    configs = MOE_GATE_UP_CONFIGS if is_swiglu else MOE_DOWN_CONFIGS
    return fit_stages(look_up_config(configs, tokens_per_expert), profile, is_swiglu)
