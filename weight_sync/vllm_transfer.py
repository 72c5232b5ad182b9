"""Receives weights from vLLM's trainer-side weight transfer engines, prime-rl's and SkyRL's."""

import math
from collections.abc import Iterator
from typing import Annotated, Any, Literal

import torch
from msgspec import Meta, Struct
from torch import Tensor

from rollout.weight_sync.layout import TensorSpec, parse_tensor_specs, split_whole_tensors
from rollout.weight_sync.packed_chunks import ALIGNMENT, ChunkUnpacker, group_whole_tensors
from rollout.weight_sync.sglang_pickles import load_restricted_pickle, open_vllm_ipc_handles
from rollout.weight_sync.vllm_group import VllmGroup

DEFAULT_BUFFER_BYTES = 1 << 30
MAX_METADATA_BYTES = 64 << 20
INT64_BYTES = 8

BufferBytes = Annotated[int, Meta(ge=ALIGNMENT, le=1 << 40)]
NamedTensor = tuple[str, Tensor]


class TransferInit(Struct, kw_only=True, forbid_unknown_fields=True):
    """vLLM's `init_info`. Without `master_address`, the transport is CUDA IPC."""

    master_address: str | None = None
    master_port: Annotated[int, Meta(ge=0, le=65535)] = 0
    rank_offset: Annotated[int, Meta(ge=1)] = 1
    world_size: Annotated[int, Meta(ge=0, le=1 << 20)] = 0
    packed: bool = False
    packed_buffer_size_bytes: BufferBytes = DEFAULT_BUFFER_BYTES
    # Not vLLM's. With "prime-rl", the names and shapes are broadcast too.
    protocol: Literal["vllm", "prime-rl"] = "vllm"
    # These only tune vLLM's receiver.
    packed_num_buffers: int = 2
    use_load_plan: bool = False
    metadata: list[Any] | None = None


class TransferUpdate(Struct, kw_only=True, forbid_unknown_fields=True):
    """vLLM's `update_info`."""

    names: list[str] = []
    dtype_names: list[str] = []
    shapes: list[list[int]] = []
    src: Annotated[int, Meta(ge=0)] = 0
    # Only vLLM 0.26's senders give these here, and they pack whole tensors.
    packed: bool = False
    packed_buffer_size_bytes: BufferBytes = DEFAULT_BUFFER_BYTES
    packed_num_buffers: int = 2
    # CUDA IPC.
    ipc_handles_pickled: str | None = None
    chunk_capacity: BufferBytes | None = None  # Set for the first chunk.
    last: bool = False
    # Only SkyRL gives each tensor's element count. Its handle is of the concatenated tensors.
    sizes: list[int] | None = None

    def get_specs(self) -> list[TensorSpec]:
        return parse_tensor_specs(self.names, self.dtype_names, self.shapes)


class BroadcastTransfer:
    """`rank_index` is this rank's index among the engine's ranks."""

    def __init__(
        self, init: TransferInit, rank_index: int, device: torch.device, timeout_seconds: float
    ) -> None:
        assert init.master_address is not None
        self._init = init
        self._latest_specs: dict[int, list[TensorSpec]] = {}  # By source rank.
        self._group = VllmGroup(
            address=init.master_address,
            port=init.master_port,
            rank=init.rank_offset + rank_index,
            world_size=init.world_size,
            device=device,
            timeout_seconds=timeout_seconds,
        )

    def receive_tensors(self, update: TransferUpdate) -> Iterator[NamedTensor]:
        """The trainer is blocked until the iterator is exhausted."""
        if update.ipc_handles_pickled is not None:
            raise ValueError("`ipc_handles_pickled` needs an `init_info` without `master_address`")
        if update.src >= self._init.rank_offset:
            raise ValueError(f"src={update.src} must be below rank_offset={self._init.rank_offset}")
        if self._init.protocol == "prime-rl":
            return self._receive_state_dicts()
        # vLLM omits the names if they are those of the source's previous update.
        specs = update.get_specs() or self._latest_specs.get(update.src)
        if not specs:
            raise ValueError("the first `update_info` must have names, dtype_names and shapes")
        self._latest_specs[update.src] = specs
        if self._init.packed:
            return self._receive_chunks(specs, update.src)
        if update.packed:
            groups = list(group_whole_tensors(specs, update.packed_buffer_size_bytes))
            return self._receive_groups(groups, update.src)
        return self._receive_groups([[spec] for spec in specs], update.src)

    def close(self) -> None:
        self._group.destroy()

    def _receive_chunks(self, specs: list[TensorSpec], source_rank: int) -> Iterator[NamedTensor]:
        unpacker = ChunkUnpacker(self._init.packed_buffer_size_bytes)
        unpacker.add_specs(spec for spec in specs if spec.byte_count > 0)
        while unpacker.has_pending_tensors:
            chunk = self._group.receive_bytes(unpacker.count_next_chunk_bytes(), source_rank)
            yield from unpacker.unpack_chunk(chunk)

    def _receive_groups(
        self, groups: list[list[TensorSpec]], source_rank: int
    ) -> Iterator[NamedTensor]:
        for specs in groups:
            chunk = self._group.receive_bytes(sum(spec.byte_count for spec in specs), source_rank)
            yield from split_whole_tensors(chunk, specs)

    def _receive_state_dicts(self) -> Iterator[NamedTensor]:
        """Each state dict is its pickled metadata, and then one broadcast for each dtype."""
        for _ in range(self._receive_integer()):
            byte_count = self._receive_integer()
            if not 0 < byte_count <= MAX_METADATA_BYTES:
                raise ValueError(f"a state dict's metadata cannot have {byte_count} bytes")
            pickled = self._group.receive_bytes(byte_count, source_rank=0).cpu().numpy().tobytes()
            groups = [
                [TensorSpec(name=name, shape=shape, dtype=dtype) for name, shape, _ in entries]
                for dtype, entries in load_restricted_pickle(pickled).items()
            ]
            yield from self._receive_groups(groups, source_rank=0)

    def _receive_integer(self) -> int:
        return int(self._group.receive_bytes(INT64_BYTES, source_rank=0).view(torch.int64))


class IpcTransfer:
    """The tensors are views of the sender's memory, so copy them before replying."""

    def __init__(self, init: TransferInit, device: torch.device) -> None:
        if device.type != "cuda":
            raise ValueError("`init_info` needs `master_address`, since CUDA IPC needs a GPU")
        self._is_packed = init.packed
        self._device = device
        self._open_buffer: tuple[Tensor, ChunkUnpacker] | None = None

    def receive_tensors(self, update: TransferUpdate) -> Iterator[NamedTensor]:
        if update.ipc_handles_pickled is None:
            raise ValueError("`update_info` needs `ipc_handles_pickled`")
        specs = update.get_specs()
        if update.sizes is not None:
            if update.sizes != [math.prod(spec.shape) for spec in specs]:
                raise ValueError("`sizes` must be the element counts of `shapes`")
            (buffer,) = open_vllm_ipc_handles(
                update.ipc_handles_pickled, self._device, has_functions=True
            )
            return iter(list(split_whole_tensors(buffer.flatten().view(torch.uint8), specs)))
        if not self._is_packed:
            tensors = open_vllm_ipc_handles(update.ipc_handles_pickled, self._device)
            return iter(list(zip(update.names, tensors, strict=True)))
        if update.chunk_capacity is not None:
            (buffer,) = open_vllm_ipc_handles(update.ipc_handles_pickled, self._device)
            self._open_buffer = (buffer, ChunkUnpacker(update.chunk_capacity))
        if self._open_buffer is None:
            raise ValueError("the first chunk of a packed transfer needs `chunk_capacity`")
        buffer, unpacker = self._open_buffer
        unpacker.add_specs(specs)
        named_tensors = unpacker.unpack_chunk(buffer)
        if update.last:
            self._open_buffer = None
            if unpacker.has_pending_tensors:
                raise ValueError("the chunk with `last` ends inside a tensor")
        return iter(named_tensors)

    def close(self) -> None:
        self._open_buffer = None
