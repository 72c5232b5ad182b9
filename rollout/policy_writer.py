"""Checks a trainer's model or named tensors, and copies them into the engine."""

from collections.abc import Iterable, Iterator
from copy import deepcopy
from itertools import chain
from typing import Any

import torch
from msgspec import structs

from rollout import weight_sync
from rollout.engine.config import EngineConfig
from rollout.engine.model_loader.checkpoint import WEIGHT_FILE_NAMES
from rollout.engine.model_loader.checksum import compute_checksum
from rollout.engine.model_loader.compatibility import check_config_matches
from rollout.engine.model_loader.loader import read_tower_weights
from rollout.engine.model_loader.model_info import ModelInfo
from rollout.engine.model_loader.weight_schema import (
    DRAFT_PREFIX,
    NamedTensors,
    WeightChunk,
    WeightSchema,
)
from rollout.engine.status import UpdateOptions
from rollout.engine_loop import EngineLoop
from rollout.executor import weight_commands
from rollout.executor.base import Executor

Policy = torch.nn.Module | NamedTensors


class PolicyWriter:
    def __init__(
        self, engine_loop: EngineLoop, config: EngineConfig, model_info: ModelInfo
    ) -> None:
        self._engine_loop = engine_loop
        self._config = config
        self._model_info = model_info
        self._accepted_config_fields: dict[str, Any] | None = None
        self._tower_weights: list[tuple[str, torch.Tensor]] | None = None

    def check_policy_config(self, policy: object) -> None:
        policy_config = weight_sync.get_policy_config(policy)
        # The check takes milliseconds, and a trainer sends the same config in every step.
        if policy_config is not None and vars(policy_config) != self._accepted_config_fields:
            check_config_matches(self._model_info, policy_config, "the policy")
            self._accepted_config_fields = deepcopy(vars(policy_config))

    def check_weights_are_exact(self, argument_name: str) -> None:
        if self._model_info.spec.is_quantized:
            raise ValueError(
                f"{argument_name} is not supported with quantization='fp8', which changes the "
                "weights' values"
            )

    def write_policy(self, policy: Policy, options: UpdateOptions, verify: bool) -> None:
        options = structs.replace(
            options, has_merged_adapter=weight_sync.has_merged_adapter(policy)
        )
        with self._engine_loop.acquire_executor(wait_until_idle=True) as executor:
            chunks = executor.weight_schema.iter_chunks(_get_named_tensors(policy))
            if self._lacks_vision_tower(policy):
                chunks = chain(self._get_tower_chunks(executor.weight_schema), chunks)
            if not verify:
                executor.write_weights(chunks, options)
                return
            checksums: dict[str, int] = {}
            executor.write_weights(_record_checksums(chunks, checksums, executor), options)
            executor.execute_command(weight_commands.BeginUpdate())
            executor.execute_command(weight_commands.EndUpdate(checksums=checksums))

    def _lacks_vision_tower(self, policy: Policy) -> bool:
        """`AutoModelForCausalLM` loads only the decoder of a checkpoint such as Qwen3.5's."""
        if self._model_info.spec.vision is None:
            return False
        policy_config = weight_sync.get_policy_config(policy)
        return policy_config is not None and "vision_config" not in vars(policy_config)

    def _get_tower_chunks(self, schema: WeightSchema) -> Iterator[WeightChunk]:
        """Return the checkpoint's tower, since a release may have discarded the engine's."""
        if self._tower_weights is None:
            config = self._config
            load_format = config.load_format if config.load_format in WEIGHT_FILE_NAMES else "auto"
            try:
                self._tower_weights = read_tower_weights(
                    schema, config.checkpoint_path, load_format
                )
            except ValueError as error:
                raise ValueError(
                    f"the policy has no vision tower, and {error}: set language_model_only=True"
                ) from None
        return schema.iter_chunks(self._tower_weights)


def _record_checksums(
    chunks: Iterable[WeightChunk], checksums: dict[str, int], executor: Executor
) -> Iterator[WeightChunk]:
    """Yield `chunks`, and add the checksum of each one that the engine stores to `checksums`."""
    schema = executor.weight_schema
    for chunk in chunks:
        if not chunk.name.startswith(DRAFT_PREFIX) or schema.resolve_draft_name(chunk.name):
            checksums[chunk.name] = compute_checksum(chunk.rows, schema.dtype)
        yield chunk


def _get_named_tensors(policy: Policy) -> NamedTensors:
    if isinstance(policy, torch.nn.Module):
        return weight_sync.named_weights(policy)
    return _require_nonempty(policy) if isinstance(policy, Iterator) else policy


def _require_nonempty(named_tensors: Iterator[Any]) -> Iterator[Any]:
    """An exhausted iterator would otherwise give the old weights a new version."""
    try:
        yield next(named_tensors)
    except StopIteration:
        raise ValueError(
            "no weights came: if they are an iterator, an earlier update may have exhausted it"
        ) from None
    yield from named_tensors
