"""Reads a GGUF file into a dequantized transformers model in host memory."""

import logging
import os
from importlib.util import find_spec
from typing import Any

import torch

from rollout.engine.config import EngineConfig
from rollout.engine.model_loader.hub import fetch_file
from rollout.engine.models.overrides import ROPE_FIELDS

logger = logging.getLogger("rollout")

GGUF_SUFFIX = ".gguf"


def load_gguf_model(config: EngineConfig, needs_tokenizer: bool) -> tuple[Any, Any]:
    """Return the model at `config.model_path` and its tokenizer, if that is needed.

    The path is a directory or a Hub repository id, followed by the name of the file.
    """
    if find_spec("gguf") is None:
        raise ValueError("a GGUF file needs `pip install rollout-engine[quantized]`")
    from gguf import GGUFReader
    from transformers import AutoModelForCausalLM, AutoTokenizer, GgufConfig

    location, file_name = os.path.split(config.model_path)
    path = fetch_file(location or os.curdir, file_name)
    if path is None:
        raise ValueError(f"model_path {config.model_path!r} does not exist")
    dtype = torch.float32 if config.dtype in ("float32", "float") else torch.bfloat16
    if config.dtype in ("float16", "half"):
        dtype = torch.float16
    try:
        if not config.model_overrides.keys() & ROPE_FIELDS:
            _check_rope_is_unscaled(GGUFReader(path))
        model = AutoModelForCausalLM.from_pretrained(
            path.parent,
            gguf_file=file_name,
            dtype=dtype,
            quantization_config=GgufConfig(dequantize=True),
        )
        tokenizer = None
        if needs_tokenizer and config.tokenizer_path is None:
            tokenizer = AutoTokenizer.from_pretrained(path.parent, gguf_file=file_name)
    except Exception as error:  # The readers raise several unrelated classes.
        raise ValueError(f"cannot read {path}: {error}") from error
    vars(model).pop("hf_quantizer", None)
    logger.warning("The GGUF weights of %s are dequantized to %s.", config.model_path, dtype)
    return model, tokenizer


def _check_rope_is_unscaled(reader: Any) -> None:
    """transformers drops a GGUF file's RoPE scaling, and would give wrong logits."""
    names = [tensor.name for tensor in reader.tensors if tensor.name.startswith("rope_")]
    for name, field in reader.fields.items():
        if name.endswith(".rope.scaling.type") and field.contents() != "none":
            names.append(name)
    if names:
        raise ValueError(
            f"its RoPE scaling ({names[0]}) is not read: give the original model's rope_scaling "
            "in json_model_override_args"
        )
