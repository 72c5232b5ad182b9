"""The settings that the launcher passes to Ray's worker processes."""

import os
from typing import Any, Literal, Self

import msgspec

from rollout.trainers.support import TrainerCompatibility

OPENRLHF = TrainerCompatibility("OpenRLHF", tested_version="0.11.2")
ENVIRONMENT_VARIABLE = "ROLLOUT_OPENRLHF_SETTINGS"


class LaunchSettings(msgspec.Struct, frozen=True, kw_only=True):
    """Values that OpenRLHF does not pass to the vLLM classes that the shim replaces."""

    engine_options: dict[str, Any]
    sync_backend: Literal["nccl", "gloo"]

    @classmethod
    def from_environment(cls) -> Self:
        return msgspec.json.decode(os.environ[ENVIRONMENT_VARIABLE], type=cls)

    def to_environment(self) -> dict[str, str]:
        return {ENVIRONMENT_VARIABLE: msgspec.json.encode(self).decode()}
