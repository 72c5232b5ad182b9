"""Vision-language models: a decoder in `text_config`, and a vision tower beside it."""

import copy
from dataclasses import replace
from typing import Any

from rollout.engine.layers.spec import ModelSpec
from rollout.engine.layers.vision_spec import VisionSpec
from rollout.engine.models import llama, qwen, qwen3_5
from rollout.engine.models.common import check_field

TIME_AXIS = 0  # The axes are time, height and width.
# The channel pairs of each axis, if the config has no `mrope_section`.
QWEN2_5_VL_SECTIONS = [16, 24, 24]
QWEN3_VL_SECTIONS = [24, 20, 20]
QWEN3_5_SECTIONS = [11, 11, 10]
# The decoder gets the names of a text model. Qwen2.5-VL's checkpoints have `visual.` at the top.
WEIGHT_RENAMES = (
    ("model.language_model.", "model."),
    ("model.text_model.", "model."),
    ("model.visual.", "visual."),
    ("visual.", "model.visual."),
)
TOWER_WEIGHT_PREFIXES = ("model.visual.", "model.vision_model.", "model.connector.")


def build_idefics3_spec(hf_config: Any) -> ModelSpec:
    text_config = _get_text_config(hf_config)
    check_field("text_config.model_type", text_config.model_type, "llama")
    vision = VisionSpec(
        tower="idefics",
        hf_config=hf_config,
        placeholder_ids={"image": hf_config.image_token_id},
        needs_content_parts=True,
    )
    return _add_vision(llama.build_llama_spec(text_config), vision)


def build_qwen2_5_vl_spec(hf_config: Any) -> ModelSpec:
    """Each M-RoPE axis has a contiguous range of channel pairs."""
    spec = qwen.build_qwen2_spec(_get_text_config(hf_config))
    sections = _get_mrope_sections(hf_config, QWEN2_5_VL_SECTIONS)
    if sum(sections) != len(spec.rope.frequencies):
        raise ValueError(
            f"mrope_section={sections} must sum to {len(spec.rope.frequencies)}, half of head_dim"
        )
    pair_axes = [axis for axis, pair_count in enumerate(sections) for _ in range(pair_count)]
    return _add_qwen_vision(spec, hf_config, pair_axes, video_delimiter_ids=None)


def build_qwen3_vl_spec(hf_config: Any) -> ModelSpec:
    text_config = _get_text_config(hf_config)
    text_config.layer_types = ["full_attention"] * text_config.num_hidden_layers
    return _add_qwen3_vision(qwen.build_qwen3_spec(text_config), hf_config, QWEN3_VL_SECTIONS)


def build_qwen3_vl_moe_spec(hf_config: Any) -> ModelSpec:
    text_config = _get_text_config(hf_config)
    text_config.norm_topk_prob = True  # This model's router ignores the field.
    return _add_qwen3_vision(qwen.build_qwen3_moe_spec(text_config), hf_config, QWEN3_VL_SECTIONS)


def build_qwen3_5_spec(hf_config: Any) -> ModelSpec:
    spec = qwen3_5.build_qwen3_5_spec(_get_text_config(hf_config))
    return _add_qwen3_vision(spec, hf_config, QWEN3_5_SECTIONS)


def build_qwen3_5_moe_spec(hf_config: Any) -> ModelSpec:
    spec = qwen3_5.build_qwen3_5_moe_spec(_get_text_config(hf_config))
    return _add_qwen3_vision(spec, hf_config, QWEN3_5_SECTIONS)


def omit_vision_tower(spec: ModelSpec) -> ModelSpec:
    """Return the spec of the decoder alone, which accepts and discards the tower's weights."""
    if spec.vision is None:
        return spec
    prefixes = spec.weight_naming.ignored_prefixes + TOWER_WEIGHT_PREFIXES
    naming = replace(spec.weight_naming, ignored_prefixes=prefixes)
    return replace(spec, vision=None, weight_naming=naming)


def _get_text_config(hf_config: Any) -> Any:
    """Return a copy of the decoder's config. The outer config decides whether weights are tied."""
    text_config = copy.deepcopy(hf_config.text_config)
    text_config.tie_word_embeddings = hf_config.tie_word_embeddings
    return text_config


def _add_qwen3_vision(spec: ModelSpec, hf_config: Any, default_sections: list[int]) -> ModelSpec:
    """The M-RoPE axes take turns. Time gets the pairs that remain after the others' sections."""
    sections = _get_mrope_sections(hf_config, default_sections)
    pair_axes = []
    for pair_index in range(len(spec.rope.frequencies)):
        turn, axis = divmod(pair_index, len(sections))
        pair_axes.append(axis if turn < sections[axis] else TIME_AXIS)
    delimiter_ids = (hf_config.vision_start_token_id, hf_config.vision_end_token_id)
    return _add_qwen_vision(spec, hf_config, pair_axes, delimiter_ids)


def _add_qwen_vision(
    spec: ModelSpec,
    hf_config: Any,
    pair_axes: list[int],
    video_delimiter_ids: tuple[int, int] | None,
) -> ModelSpec:
    vision = VisionSpec(
        tower="qwen",
        hf_config=hf_config,
        placeholder_ids={"image": hf_config.image_token_id, "video": hf_config.video_token_id},
        video_delimiter_ids=video_delimiter_ids,
    )
    return _add_vision(replace(spec, rope=replace(spec.rope, pair_axes=tuple(pair_axes))), vision)


def _add_vision(spec: ModelSpec, vision: VisionSpec) -> ModelSpec:
    for modality, token_id in vision.placeholder_ids.items():
        if not 0 <= token_id < spec.vocab_size:
            raise ValueError(
                f"{modality}_token_id={token_id} is outside the vocabulary of {spec.vocab_size}"
            )
    ignored_prefixes = spec.weight_naming.ignored_prefixes
    naming = replace(
        spec.weight_naming,
        renames=WEIGHT_RENAMES + spec.weight_naming.renames,
        ignored_prefixes=tuple(sorted(set(ignored_prefixes) - set(TOWER_WEIGHT_PREFIXES))),
    )
    return replace(spec, vision=vision, weight_naming=naming)


def _get_mrope_sections(hf_config: Any, default: list[int]) -> list[int]:
    sections = list(hf_config.text_config.rope_parameters.get("mrope_section", default))
    if len(sections) != len(default):
        raise ValueError(f"mrope_section={sections} must have {len(default)} entries")
    return sections
