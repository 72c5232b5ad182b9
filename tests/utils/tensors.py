"""Named tensors for the tests of weight transports."""

import torch

SHAPES_AND_DTYPES = {
    "odd": ((3,), torch.bfloat16),
    "embedding": ((301, 16), torch.float32),
    "experts": ((4, 8, 8), torch.float16),
    "scalar": ((), torch.float64),
    "empty": ((0, 4), torch.float32),
    "transposed": ((9, 5), torch.bfloat16),
}


def make_mixed_tensors(seed=0, device="cpu"):
    """Return tensors of mixed dtypes and sizes, with a scalar, an empty and a strided one."""
    generator = torch.Generator().manual_seed(seed)
    tensors = {
        name: torch.randn(shape, generator=generator).to(device, dtype)
        for name, (shape, dtype) in SHAPES_AND_DTYPES.items()
    }
    tensors["transposed"] = tensors["transposed"].T
    return tensors


def assert_named_tensors_equal(actual, expected):
    """Compare dicts or (name, tensor) pairs exactly, whatever their devices."""
    torch.testing.assert_close(dict(actual), dict(expected), rtol=0, atol=0, check_device=False)
