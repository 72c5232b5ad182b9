"""The names under which weight updates reach an EAGLE model: `draft.` and the checkpoint name."""

from itertools import islice

from torch import Tensor

from rollout.engine.layers.embedding import LM_HEAD_WEIGHT_NAME
from rollout.engine.layers.spec import ModelSpec
from rollout.engine.model_loader.checkpoint import read_weights
from rollout.engine.model_loader.weight_schema import DRAFT_PREFIX
from rollout.engine.spec_decode.eagle.checkpoint import load_checkpoint, normalize_tensor_name
from rollout.engine.spec_decode.eagle.model import EagleConfig
from rollout.engine.spec_decode.weight_schema import EMBEDDING_NAME, BaseWeightSchema

# Enough to get past the tensors that do not identify a draft checkpoint: embedding, t2d, LM head.
INSPECTED_TENSOR_COUNT = 4


class EagleWeightSchema(BaseWeightSchema):
    """The `DraftWeightSchema` of an EAGLE model."""

    def __init__(self, config: EagleConfig, target_spec: ModelSpec) -> None:
        super().__init__(config.get_weight_shapes())
        self._config = config
        self._target_spec = target_spec

    def normalize_name(self, name: str) -> str | None:
        normalized_name = normalize_tensor_name(name)
        if normalized_name == EMBEDDING_NAME and not self._config.has_own_embedding:
            return None
        return normalized_name

    def read_checkpoint(self, path: str, load_format: str) -> dict[str, Tensor] | None:
        first_tensors = islice(read_weights(path, load_format), INSPECTED_TENSOR_COUNT)
        first_names = {normalize_tensor_name(name) for name, _ in first_tensors}
        draft_only_names = self.shapes.keys() - {EMBEDDING_NAME, LM_HEAD_WEIGHT_NAME}
        if first_names.isdisjoint(draft_only_names):
            return None
        checkpoint = load_checkpoint(path, self._target_spec, "model_path")
        if not self._config.has_own_embedding:
            checkpoint = checkpoint.drop_embedding()
        if checkpoint.config != self._config:
            raise ValueError(
                f"model_path {path!r} holds a draft model whose config differs from this engine's"
            )
        return {DRAFT_PREFIX + name: tensor for name, tensor in checkpoint.tensors.items()}
