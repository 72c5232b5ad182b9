"""Reports an engine's load, health and options."""

from dataclasses import asdict
from typing import Any

import torch
from msgspec import structs

from rollout.engine.config import EngineConfig
from rollout.engine_loop import EngineLoop
from rollout.stats import Load

# Lets the workers' own timeout expire first, since its error names the rank.
HEALTH_CHECK_MARGIN_SECONDS = 10


class EngineMonitor:
    def __init__(
        self,
        engine_loop: EngineLoop,
        config: EngineConfig,
        device: torch.device,
        dtype: torch.dtype,
    ) -> None:
        self._engine_loop = engine_loop
        self._config = config
        self._device = device
        self._dtype = dtype

    def get_load(self) -> Load:
        status = self._engine_loop.status
        return Load(
            **asdict(self._engine_loop.totals),
            running=status.running_count,
            waiting=max(self._engine_loop.unfinished_count - status.running_count, 0),
            paused=status.blocked_reason is not None,
            kv_tokens=status.kv_token_count,
            kv_capacity=status.kv_token_capacity,
        )

    def check_health(self) -> None:
        self._engine_loop.check_health(self._config.watchdog_timeout + HEALTH_CHECK_MARGIN_SECONDS)

    def get_server_info(self) -> dict[str, Any]:
        return structs.asdict(self._config) | {
            "placement": self._config.resolved_placement,
            "dp_size": self._config.dp_size or 1,
            "device": str(self._device),
            "dtype": str(self._dtype).removeprefix("torch."),
            "context_length": self._engine_loop.status.context_length,
            "max_total_tokens": self._engine_loop.status.kv_token_capacity,
            "weight_version": self._engine_loop.status.weight_version,
        }

    def get_model_info(self) -> dict[str, Any]:
        return {
            "model_path": self._config.model_path,
            "tokenizer_path": self._config.tokenizer_path or self._config.model_path,
            "is_generation": True,
            "weight_version": self._engine_loop.status.weight_version,
        }
