"""Loads or initializes the EAGLE model or MTP head that the speculation options describe."""

from pathlib import Path

import torch
from torch import Tensor

from rollout.engine.config import EngineConfig
from rollout.engine.layers.embedding import EMBEDDING_WEIGHT_NAME
from rollout.engine.layers.spec import ModelSpec, pad_vocab_size
from rollout.engine.memory.region import Allocate
from rollout.engine.memory.slab_layout import PagedArena
from rollout.engine.model_loader.model_info import ModelInfo
from rollout.engine.model_loader.weight_schema import DraftWeightSchema
from rollout.engine.resolved_config import MAX_DRAFT_DEPTH, ResolvedConfig
from rollout.engine.spec_decode.checkpoint_writer import CheckpointWriter
from rollout.engine.spec_decode.cost_model import (
    StepCosts,
    count_gemm_parameters,
    estimate_step_costs,
)
from rollout.engine.spec_decode.draft_cache import DraftCache
from rollout.engine.spec_decode.eagle.checkpoint import (
    Eagle3CheckpointWriter,
    EagleCheckpoint,
    load_checkpoint,
)
from rollout.engine.spec_decode.eagle.drafter import EagleBuffers
from rollout.engine.spec_decode.eagle.eagle3 import Eagle3Config
from rollout.engine.spec_decode.eagle.initialization import build_default_config, initialize_tensors
from rollout.engine.spec_decode.eagle.model import EagleConfig
from rollout.engine.spec_decode.eagle.mtp import MtpConfig
from rollout.engine.spec_decode.eagle.mtp_checkpoint import MtpCheckpointWriter, MtpWeightSchema
from rollout.engine.spec_decode.eagle.weight_schema import EagleWeightSchema
from rollout.engine.spec_decode.ngram import allocate_ngram_state
from rollout.engine.spec_decode.target_weights import is_target_weight
from rollout.engine.spec_decode.training.sizes import allocate_training_buffers
from rollout.engine.spec_decode.weight_schema import EMBEDDING_NAME
from rollout.kernels.tuning import DeviceProfile


class EagleDraftModel:
    """The `DraftModel` of an EAGLE checkpoint or an MTP head."""

    is_pretrained = True
    max_depth = MAX_DRAFT_DEPTH

    def __init__(
        self,
        checkpoint: EagleCheckpoint[EagleConfig],
        engine_config: EngineConfig,
        weight_schema: DraftWeightSchema,
        checkpoint_writer: CheckpointWriter | None,
    ) -> None:
        self.config = checkpoint.config
        self.spec = checkpoint.config.spec
        self.copies_target_lm_head = checkpoint.config.copies_target_lm_head
        self.weight_schema = weight_schema
        self.checkpoint_writer = checkpoint_writer
        self._tensors = checkpoint.tensors
        self._engine_config = engine_config
        self.training_spec = None
        if engine_config.speculative_algorithm == "auto":
            self.training_spec = checkpoint.config.build_training_spec()

    def get_initial_tensors(self) -> dict[str, Tensor]:
        return self._tensors

    def create_cache(self, directory: Path, model_name: str) -> DraftCache | None:
        return None

    def estimate_step_costs(
        self, target_spec: ModelSpec, dtype: torch.dtype, profile: DeviceProfile
    ) -> StepCosts:
        parameter_count = count_gemm_parameters(
            self.spec,
            qkv_input_size=self.config.qkv_input_size,
            # A draft model without its own LM head uses the target's.
            vocab_size=self.spec.vocab_size or target_spec.vocab_size,
        )
        return estimate_step_costs(target_spec, self.spec, parameter_count, dtype, profile)

    def allocate_buffers(
        self,
        dtype: torch.dtype,
        resolved_config: ResolvedConfig,
        allocate: Allocate,
        allocate_paged: PagedArena,
    ) -> EagleBuffers:
        # The target's sharded LM head also writes the logits of its padding rows.
        tp_size = self._engine_config.tp_size
        target_logit_count = pad_vocab_size(self.config.target_vocab_size, tp_size)
        ngram_state = None
        if not self._engine_config.speculative_disable_ngram_bias:
            ngram_state = allocate_ngram_state(target_logit_count, resolved_config, allocate)
        return EagleBuffers(
            self.config,
            dtype,
            resolved_config,
            allocate,
            allocate_paged,
            target_logit_count=target_logit_count,
            training=allocate_training_buffers(
                self.training_spec, dtype, resolved_config, allocate
            ),
            ngram_state=ngram_state,
        )


class UntrainedDraftModel(EagleDraftModel):
    """The EAGLE-3 model that the engine trains from scratch, and keeps in the draft cache."""

    is_pretrained = False
    config: Eagle3Config

    def __init__(self, engine_config: EngineConfig, model_info: ModelInfo) -> None:
        config = build_default_config(model_info.spec, model_info.vocab_limit)
        super().__init__(
            EagleCheckpoint(config=config, tensors={}),
            engine_config,
            EagleWeightSchema(config, model_info.spec),
            Eagle3CheckpointWriter(config),
        )

    def get_initial_tensors(self) -> dict[str, Tensor]:
        return initialize_tensors(self.config, seed=self._engine_config.random_seed or 0)

    def create_cache(self, directory: Path, model_name: str) -> DraftCache:
        return DraftCache(directory, model_name, self.config)


def create_mtp_model(head: EagleCheckpoint[MtpConfig], config: EngineConfig) -> EagleDraftModel:
    return EagleDraftModel(
        head, config, MtpWeightSchema(head.config), MtpCheckpointWriter(head.config)
    )


def load_eagle_model(path: str, config: EngineConfig, target_spec: ModelSpec) -> EagleDraftModel:
    checkpoint = load_checkpoint(path, target_spec, "speculative_draft_model_path")
    if is_target_weight(checkpoint.tensors.get(EMBEDDING_NAME), EMBEDDING_WEIGHT_NAME, config):
        checkpoint = checkpoint.drop_embedding()
    checkpoint_writer = None
    if isinstance(checkpoint.config, Eagle3Config):
        checkpoint_writer = Eagle3CheckpointWriter(checkpoint.config)
    elif config.speculative_algorithm == "auto":
        raise ValueError(
            f"speculative_draft_model_path {path!r} is an EAGLE-1 or EAGLE-2 model, "
            "which speculative_algorithm='auto' cannot train: use 'EAGLE'"
        )
    weight_schema = EagleWeightSchema(checkpoint.config, target_spec)
    return EagleDraftModel(checkpoint, config, weight_schema, checkpoint_writer)
