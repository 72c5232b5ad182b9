"""Selects the draft model that the speculation options describe."""

from pathlib import Path

from rollout.engine.config import EngineConfig
from rollout.engine.model_loader.hub import read_saved_config
from rollout.engine.model_loader.model_info import ModelInfo
from rollout.engine.model_loader.weight_schema import DraftWeightSchema
from rollout.engine.spec_decode.checkpoint_writer import UNSUPPORTED_MESSAGE
from rollout.engine.spec_decode.dflash.config import is_dflash_config
from rollout.engine.spec_decode.dflash.loader import DFLASH_ALGORITHMS, load_dflash_model
from rollout.engine.spec_decode.drafter import DraftModel
from rollout.engine.spec_decode.eagle.loader import (
    UntrainedDraftModel,
    create_mtp_model,
    load_eagle_model,
)
from rollout.engine.spec_decode.eagle.mtp_checkpoint import (
    create_updatable_head,
    find_target_head,
    is_saved_head,
    load_saved_head,
)


def load_draft_model(config: EngineConfig, model_info: ModelInfo) -> DraftModel | None:
    """Return None without speculation. The tensors of a checkpoint are only memory-mapped."""
    if config.speculative_algorithm is None:
        return None
    if config.uses_mtp_head:
        return create_mtp_model(create_updatable_head(config, model_info.spec), config)
    if config.speculative_draft_model_path is not None:
        return _load_checkpoint(config.speculative_draft_model_path, config, model_info)
    head = find_target_head(config, model_info)
    if head is not None:
        return create_mtp_model(head, config)
    return UntrainedDraftModel(config, model_info)


def load_draft_weight_schema(
    config: EngineConfig, model_info: ModelInfo
) -> DraftWeightSchema | None:
    """Return the names and shapes of the `draft.` weights, for a process that runs no rank."""
    draft_model = load_draft_model(config, model_info)
    return None if draft_model is None else draft_model.weight_schema


def check_draft_output_directory(
    config: EngineConfig, model_info: ModelInfo, directory: Path
) -> None:
    """Raise `ValueError` unless an engine with `config` can save its draft model in `directory`."""
    draft_model = load_draft_model(config, model_info)
    assert draft_model is not None
    if draft_model.checkpoint_writer is None:
        raise ValueError(UNSUPPORTED_MESSAGE)
    draft_model.checkpoint_writer.check_output_directory(directory)


def _load_checkpoint(path: str, config: EngineConfig, model_info: ModelInfo) -> DraftModel:
    algorithm = config.speculative_algorithm
    saved_config = read_saved_config(path, "speculative_draft_model_path")
    is_dflash = is_dflash_config(saved_config)
    if algorithm in DFLASH_ALGORITHMS or (is_dflash and algorithm == "auto"):
        return load_dflash_model(config, model_info.spec)
    if is_dflash:
        raise ValueError(
            f"speculative_draft_model_path {path!r} needs speculative_algorithm 'auto', 'DFLASH' "
            f"or 'DSPARK', not {algorithm!r}"
        )
    if is_saved_head(saved_config):
        return create_mtp_model(load_saved_head(path, model_info), config)
    return load_eagle_model(path, config, model_info.spec)
