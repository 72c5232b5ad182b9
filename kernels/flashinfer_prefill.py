"""Causal paged attention with FlashInfer's FlashAttention-3 kernel for Hopper.

The kernel's first use on a machine compiles it, which takes a minute or more. A child process runs
this file to compile it in the background.
"""

import inspect
import logging
import os
import signal
import subprocess
import sys
import threading
import warnings
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

# The child process runs this file as a script, and must not need `rollout` to be importable.
if TYPE_CHECKING:
    from rollout.kernels.tables import LayerKV

logger = logging.getLogger("rollout")


def is_flashinfer_supported(device: torch.device, dtype: torch.dtype, head_size: int) -> bool:
    is_hopper = device.type == "cuda" and torch.cuda.get_device_capability(device) == (9, 0)
    return is_hopper and dtype.itemsize == 2 and head_size in (64, 128, 256)


class FlashInferPrefill:
    """FlashInfer's batch prefill for one attention shape. Construction starts the compilation."""

    def __init__(
        self,
        head_count: int,
        kv_head_count: int,
        head_size: int,
        page_size: int,
        dtype: torch.dtype,
        workspace: Tensor,
    ) -> None:
        self._head_count = head_count
        self._kv_head_count = kv_head_count
        self._head_size = head_size
        self._page_size = page_size
        self._dtype = dtype
        self._workspace = workspace
        self._wrapper: Any = None
        self._ready_event = threading.Event()
        dtype_name = str(dtype).removeprefix("torch.")
        self._compile_process = subprocess.Popen(
            [sys.executable, "-P", __file__, dtype_name, str(head_size)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        self._loader_thread = threading.Thread(
            target=self._load_when_compiled, name="rollout-flashinfer", daemon=True
        )
        self._loader_thread.start()

    @property
    def is_ready(self) -> bool:
        """Whether the kernel is loaded. It stays False if compilation fails, as without nvcc."""
        return self._ready_event.is_set()

    def wait_until_compiled(self) -> None:
        """Block until the kernel is loaded or its compilation has failed."""
        self._loader_thread.join()

    def plan_batch(
        self,
        query_counts: NDArray[np.integer],
        kv_lengths: NDArray[np.integer],
        pages: list[NDArray],
    ) -> None:
        """Prepare `run_attention` for a batch of prefill chunks.

        Chunk i has `query_counts[i]` tokens, which are the last of `kv_lengths[i]` tokens whose KV
        is in `pages[i]`.
        """
        if self._wrapper is None:
            self._wrapper = _import_flashinfer().BatchPrefillWithPagedKVCacheWrapper(
                self._workspace, "HND", backend="fa3"
            )
        self._wrapper.plan(
            qo_indptr=_make_pinned_int32(np.cumsum([0, *query_counts])),
            paged_kv_indptr=_make_pinned_int32(np.cumsum([0, *map(len, pages)])),
            paged_kv_indices=_make_pinned_int32(np.concatenate(pages)),
            paged_kv_last_page_len=_make_pinned_int32((kv_lengths - 1) % self._page_size + 1),
            num_qo_heads=self._head_count,
            num_kv_heads=self._kv_head_count,
            head_dim_qk=self._head_size,
            page_size=self._page_size,
            causal=True,
            q_data_type=self._dtype,
        )

    def run_attention(
        self, queries: Tensor, kv: "LayerKV", sliding_window: int, out: Tensor
    ) -> None:
        assert not sliding_window
        self._wrapper.run(queries, (kv.k, kv.v), out=out)

    def close(self) -> None:
        """Stop the compilation if it is still running."""
        assert self._compile_process.stdin is not None
        self._compile_process.stdin.close()
        self._loader_thread.join()

    def _load_when_compiled(self) -> None:
        assert self._compile_process.stdout is not None
        with self._compile_process.stdout as stdout:
            output = stdout.read()
        if self._compile_process.wait() == 0:
            _load_kernel(self._dtype, self._head_size)
            self._ready_event.set()
        else:
            logger.info(
                "FlashInfer did not compile, so long prefills use the Triton kernel: %r",
                output[-2000:],
            )


def _make_pinned_int32(array: NDArray) -> Tensor:
    return torch.from_numpy(array.astype(np.int32)).pin_memory()


def _import_flashinfer() -> Any:
    with warnings.catch_warnings(action="ignore"):
        import flashinfer
    return flashinfer


def _load_kernel(dtype: torch.dtype, head_size: int) -> None:
    """Load the module that the wrapper's `plan` uses, compiling it unless it is cached on disk."""
    prefill = _import_flashinfer().prefill
    # FlashInfer caches loaded modules by their positional arguments. `plan` also passes the
    # optional ones, whose number depends on the version, so add their defaults.
    arguments = inspect.signature(prefill.get_batch_prefill_uri).bind(
        "fa3",
        dtype,  # queries
        dtype,  # KV
        dtype,  # output
        torch.int32,  # indices
        head_size,  # queries and keys
        head_size,  # values and output
        0,  # pos_encoding_mode
        False,  # use_sliding_window
        False,  # use_logits_soft_cap
        False,  # use_fp16_qk_reduction
    )
    arguments.apply_defaults()
    prefill.get_batch_prefill_module(*arguments.args)


def _exit_when_stdin_closes() -> None:
    """Terminate this process and its compilers when the parent closes the pipe or exits."""
    os.read(0, 1)
    os.killpg(0, signal.SIGTERM)


if __name__ == "__main__":
    threading.Thread(target=_exit_when_stdin_closes, daemon=True).start()
    os.nice(10)
    _load_kernel(dtype=getattr(torch, sys.argv[1]), head_size=int(sys.argv[2]))
