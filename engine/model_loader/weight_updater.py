"""Writes named tensors into the weight table, and tracks whether it holds a complete model."""

import math
from collections.abc import Iterable
from typing import Protocol

import torch
from torch import Tensor
from torch.nn.utils import get_total_norm

from rollout.engine.layers.weight_table import WeightTable
from rollout.engine.model_loader.adapter_merger import AdapterMerger
from rollout.engine.model_loader.block_fp8 import (
    SCALE_SUFFIX,
    BlockFp8Assembler,
    is_block_fp8_tensor,
    write_block_fp8,
)
from rollout.engine.model_loader.fingerprint import WeightFingerprint
from rollout.engine.model_loader.kv_scales import is_kv_scale_name
from rollout.engine.model_loader.lora import shard_lora_delta, split_lora_delta
from rollout.engine.model_loader.weight_schema import DRAFT_PREFIX, WeightChunk, WeightSchema
from rollout.engine.status import UpdateOptions
from rollout.kernels.fp8 import SCALE_BLOCK_SIZE, QuantizedTensor
from rollout.kernels.ops import get_ops
from rollout.weight_sync import LoraDelta

# A weight from another device, or of another dtype, is quantized in slices of this size.
QUANTIZE_STAGING_BYTES = 32 << 20
MAX_LISTED_NAME_COUNT = 5


class DraftWeightWriter(Protocol):
    def write_chunk(self, name: str, rows: Tensor, first_row: int) -> None: ...


class WeightUpdater:
    """Applies weight updates in place. An update may take many calls, and `commit_update` ends it.

    Each commit gives a new weight version: the update's label, or else the commit's number.
    """

    def __init__(
        self,
        table: WeightTable,
        schema: WeightSchema,
        draft_writer: DraftWeightWriter | None,
        kv_scales: Tensor | None = None,
    ) -> None:
        self._table = table
        self._schema = schema
        self._draft_writer = draft_writer
        self._kv_scales = kv_scales
        self._ops = get_ops(table.device)
        self._fingerprint = WeightFingerprint(table)
        self._adapter_merger = AdapterMerger(table, self._fingerprint)
        self._fp8_assembler = BlockFp8Assembler()
        self._committed_values: Tensor | None = None
        self._commit_count = 0

        self.version = ""
        self.has_default_version = True
        self.repeated_update_count = 0
        self.missing_names = set(table.tensors)  # never written, released, or written in part

        # The state of the update in progress.
        self._pending_label: str | None = None
        self._last_call = UpdateOptions()
        self.has_pending_writes = False
        self._is_finished = False  # it has covered every weight, and only awaits its commit
        self._sent_names: set[str] = set()  # in which a tied weight may appear under both names
        self._covered_names: set[str] = set()  # in the table
        self._next_rows: dict[str, int] = {}  # of weights that have arrived in part
        self._unchecked: list[tuple[str, Tensor]] = []  # not yet checked for NaN
        # A commit may follow full coverage at once, before a tied weight's other name arrives.
        self._late_tied_names: set[str] = set()

    @property
    def covers_all_weights(self) -> bool:
        return len(self._covered_names) == len(self._table.tensors)

    @property
    def has_merged_adapter(self) -> bool:
        """Whether the weights are complete, and are known to include a LoRA adapter."""
        return self._adapter_merger.has_merged_adapter and not self.missing_names

    @property
    def has_unfinished_writes(self) -> bool:
        """Whether the weights may be a mixture of two models."""
        return self.has_pending_writes and not self._is_finished

    @property
    def is_incomplete(self) -> bool:
        """Whether the sender has said that the update goes on, and some weights are still old."""
        if self.covers_all_weights or self._is_finished:
            return False
        if self.has_pending_writes:
            return self._pending_label is not None or self._last_call.expects_more
        return self._last_call.expects_more and self._pending_label not in (None, self.version)

    def start_call(self, options: UpdateOptions) -> None:
        """Call before each write. A call with another label than the last starts a new update."""
        self._unchecked.clear()
        label = options.weight_version
        if label is not None and self._pending_label not in (None, label):
            self._reset_coverage()
        if self._last_call.weight_version is None:
            continues_last_call = self._last_call.expects_more
        else:
            continues_last_call = label == self._last_call.weight_version
        if not continues_last_call:
            self._late_tied_names.clear()

    def finish_call(self, options: UpdateOptions) -> None:
        """Call after a write has succeeded on every rank."""
        self._last_call = options
        self.set_label(options.weight_version)

    def set_label(self, label: str | None) -> None:
        if label is not None:
            self._pending_label = label
            self._is_finished = False

    def finish_covered_update(self) -> None:
        """End the update if it has covered every weight, so that the next write starts another."""
        if self.covers_all_weights:
            self._is_finished = True

    def write_chunks(self, chunks: Iterable[WeightChunk], has_merged_adapter: bool = False) -> None:
        for fused_chunk in map(self._copy_from_other_gpu, chunks):
            if is_kv_scale_name(fused_chunk.name):
                self._write_kv_scale(fused_chunk)
                continue
            if is_block_fp8_tensor(fused_chunk.name, fused_chunk.rows.dtype):
                self._write_fp8_half(fused_chunk, has_merged_adapter)
                continue
            for chunk in self._schema.split_fused_chunk(fused_chunk):
                if chunk.name.startswith(DRAFT_PREFIX):
                    self._write_draft_chunk(self._schema.resolve_draft_name(chunk.name), chunk)
                else:
                    self._write_chunk(chunk, has_merged_adapter)

    def write_adapter(self, deltas: Iterable[LoraDelta]) -> None:
        """Set the weights to the base model plus one complete LoRA adapter."""
        local_deltas = {}
        for fused_delta in deltas:
            if fused_delta.name.startswith(DRAFT_PREFIX):
                raise ValueError(f"{fused_delta.name} is the draft model's, which takes no adapter")
            for delta in split_lora_delta(self._schema, fused_delta):
                name = self._schema.resolve_name(delta.name)
                local_deltas[name] = shard_lora_delta(self._table, delta)
        self.check_weights_present(self._adapter_merger.uncopied_names)
        self._adapter_merger.check_can_merge(local_deltas)
        self._record_pending_write()
        self._adapter_merger.merge_deltas(local_deltas, self.missing_names)
        self.missing_names = set()
        self._covered_names = set(self._table.tensors)
        self._sent_names = {*self._table.tensors, *self._schema.aliases}
        self._unchecked += [(name, self._table.tensors[name]) for name in local_deltas]

    def check_written_values(self) -> None:
        """Raise a `ValueError` if the current call wrote NaN or infinity."""
        written = [(name, values) for name, values in self._unchecked if values.numel()]
        self._unchecked.clear()
        # One fused reduction over all tensors, so that a correct update waits only once.
        if get_total_norm([values for _, values in written], math.inf).isfinite():
            return
        name = next(name for name, values in written if not values.isfinite().all())
        raise ValueError(
            f"weight {name!r} has values that are NaN or infinite in {self._table.dtype}"
        )

    def commit_update(self) -> None:
        """Make the pending writes and label a new version, unless weights are missing."""
        if self.missing_names or not (self.has_pending_writes or self._pending_label):
            return
        values = self._fingerprint.read_values()
        if self.covers_all_weights and self._has_same_bits_as_last_commit(values):
            self.repeated_update_count += 1
        self._committed_values = values
        self._adapter_merger.record_commit(values)

        self.has_default_version = not self._pending_label
        if self.has_default_version and self.version == str(self._commit_count):
            self._commit_count += 1  # a label took this number
        self.version = self._pending_label or str(self._commit_count)
        self._commit_count += 1
        if self.covers_all_weights and self._commit_count > 1:
            tied_names = {*self._schema.aliases, *self._schema.aliases.values()}
            self._late_tied_names = tied_names - self._sent_names
        self._clear_pending_update()

    def discard_weights(self) -> None:
        """Mark every weight as missing, after a release or a failed update."""
        self.missing_names = set(self._table.tensors)
        self._next_rows.clear()
        self._late_tied_names.clear()
        self._clear_pending_update()

    def check_weights_present(self, names: Iterable[str]) -> None:
        missing_names = sorted(self.missing_names.intersection(names)) if self.missing_names else []
        if missing_names:
            listed = ", ".join(missing_names[:MAX_LISTED_NAME_COUNT])
            if len(missing_names) > MAX_LISTED_NAME_COUNT:
                listed += ", ..."
            raise RuntimeError(
                f"{len(missing_names)} of {len(self._table.tensors)} weights are missing after a "
                f"release or a failed update ({listed}): send them first"
            )

    def compute_digest(self) -> int | None:
        """Return a digest of this rank's weights, or None if some are missing."""
        return None if self.missing_names else self._fingerprint.compute_digest()

    def _copy_from_other_gpu(self, chunk: WeightChunk) -> WeightChunk:
        """Torch runs a copy on the source GPU, and only its own GPU can access a memory region."""
        device = self._table.device
        if chunk.rows.is_cuda and device.type == "cuda":
            return chunk._replace(rows=chunk.rows.to(device))
        return chunk

    def _write_draft_chunk(self, name: str | None, chunk: WeightChunk) -> None:
        """Draft weights are not part of a version, since they cannot change any sample."""
        if name is not None and self._draft_writer is not None:
            self._draft_writer.write_chunk(name, chunk.rows, chunk.first_row)

    def _write_kv_scale(self, chunk: WeightChunk) -> None:
        """KV scales are optional, so they neither start nor complete a version."""
        assert self._kv_scales is not None
        self._schema.kv_scales.write_scale(chunk.name, chunk.rows, self._table, self._kv_scales)

    def _write_fp8_half(self, chunk: WeightChunk, has_merged_adapter: bool) -> None:
        """Take FP8 values or their scales. The weight is missing until both have arrived."""
        name = chunk.name.removesuffix(SCALE_SUFFIX)
        component_names, shape = self._schema.get_components(name)
        weight = self._fp8_assembler.add_rows(chunk.name, chunk.rows, chunk.first_row, shape)
        is_mtp_weight = self._schema.is_mtp_name(name)
        if weight is None:
            if not is_mtp_weight:
                self._record_pending_write()
                self.missing_names.update(component_names)
            return
        data_chunks = self._schema.split_fused_chunk(WeightChunk(name=name, rows=weight.data))
        scale_chunks = weight.scales.split([len(data_chunk.rows) for data_chunk in data_chunks])
        for data_chunk, scales in zip(data_chunks, scale_chunks, strict=True):
            if (
                not is_mtp_weight
                and self._schema.resolve_name(data_chunk.name) in self._table.scales
            ):
                self._write_chunk(data_chunk, has_merged_adapter, scales)
            else:
                values = QuantizedTensor(data=data_chunk.rows, scales=scales).dequantize()
                self._write_chunk(data_chunk._replace(rows=values), has_merged_adapter)

    def _write_chunk(
        self, chunk: WeightChunk, has_merged_adapter: bool, block_scales: Tensor | None = None
    ) -> None:
        """If `block_scales` is given, `chunk` is a whole weight in FP8."""
        if self._schema.is_mtp_name(chunk.name):
            self._write_draft_chunk(chunk.name, chunk)
            return
        name = self._schema.resolve_name(chunk.name)
        shard = self._table.shards[name]
        if name in self._table.unflattened_shapes:
            chunk = chunk._replace(rows=chunk.rows.flatten(0, -2))
        is_last_chunk = self._advance_rows(chunk, shard.full_shape[0])
        if chunk.first_row == 0 and chunk.name in self._sent_names:
            self._reset_coverage()  # a name that arrives again starts a newer update
        target, source = shard.get_overlap(self._table.tensors[name], chunk.rows, chunk.first_row)

        if chunk.name in self._late_tied_names:
            self._check_tied_weight(chunk.name, source, target)
            return
        if name in self._covered_names:  # under its other name
            self._check_tied_weight(chunk.name, source, target)
        else:
            self._record_pending_write()
            self._late_tied_names.clear()
            self.missing_names.add(name)
            self._adapter_merger.record_write(name, has_merged_adapter)
            if block_scales is not None:
                weight = QuantizedTensor(data=chunk.rows, scales=block_scales)
                self._unchecked.append((name, write_block_fp8(self._table, name, weight)))
            elif name in self._table.scales:
                first_local_row = chunk.first_row
                if shard.dim == 0:
                    first_local_row = max(chunk.first_row - shard.start, 0)
                scales = self._table.scales[name][first_local_row:][: len(target)]
                self._write_quantized(name, source, QuantizedTensor(data=target, scales=scales))
            else:
                target.copy_(source)
                self._unchecked.append((name, target))
        if is_last_chunk:
            self.missing_names.discard(name)
            self._covered_names.add(name)
            self._sent_names.add(chunk.name)

    def _record_pending_write(self) -> None:
        if self._is_finished:
            self._is_finished = False
            self._pending_label = None  # it named the weights that this write replaces
        self.has_pending_writes = True

    def _advance_rows(self, chunk: WeightChunk, row_count: int) -> bool:
        """Check that a weight's chunks arrive in order, and return whether this is its last."""
        expected_row = self._next_rows.pop(chunk.name, 0)
        if chunk.first_row not in (0, expected_row):
            raise ValueError(
                f"chunk of weight {chunk.name!r} is out of order: first_row={chunk.first_row}, "
                f"expected 0 or {expected_row}"
            )
        end_row = chunk.first_row + len(chunk.rows)
        if end_row < row_count:
            self._next_rows[chunk.name] = end_row
        return end_row == row_count

    def _write_quantized(self, name: str, source: Tensor, target: QuantizedTensor) -> None:
        device = self._table.device
        dtype = self._table.dtype
        slice_rows = max(len(source), 1)
        if source.device != device or source.dtype != dtype:
            slice_rows = max(QUANTIZE_STAGING_BYTES // (source.shape[1] * source.itemsize), 1)
        for start in range(0, len(source), slice_rows):
            rows = slice(start, start + slice_rows)
            # Workers receive the model's dtype, so converting first makes all transports agree.
            values = source[rows].to(device, dtype)
            data = target.data[rows]
            if self._table.has_block_scales:
                values = values.reshape(-1, SCALE_BLOCK_SIZE)
                data = data.view(values.shape)
            scales = target.scales[rows].view(-1)
            self._ops.quantize_rows(values, QuantizedTensor(data=data, scales=scales))
            # Quantization may turn NaN into a number, so check the values from before it.
            self._unchecked.append((name, torch.linalg.vector_norm(values, math.inf)))

    def _check_tied_weight(self, name: str, received: Tensor, stored: Tensor) -> None:
        aliases = self._schema.aliases
        tied_name = aliases.get(name) or next(alias for alias in aliases if aliases[alias] == name)
        try:
            self._schema.check_tied_equal(name, received, tied_name, stored)
        except ValueError:
            self._is_finished = False  # the stored weights are not the sender's model
            raise

    def _has_same_bits_as_last_commit(self, values: Tensor) -> bool:
        # A trainer's first update rightly repeats the checkpoint, which was the first commit.
        if self._committed_values is None or self._commit_count < 2:
            return False
        return torch.equal(values.view(torch.uint8), self._committed_values.view(torch.uint8))

    def _reset_coverage(self) -> None:
        self._sent_names.clear()
        self._covered_names.clear()

    def _clear_pending_update(self) -> None:
        self._pending_label = None
        self.has_pending_writes = False
        self._is_finished = False
        self._unchecked.clear()
        self._fp8_assembler.clear()
        self._reset_coverage()
