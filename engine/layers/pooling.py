"""Recognizes reward and embedding models, which have no LM head."""

from dataclasses import dataclass
from typing import Any

from rollout.engine.layers.weight_table import WeightTable

CLASSIFIER_WEIGHT_NAME = "score.weight"
CLASSIFIER_SUFFIX = "ForSequenceClassification"
BASE_MODEL_SUFFIX = "Model"


@dataclass(frozen=True, kw_only=True)
class PoolingSpec:
    """The head of a model that only encodes prompts."""

    labels: tuple[str, ...] = ()  # One for each class score. An embedding model has none.

    def allocate_head(self, table: WeightTable, hidden_size: int, lm_head_name: str) -> None:
        """Call it last. A checkpoint may have an unused LM head, or omit the `model.` prefix."""
        table.alternative_names |= {name.removeprefix("model."): name for name in table.tensors}
        table.ignored_patterns.append(rf"^{lm_head_name}\.")
        if self.labels:
            table.allocate_replicated(CLASSIFIER_WEIGHT_NAME, len(self.labels), hidden_size)


def get_supported_architectures(causal_lm_name: str) -> list[str]:
    """Return the names of the classes that have the decoder of the class `causal_lm_name`."""
    stem = causal_lm_name
    for suffix in ("ForCausalLM", "ForConditionalGeneration", "LMHeadModel"):
        stem = stem.removesuffix(suffix)
    names = [causal_lm_name]
    for suffix in (CLASSIFIER_SUFFIX, BASE_MODEL_SUFFIX):
        names += [stem + suffix, f"{stem}Text{suffix}"]  # The second is in multimodal families.
    return names


def build_pooling_spec(hf_config: Any, is_embedding: bool) -> PoolingSpec | None:
    """Return the head of a model that cannot generate, or None for a causal language model."""
    architecture = (hf_config.architectures or [""])[0]
    if architecture.endswith(CLASSIFIER_SUFFIX):
        labels = tuple(hf_config.id2label[index] for index in range(hf_config.num_labels))
        return PoolingSpec(labels=labels)
    is_base_model = architecture.endswith(BASE_MODEL_SUFFIX) and "LMHead" not in architecture
    return PoolingSpec() if is_base_model or is_embedding else None
