"""Loads the DFlash or DSpark model that the speculation options describe."""

from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from rollout.engine.config import EngineConfig
from rollout.engine.layers.embedding import EMBEDDING_WEIGHT_NAME, LM_HEAD_WEIGHT_NAME
from rollout.engine.layers.spec import ModelSpec
from rollout.engine.memory.region import Allocate
from rollout.engine.memory.slab_layout import PagedArena
from rollout.engine.resolved_config import ResolvedConfig
from rollout.engine.spec_decode.cost_model import StepCosts, estimate_block_step_costs
from rollout.engine.spec_decode.dflash.checkpoint import (
    DFlashCheckpointWriter,
    DFlashWeightSchema,
    load_dflash_checkpoint,
)
from rollout.engine.spec_decode.dflash.config import DFlashConfig
from rollout.engine.spec_decode.dflash.drafter import DFlashBuffers
from rollout.engine.spec_decode.dflash.network import build_training_spec
from rollout.engine.spec_decode.ngram import allocate_ngram_state
from rollout.engine.spec_decode.target_weights import is_target_weight
from rollout.engine.spec_decode.training.network import TrainingSpec
from rollout.engine.spec_decode.training.sizes import allocate_training_buffers
from rollout.engine.spec_decode.weight_schema import EMBEDDING_NAME
from rollout.kernels.tuning import DeviceProfile

DFLASH_ALGORITHMS = ("DFLASH", "DSPARK")  # the checkpoint decides which of the two it is


@dataclass(frozen=True, kw_only=True)
class DFlashDraftModel:
    """The `DraftModel` of a DFlash or DSpark checkpoint."""

    config: DFlashConfig
    tensors: dict[str, Tensor]
    weight_schema: DFlashWeightSchema
    checkpoint_writer: DFlashCheckpointWriter
    training_spec: TrainingSpec | None  # None unless the engine trains the model
    has_ngram_bias: bool
    is_pretrained: bool = True
    copies_target_lm_head: bool = False

    @property
    def spec(self) -> ModelSpec:
        return self.config.spec

    @property
    def max_depth(self) -> int:
        return self.config.max_depth

    def get_initial_tensors(self) -> dict[str, Tensor]:
        return self.tensors

    def create_cache(self, directory: Path, model_name: str) -> None:
        return None

    def estimate_step_costs(
        self, target_spec: ModelSpec, dtype: torch.dtype, profile: DeviceProfile
    ) -> StepCosts:
        markov_parameter_count = self.config.markov_rank * self.spec.vocab_size
        return estimate_block_step_costs(
            target_spec, self.spec, markov_parameter_count, dtype, profile
        )

    def allocate_buffers(
        self,
        dtype: torch.dtype,
        resolved_config: ResolvedConfig,
        allocate: Allocate,
        allocate_paged: PagedArena,
    ) -> DFlashBuffers:
        ngram_state = None
        if self.has_ngram_bias:
            vocab_size = self.config.target_vocab_size
            ngram_state = allocate_ngram_state(vocab_size, resolved_config, allocate)
        return DFlashBuffers(
            self.config,
            dtype,
            resolved_config,
            allocate,
            allocate_paged,
            training=allocate_training_buffers(
                self.training_spec, dtype, resolved_config, allocate
            ),
            ngram_state=ngram_state,
        )


def load_dflash_model(config: EngineConfig, target_spec: ModelSpec) -> DFlashDraftModel:
    path = config.speculative_draft_model_path
    assert path is not None
    checkpoint = load_dflash_checkpoint(path, target_spec, "speculative_draft_model_path")
    max_depth = checkpoint.config.max_depth
    if (config.speculative_num_steps or 0) > max_depth:
        raise ValueError(
            f"speculative_num_steps is {config.speculative_num_steps}, but the draft model "
            f"predicts only {max_depth} tokens with its block_size of "
            f"{checkpoint.config.block_size}"
        )
    if is_target_weight(checkpoint.tensors.get(EMBEDDING_NAME), EMBEDDING_WEIGHT_NAME, config):
        checkpoint = checkpoint.drop_embedding()
    head_name = EMBEDDING_WEIGHT_NAME if target_spec.tie_word_embeddings else LM_HEAD_WEIGHT_NAME
    if is_target_weight(checkpoint.tensors.get(LM_HEAD_WEIGHT_NAME), head_name, config):
        checkpoint = checkpoint.drop_lm_head()
    is_trained = config.speculative_algorithm == "auto"
    return DFlashDraftModel(
        config=checkpoint.config,
        tensors=checkpoint.tensors,
        weight_schema=DFlashWeightSchema(checkpoint.config, target_spec),
        checkpoint_writer=DFlashCheckpointWriter(checkpoint, path),
        training_spec=build_training_spec(checkpoint.config) if is_trained else None,
        has_ngram_bias=not config.speculative_disable_ngram_bias,
    )
