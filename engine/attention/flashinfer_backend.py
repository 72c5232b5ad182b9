"""Runs long prefills with FlashInfer's Hopper kernel, once that has compiled in the background."""

import math
from functools import partial

import numpy as np
import torch
from torch import Tensor

from rollout.engine.array_utils import Int32Array, Int64Array
from rollout.engine.attention.backend import AttentionFunction, HeadShape
from rollout.engine.device.stream import DeviceStream, StreamEvent
from rollout.engine.resolved_config import ResolvedConfig
from rollout.kernels.flashinfer_prefill import FlashInferPrefill, is_flashinfer_supported
from rollout.kernels.ops import get_ops
from rollout.kernels.tables import LayerKV
from rollout.kernels.workspace import view_workspace

# Below this mean context length, attention is too small a fraction of a prefill to matter.
MIN_MEAN_CONTEXT_LENGTH = 1024


class FlashInferBackend:
    def __init__(
        self,
        *,
        head_shape: HeadShape,
        dtype: torch.dtype,
        has_fp8_kv: bool,
        has_plain_attention: bool,
        config: ResolvedConfig,
        workspace: Tensor,
        stream: DeviceStream,
    ) -> None:
        self._head_shape = head_shape
        self._dtype = dtype
        self._has_fp8_kv = has_fp8_kv
        self._page_size = config.page_size
        self._workspace = workspace
        self._stream = stream
        self._ops = get_ops(stream.device)
        self._is_supported = (
            not config.is_deterministic
            and has_plain_attention
            and is_flashinfer_supported(stream.device, dtype, head_shape.head_size)
        )
        self.kernel: FlashInferPrefill | None = None  # created by the first long prefill
        self._last_plan_event: StreamEvent | None = None

    def prepare_prefill(
        self, starts: Int64Array, token_counts: Int64Array, pages: list[Int32Array]
    ) -> AttentionFunction | None:
        """Plan a batch of chunks, or return None if the Triton backend should run it.

        Each argument has one entry for each chunk.
        """
        if not self._is_supported:
            return None
        if np.average(starts + token_counts / 2, weights=token_counts) < MIN_MEAN_CONTEXT_LENGTH:
            return None
        if self.kernel is None:
            self.kernel = FlashInferPrefill(
                *self._head_shape, self._page_size, self._dtype, self._workspace
            )
        if not self.kernel.is_ready:
            return None

        attention_function: AttentionFunction = self.kernel.run_attention
        if self._has_fp8_kv:
            # Each query tile would convert the same FP8 values again, so the pages of a layer are
            # dequantized once, into the workspace. FlashInfer's Hopper kernel does not use it.
            unique_pages = np.unique(np.concatenate(pages))
            _, kv_head_count, head_size = self._head_shape
            shape = (2, len(unique_pages), kv_head_count, self._page_size, head_size)
            if math.prod(shape) * self._dtype.itemsize > len(self._workspace):
                return None
            pages = [
                np.searchsorted(unique_pages, chunk_pages).astype(np.int32) for chunk_pages in pages
            ]
            attention_function = partial(
                self._run_dequantized_attention,
                self.kernel,
                self._stream.copy_to_device(unique_pages, torch.int32),
                view_workspace(self._workspace, self._dtype, *shape),
            )

        if self._last_plan_event is not None:
            # FlashInfer stages every plan in the same pinned buffer.
            self._stream.wait_for_event(self._last_plan_event)
        self.kernel.plan_batch(token_counts, starts + token_counts, pages)
        self._last_plan_event = self._stream.record_event()
        return attention_function

    def wait_until_compiled(self) -> None:
        if self.kernel is not None:
            self.kernel.wait_until_compiled()

    def close(self) -> None:
        if self.kernel is not None:
            self.kernel.close()

    def _run_dequantized_attention(
        self,
        kernel: FlashInferPrefill,
        pages: Tensor,
        dequantized_kv: Tensor,
        queries: Tensor,
        kv: LayerKV,
        sliding_window: int,
        out: Tensor,
    ) -> None:
        self._ops.dequantize_kv_pages(kv, pages, dequantized_kv)
        layer_kv = LayerKV(k=dequantized_kv[0], v=dequantized_kv[1])
        kernel.run_attention(queries, layer_kv, sliding_window, out)
