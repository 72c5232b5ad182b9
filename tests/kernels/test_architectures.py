"""The Triton kernels compile for each supported GPU architecture, and fit its shared memory."""

import json

import pytest

from tests.utils.processes import start_python

pytest.importorskip("triton")

# The limit for one thread block, by compute capability, from the CUDA C++ Programming Guide.
MAX_SHARED_BYTES = {
    "80": 163 << 10,
    "89": 99 << 10,
    "90": 227 << 10,
    "100": 227 << 10,
    "120": 99 << 10,
}


@pytest.mark.slow
def test_kernels_compile_and_fit_in_shared_memory():
    command = ("-m", "tests.programs.kernel_compiler", *MAX_SHARED_BYTES)
    with start_python(*command, TRITON_INTERPRET="0", CUDA_VISIBLE_DEVICES="") as process:
        output, _ = process.communicate(timeout=900)
    assert process.returncode == 0
    results = json.loads(output)
    for architecture, max_shared_bytes in MAX_SHARED_BYTES.items():
        shared_bytes_by_kernel = results[architecture]
        assert {"_paged_attention_kernel", "_expert_gemm_kernel"} <= shared_bytes_by_kernel.keys()
        for kernel_name, shared_bytes in shared_bytes_by_kernel.items():
            assert shared_bytes <= max_shared_bytes, f"{kernel_name} on sm{architecture}"
