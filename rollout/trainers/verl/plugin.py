"""The `verl.plugins` entry point, which every process loads at the end of `import verl`.

It is also loaded in runs that use another backend, so it changes nothing for those.
"""

import copy
import pkgutil
from functools import partial
from typing import Any

from rollout.trainers.support import TrainerChangedError, logger
from rollout.trainers.verl import BACKEND_NAME, VERL

ADAPTER_CLASS_PATH = "rollout.trainers.verl.adapter.EngineAdapter"
REPLICA_CLASS_PATH = "rollout.trainers.verl.replica:EngineReplica"


def _register_backend() -> None:
    adapter_registry = VERL.resolve_name("verl.workers.rollout.base:_ROLLOUT_REGISTRY")
    replica_registry = VERL.resolve_name("verl.workers.rollout.replica:RolloutReplicaRegistry")
    adapter_registry[BACKEND_NAME, "async"] = ADAPTER_CLASS_PATH
    replica_registry.register(BACKEND_NAME, partial(pkgutil.resolve_name, REPLICA_CLASS_PATH))


def _allow_teacher_top_k() -> None:
    """verl accepts a distillation teacher's top-k logprobs only from vLLM and SGLang."""
    config_class = VERL.resolve_name("verl.workers.config:DistillationTeacherModelConfig")
    original_validate = VERL.resolve_name("_validate_topk_logprobs", config_class)

    def validate_topk_logprobs(config: Any, use_topk: bool, topk: int | None) -> None:
        if config.inference.name != BACKEND_NAME or topk is None:
            original_validate(config, use_topk, topk)

    config_class._validate_topk_logprobs = validate_topk_logprobs


def _allow_rollout_top_k() -> None:
    """verl accepts `rollout.topk_log_probs` only for vLLM. The adapter checks that setting."""
    config_class = VERL.resolve_name("verl.workers.config:RolloutConfig")
    original_validate = VERL.resolve_name("__post_init__", config_class)

    def validate_config(config: Any) -> None:
        if config.name != BACKEND_NAME:
            original_validate(config)
            return
        topk_log_probs = config.topk_log_probs
        # verl's configs are frozen.
        object.__setattr__(config, "topk_log_probs", 0)
        original_validate(config)
        object.__setattr__(config, "topk_log_probs", topk_log_probs)

    config_class.__post_init__ = validate_config


def _allow_score_centering() -> None:
    """verl accepts score centering, which reads `rollout.topk_log_probs`, only for vLLM."""
    config_module = VERL.resolve_name("verl.utils.config")
    original_validate = VERL.resolve_name("_validate_score_centering_config", config_module)

    def validate_score_centering(config: Any) -> None:
        config_copy = copy.deepcopy(config)
        rollout_config = config_copy.actor_rollout_ref.rollout
        if rollout_config.get("name") == BACKEND_NAME:
            rollout_config.name = "vllm"
        original_validate(config_copy)

    config_module._validate_score_centering_config = validate_score_centering


try:
    _register_backend()
    # With an older verl, the adapter raises once a run selects this backend.
    if VERL.is_supported_version(VERL.resolve_name("verl:__version__")):
        _allow_teacher_top_k()
        _allow_rollout_top_k()
        _allow_score_centering()
except TrainerChangedError as error:
    logger.error("%s", error)  # verl suppresses a plugin's exceptions
    raise
