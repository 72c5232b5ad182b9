"""Commands that carry weights to an `EngineCore` by each transport, or read them back."""

from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any, ClassVar

from torch import Tensor

from rollout import weight_sync
from rollout.engine.model_loader.checksum import compute_checksum
from rollout.engine.model_loader.weight_schema import WeightChunk, WeightSchema
from rollout.engine.request import AdapterName
from rollout.engine.status import UpdateOptions
from rollout.executor.commands import Command, WorkerContext
from rollout.executor.fan_out import FanOut


class BeginUpdate(Command[None]):
    def execute(self, context: WorkerContext) -> None:
        context.core.begin_weight_update()


class EndUpdate(Command[None]):
    checksums: dict[str, int]

    def execute(self, context: WorkerContext) -> None:
        context.core.end_weight_update(self.checksums)


class HandleUpdateError(Command[None]):
    """Reports that a call of an update failed on the sender's side."""

    def execute(self, context: WorkerContext) -> None:
        context.core.handle_update_error()


class SetWeightVersion(Command[None]):
    version: str

    def execute(self, context: WorkerContext) -> None:
        context.core.set_weight_version(self.version)


class ReadWeight(Command[list[Any]]):
    fan_out: ClassVar[FanOut] = FanOut.MOST_TOKENS
    name: str
    truncate_size: int

    def execute(self, context: WorkerContext) -> list[Any]:
        return context.core.read_weight(self.name, self.truncate_size).float().tolist()


class ReadChecksums(Command[dict[str, int]]):
    fan_out: ClassVar[FanOut] = FanOut.MOST_TOKENS

    def execute(self, context: WorkerContext) -> dict[str, int]:
        core = context.core
        return {
            name: compute_checksum(core.read_weight(name), core.dtype)
            for name in core.weight_schema.shapes
        }


class OpenBuffer(Command[None]):
    handle: weight_sync.BufferHandle

    def execute(self, context: WorkerContext) -> None:
        core = context.core
        with core.tp_group.propagate_errors("open"):
            context.receiver = weight_sync.Receiver(self.handle, core.device)


class CloseBuffer(Command[None]):
    def execute(self, context: WorkerContext) -> None:
        receiver = context.receiver
        context.receiver = None
        if receiver is not None:
            receiver.close()


class WriteBucket(Command[None]):
    """Copies the tensors that the sender has put in the open buffer."""

    entries: list[weight_sync.BucketEntry]
    options: UpdateOptions

    def execute(self, context: WorkerContext) -> None:
        receiver = context.receiver
        assert receiver is not None
        schema = context.core.weight_schema

        def iter_chunks() -> Iterator[WeightChunk]:
            views = open_views.enter_context(receiver.read_bucket(self.entries))
            yield from _iter_bucket_chunks(schema, views)

        with ExitStack() as open_views:
            context.core.write_weights(iter_chunks(), self.options)


class WriteInlineBucket(Command[None]):
    """Carries a bucket's tensors in the message, since other nodes cannot open a shared buffer."""

    bucket: list[tuple[weight_sync.BucketEntry, Tensor]]
    options: UpdateOptions

    def execute(self, context: WorkerContext) -> None:
        core = context.core
        core.write_weights(_iter_bucket_chunks(core.weight_schema, self.bucket), self.options)


def _iter_bucket_chunks(
    schema: WeightSchema, bucket: list[tuple[weight_sync.BucketEntry, Tensor]]
) -> Iterator[WeightChunk]:
    """Validate all entries of `bucket`, then yield their rows."""
    for entry, _ in bucket:
        dtype = weight_sync.parse_dtype(entry.name, entry.dtype)
        if not schema.is_ignored(entry.name):
            schema.check_tensor(entry.name, entry.shape, dtype)
    for entry, rows in bucket:
        name = schema.normalize_name(entry.name)
        if not schema.is_ignored(name):
            yield WeightChunk(name=name, rows=rows, first_row=entry.first_row)


class WriteSerialized(Command[None]):
    """Copies tensors from SGLang's pickled handles."""

    payloads: list[bytes]  # one for each rank of each replica
    options: UpdateOptions

    def execute(self, context: WorkerContext) -> None:
        core = context.core
        rank = core.world_group.rank_in_group
        tensors: list[tuple[str, Tensor]] = []  # must stay mapped until the copies have finished

        def iter_chunks() -> Iterator[WeightChunk]:
            tensors.extend(weight_sync.decode_sglang_payload(self.payloads[rank], rank))
            yield from core.weight_schema.iter_chunks(tensors)

        core.write_rank_weights(iter_chunks(), self.options)


class WriteFromDisk(Command[None]):
    model_path: str
    load_format: str
    options: UpdateOptions

    def execute(self, context: WorkerContext) -> None:
        context.core.write_checkpoint(self.model_path, self.load_format, self.options)


class WriteAdapter(Command[None]):
    deltas: list[weight_sync.LoraDelta]
    options: UpdateOptions

    def execute(self, context: WorkerContext) -> None:
        context.core.write_adapter(self.deltas, self.options)


class LoadAdapter(Command[None]):
    lora_name: AdapterName
    deltas: list[weight_sync.LoraDelta]
    weight_version: str | None

    def execute(self, context: WorkerContext) -> None:
        context.core.load_adapter(self.lora_name, self.deltas, self.weight_version)


class UnloadAdapter(Command[None]):
    lora_name: str

    def execute(self, context: WorkerContext) -> None:
        context.core.unload_adapter(self.lora_name)


class JoinGroup(Command[None]):
    master_address: str
    master_port: int
    rank_offset: int
    world_size: int
    group_name: str
    backend: str
    timeout: float  # seconds; validation errors name it as the public argument does

    def execute(self, context: WorkerContext) -> None:
        core = context.core
        context.destroy_broadcast_group(self.group_name)
        try:
            with core.world_group.propagate_errors("join"):
                context.broadcast_groups[self.group_name] = weight_sync.BroadcastGroup(
                    master_address=self.master_address,
                    master_port=self.master_port,
                    rank=self.rank_offset + core.world_group.rank_in_group,
                    world_size=self.world_size,
                    group_name=self.group_name,
                    backend=self.backend,
                    device=core.device,
                    timeout_seconds=self.timeout,
                )
        except BaseException:
            context.destroy_broadcast_group(self.group_name)
            raise


class WriteFromGroup(Command[None]):
    """Receives the trainer's next broadcasts, and copies them."""

    names: list[str]
    dtypes: list[str]
    shapes: list[list[int]]
    group_name: str
    is_flattened: bool
    options: UpdateOptions

    def execute(self, context: WorkerContext) -> None:
        core = context.core
        group = context.get_broadcast_group(self.group_name)
        # Receive before any validation, so that an error leaves no trainer waiting.
        try:
            with core.world_group.propagate_errors("receive"):
                tensors = group.receive_tensors(
                    self.names, self.dtypes, self.shapes, self.is_flattened
                )
        except Exception:
            core.handle_update_error()
            raise
        core.write_weights(core.weight_schema.iter_chunks(tensors), self.options)


class LeaveGroup(Command[None]):
    group_name: str

    def execute(self, context: WorkerContext) -> None:
        context.destroy_broadcast_group(self.group_name)
