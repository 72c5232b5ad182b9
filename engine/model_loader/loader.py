"""Turns a checkpoint into the validated chunks of a complete model."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from rollout.engine.layers.spec import ModelSpec
from rollout.engine.model_loader.adapter import ADAPTER_CONFIG_FILE_NAME, read_adapter
from rollout.engine.model_loader.block_fp8 import (
    SCALE_SUFFIX,
    is_block_fp8_config,
    order_scales_first,
)
from rollout.engine.model_loader.checkpoint import read_weights
from rollout.engine.model_loader.dequantization import convert_modules, create_dequantizer
from rollout.engine.model_loader.hub import CONFIG_FILE_NAME, fetch_file, read_json
from rollout.engine.model_loader.kv_scales import is_kv_scale_name
from rollout.engine.model_loader.weight_schema import (
    WeightChunk,
    WeightSchema,
    normalize_weight_name,
)
from rollout.engine.models.vision_language import TOWER_WEIGHT_PREFIXES

MAX_LISTED_NAME_COUNT = 5


def read_checkpoint_chunks(
    schema: WeightSchema, model_path: str, load_format: str
) -> Iterator[WeightChunk]:
    """Yield every weight of a checkpoint, merged with the adapter in its directory, if any."""
    adapter = read_adapter(schema, model_path)
    for chunk in read_base_chunks(schema, model_path, load_format):
        if adapter is None or schema.is_mtp_name(chunk.name) or is_kv_scale_name(chunk.name):
            yield chunk
        else:
            yield adapter.merge_into(chunk)


def read_base_chunks(
    schema: WeightSchema, model_path: str, load_format: str
) -> Iterator[WeightChunk]:
    """Yield every weight of a checkpoint, memory-mapped. At the end, raise if any is missing.

    An MTP head may be missing as a whole, since transformers does not save it.
    """
    missing_names = {*schema.shapes, *schema.mtp_shapes}
    for chunk in schema.iter_chunks(_read_tensors(schema, model_path, load_format)):
        if not (chunk.name.endswith(SCALE_SUFFIX) or is_kv_scale_name(chunk.name)):
            component_names, _ = schema.get_components(chunk.name)
            missing_names.difference_update(component_names)
        yield chunk
    if missing_names.issuperset(schema.mtp_shapes):
        missing_names.difference_update(schema.mtp_shapes)
    if missing_names:
        listed_names = ", ".join(sorted(missing_names)[:MAX_LISTED_NAME_COUNT])
        raise ValueError(
            f"model_path {model_path!r} lacks {len(missing_names)} weights, such as {listed_names}"
        )


def read_tower_weights(
    schema: WeightSchema, model_path: str, load_format: str
) -> list[tuple[str, Tensor]]:
    """Return copies of the vision tower's weights, which stay valid if the files change."""
    return [
        (chunk.name, chunk.rows.clone())
        for chunk in read_checkpoint_chunks(schema, model_path, load_format)
        if chunk.name.startswith(TOWER_WEIGHT_PREFIXES)
    ]


def read_mtp_tensors(spec: ModelSpec, model_path: str, load_format: str) -> dict[str, Tensor]:
    """Return the tensors of the checkpoint's MTP head, if any: dequantized, and split by expert."""
    assert spec.mtp is not None
    # The head depends only on the last layer, and the schema of all layers is slow to build.
    last_layer_spec = replace(
        spec, layers=spec.layers[-1:], vision=None, is_quantized=False, has_block_scales=False
    )
    schema = WeightSchema(last_layer_spec, torch.float32)
    tensors = _read_tensors(schema, model_path, load_format, name_prefix=spec.mtp.prefix)
    return {chunk.name: chunk.rows for chunk in schema.iter_chunks(tensors)}


def has_adapter(model_path: str) -> bool:
    """Return whether `read_checkpoint_chunks` merges an adapter into this checkpoint."""
    return fetch_file(model_path, ADAPTER_CONFIG_FILE_NAME) is not None


def _read_tensors(
    schema: WeightSchema, model_path: str, load_format: str, name_prefix: str = ""
) -> Iterator[tuple[str, Tensor]]:
    """Yield a checkpoint's tensors, dequantized by its own config.json unless they run in FP8."""
    tensors = read_weights(model_path, load_format)
    if name_prefix:
        tensors = (
            (name, tensor)
            for name, tensor in tensors
            if normalize_weight_name(name).startswith(name_prefix)
        )
    config_path = fetch_file(model_path, CONFIG_FILE_NAME)
    saved_config = {} if config_path is None else read_json(config_path, dict[str, Any])
    quantization_config = saved_config.get("quantization_config")
    if not quantization_config:
        yield from tensors
        return
    is_kept = schema.accepts_block_fp8 and is_block_fp8_config(quantization_config)
    if is_kept and not has_adapter(model_path):
        yield from convert_modules(tensors, order_scales_first)
        return
    for name, tensor in convert_modules(tensors, create_dequantizer(quantization_config)):
        if not _is_placeholder_bias(schema, name, tensor):
            yield name, tensor


def _is_placeholder_bias(schema: WeightSchema, name: str, tensor: Tensor) -> bool:
    """GPTQ checkpoints store a bias of zeros for a layer that has none."""
    if not name.endswith(".bias") or tensor.any():
        return False
    try:
        schema.get_components(name)
    except ValueError:
        return True
    return False
