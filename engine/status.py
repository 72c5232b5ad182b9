"""The plain records that an `EngineCore` exchanges with its executor."""

from typing import Literal

from msgspec import Struct

PauseMode = Literal["abort", "retract", "in_place"]


class UpdateOptions(Struct, frozen=True, kw_only=True):
    """Describes one call of a weight update."""

    weight_version: str | None = None
    # The caller passed flush_cache=False, or one of our own senders has more buckets.
    expects_more: bool = False
    # The tensors come from a PEFT model, with its LoRA adapter merged into them.
    has_merged_adapter: bool = False


class EngineStatus(Struct, frozen=True, kw_only=True):
    """A snapshot of an `EngineCore` between two steps."""

    context_length: int
    max_running_requests: int
    running_count: int
    kv_token_count: int  # held by running requests
    kv_token_capacity: int
    device_seconds: dict[str, float]  # totals by phase: prefill, decode and draft_training

    weight_version: str
    has_default_version: bool  # weight_version is a commit number, not the user's label
    repeated_update_count: int  # full updates that changed no weight
    update_call_count: int  # grows with every call of an update
    is_update_open: bool

    blocked_reason: str | None  # why requests cannot run: a pause or an open update
    is_runnable: bool  # there are requests, and nothing blocks them
    is_ready: bool  # no update, release or flush since generation last started
    is_paused: bool = False
    is_memory_released: bool = False  # that of the weights or of the KV cache
    adapter_versions: dict[str, str] = {}  # of the loaded LoRA adapters, by name
    default_adapter_versions: tuple[str, ...] = ()  # those that are not the user's labels
    has_merged_adapter: bool = False  # the weights are a base model plus a LoRA adapter

    @property
    def default_versions(self) -> tuple[str, ...]:
        """The current versions that the engine numbered, which another engine may also have."""
        base_versions = (self.weight_version,) if self.has_default_version else ()
        return base_versions + self.default_adapter_versions
