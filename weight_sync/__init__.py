"""Transfers named tensors from a trainer to an engine. Independent of the model architecture.

From a trainer's model: `named_weights(policy)` yields (Hugging Face name, unsharded tensor).

From a LoRA adapter: `parse_adapter` returns `LoraDelta`s, and `merge_lora_deltas` applies them.

To another process on the same machine, through one staging buffer:

    with Sender(device, compute_staging_bytes(shapes, dtype)) as sender:
        ...  # In each receiving process: receiver = Receiver(sender.handle, its_device)
        for entries in sender.pack(tensors, dtype):
            ...  # In each: copy the tensors inside `with receiver.read_bucket(entries)`.
            ...  # Here: wait until all receivers have finished.
        ...  # In each, also after an error: receiver.close()

`BufferHandle` and `BucketEntry` are msgspec structs. If a receiver cannot open a GPU buffer, close
the other receivers, call `sender.use_host_memory(reason)` and send the new handle.

From a trainer on other GPUs: `BroadcastGroup(...).receive_tensors(names, dtypes, shapes)`.

From an SGLang client: `decode_sglang_payload(payload, rank)` returns (name, tensor) pairs.
"""

from rollout.weight_sync.broadcast import BroadcastGroup
from rollout.weight_sync.buckets import BucketEntry, Receiver, Sender, compute_staging_bytes
from rollout.weight_sync.layout import count_bytes, parse_dtype
from rollout.weight_sync.lora import LoraDelta, merge_lora_deltas
from rollout.weight_sync.peft_state_dict import TORCH_WRAPPER_SEGMENTS, parse_adapter
from rollout.weight_sync.policy import get_policy_config, has_merged_adapter, named_weights
from rollout.weight_sync.process_groups import create_process_group
from rollout.weight_sync.sglang_pickles import decode_sglang_payload
from rollout.weight_sync.shared_buffers import BufferHandle, get_device_uuid

__all__ = [
    "TORCH_WRAPPER_SEGMENTS",
    "BroadcastGroup",
    "BucketEntry",
    "BufferHandle",
    "LoraDelta",
    "Receiver",
    "Sender",
    "compute_staging_bytes",
    "count_bytes",
    "create_process_group",
    "decode_sglang_payload",
    "get_device_uuid",
    "get_policy_config",
    "has_merged_adapter",
    "merge_lora_deltas",
    "named_weights",
    "parse_adapter",
    "parse_dtype",
]
