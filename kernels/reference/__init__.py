"""The kernels in plain torch. The CPU runs them, and the GPU kernels are tested against them.

`rollout.kernels.ops.KernelOps` documents each operation.
"""
