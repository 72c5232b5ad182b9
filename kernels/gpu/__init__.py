"""The Triton kernels for NVIDIA GPUs.

`rollout.kernels.ops.KernelOps` documents each operation, and `rollout.kernels.reference` computes
the same results in torch. `rollout.kernels.tuning` selects the tile sizes.
"""
