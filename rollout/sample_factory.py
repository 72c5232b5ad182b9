"""Creates the samples of validated prompts, with their request ids and seeds."""

import hashlib
import secrets
import threading
from collections.abc import Iterator, Sequence

import numpy as np
import torch

from rollout.engine.config import EngineConfig
from rollout.engine.model_loader.model_info import ModelInfo
from rollout.engine.request import (
    Request,
    Sample,
)
from rollout.prompt_input import ValidatedPrompt


class SampleFactory:
    def __init__(
        self,
        model_info: ModelInfo,
        config: EngineConfig,
        context_length: int,
        first_request_id: int,
    ) -> None:
        self._context_length = context_length
        self._empty_routed_experts = _make_empty_routed_experts(model_info, config)
        self._engine_seed = config.random_seed
        if self._engine_seed is None:
            self._engine_seed = secrets.randbits(64)
        self._next_request_id = first_request_id
        self._request_id_lock = threading.Lock()

    @property
    def records_routed_experts(self) -> bool:
        return self._empty_routed_experts is not None

    def reserve_request_ids(self, count: int) -> range:
        """Return consecutive unused ids. The seed of an unseeded request depends on its id."""
        with self._request_id_lock:
            start = self._next_request_id
            self._next_request_id += count
        return range(start, start + count)

    def create_groups(
        self, prompts: Sequence[ValidatedPrompt], reserved_ids: range | None = None
    ) -> list[list[Sample]]:
        """Return each prompt's samples. They take `reserved_ids` if its length is right."""
        sample_count = sum(prompt.prompt_input.sampling_params.n for prompt in prompts)
        if reserved_ids is None or len(reserved_ids) != sample_count:
            reserved_ids = self.reserve_request_ids(sample_count)
        request_ids = iter(reserved_ids)
        return [self._create_samples(prompt, request_ids) for prompt in prompts]

    def _create_samples(self, prompt: ValidatedPrompt, request_ids: Iterator[int]) -> list[Sample]:
        sampling_params = prompt.prompt_input.sampling_params
        max_length = self._context_length
        if sampling_params.max_new_tokens is not None:
            max_length = min(len(prompt.token_ids) + sampling_params.max_new_tokens, max_length)
        routed_experts = None
        if prompt.output_options.return_routed_experts:
            routed_experts = self._empty_routed_experts
        samples = []
        for sample_index in range(sampling_params.n):
            request_id = next(request_ids)
            request = Request(
                request_id=request_id,
                prompt_token_ids=prompt.token_ids,
                sampling_params=sampling_params,
                output_options=prompt.output_options,
                seed=self._derive_seed(sampling_params.sampling_seed, sample_index, request_id),
                max_length=max_length,
                stop_token_ids=prompt.stop_token_ids,
                cache_salt=prompt.prompt_input.cache_salt,
                grammar=prompt.grammar,
                media=prompt.media,
            )
            samples.append(
                Sample(request=request, token_ids=prompt.token_ids, routed_experts=routed_experts)
            )
        return samples

    def _derive_seed(self, sampling_seed: int | None, sample_index: int, request_id: int) -> int:
        """Return a sample's signed 64-bit seed. Seeded outputs depend on these exact keys."""
        if sampling_seed is None:
            key = repr(("engine", self._engine_seed, request_id))
        else:
            key = repr((sampling_seed, sample_index))
        digest = hashlib.blake2b(key.encode(), digest_size=8).digest()
        return int.from_bytes(digest, signed=True)


def _make_empty_routed_experts(model_info: ModelInfo, config: EngineConfig) -> np.ndarray | None:
    """Return a new sample's `routed_experts`, or None if the engine does not record them."""
    spec = model_info.spec
    if not config.enable_return_routed_experts or spec.moe is None:
        return None
    shape = (0, spec.layer_count, spec.moe.top_k)
    return torch.empty(shape, dtype=spec.moe.expert_id_dtype, device="cpu").numpy()
