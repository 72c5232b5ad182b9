"""Turns the model and tokenizer arguments of `Engine` into files that every rank can read."""

import copy
import json
import os
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from msgspec import structs
from torch import nn
from transformers import PreTrainedTokenizerBase

from rollout.engine.config import EngineConfig, parse_engine_config
from rollout.engine.layers.pooling import CLASSIFIER_SUFFIX
from rollout.engine.model_loader.compatibility import get_config_dict
from rollout.engine.model_loader.gguf_model import GGUF_SUFFIX, load_gguf_model
from rollout.engine.model_loader.hub import CONFIG_FILE_NAME, fetch_files, resolve_commit
from rollout.engine.model_loader.model_info import (
    GENERATION_CONFIG_FILE_NAME,
    METADATA_FILE_PATTERNS,
    has_tokenizer_files,
)
from rollout.weight_sync import get_policy_config

ModelArgument = str | os.PathLike[str] | nn.Module


class ModelSource:
    """A checkpoint or a model in memory, and optionally a tokenizer in memory.

    Attributes:
        config: The caller's options. For a model in memory, `model_path` is only its name.
        policy: The model in memory, or that of a GGUF file. Its weights must be sent as an update.
    """

    def __init__(
        self,
        model: ModelArgument | None,
        tokenizer: Any,
        processor: Any,
        options: Mapping[str, Any],
    ) -> None:
        raw_options = {"model_path": model, **options}
        if isinstance(tokenizer, str | os.PathLike):
            raw_options["tokenizer"] = tokenizer  # vLLM's option, whose error names ours.
        self._model = None
        self.policy: nn.Module | None = None
        if isinstance(model, nn.Module):
            self.policy = model
            self._model = _find_transformers_model(model, bool(options.get("is_embedding")))
            raw_options["model_path"] = self._model.config.name_or_path
        self._tokenizer = tokenizer if processor is None else _get_tokenizer(processor, tokenizer)
        self.config = parse_engine_config(raw_options)
        if self._model is None and self.config.model_path.endswith(GGUF_SUFFIX):
            self._model, stored_tokenizer = load_gguf_model(self.config, tokenizer is None)
            self.policy = self._model
            self._tokenizer = stored_tokenizer if tokenizer is None else tokenizer
        self._check_arguments()
        if self.config.revision is not None:
            # A branch could move between two downloads.
            commit = resolve_commit(self.config.model_path, self.config.revision)
            self.config = structs.replace(self.config, revision=commit)

    @contextmanager
    def export_files(self) -> Iterator[EngineConfig]:
        """Yield the config to start the ranks with. Its paths are valid inside the block.

        The weights of a model in memory are not exported, and must be sent as an update.
        """
        config = self.config
        if self._model is None and self._tokenizer is None:
            yield config
            return
        with tempfile.TemporaryDirectory(prefix="rollout-model-") as directory:
            if self._tokenizer is not None:
                # Beside a config.json, AutoTokenizer may choose another class by `model_type`.
                tokenizer_path = os.path.join(directory, "tokenizer")
                self._tokenizer.save_pretrained(tokenizer_path)
                config = structs.replace(config, tokenizer_path=tokenizer_path)
            if self._model is not None:
                _save_configs(self._model, Path(directory))
                config = structs.replace(
                    config,
                    model_path=directory,
                    tokenizer_path=config.tokenizer_path or _find_tokenizer(config.model_path),
                    load_format="none",
                )
            yield config

    def _check_arguments(self) -> None:
        config = self.config
        if self._tokenizer is not None:
            if not isinstance(self._tokenizer, PreTrainedTokenizerBase):
                type_name = type(self._tokenizer).__name__
                raise ValueError(f"tokenizer must be a transformers tokenizer, not {type_name}")
            if config.tokenizer_path is not None:
                raise ValueError("give either tokenizer or tokenizer_path")
        if config.nnodes > 1 and (self._model is not None or self._tokenizer is not None):
            raise ValueError(
                f"nnodes={config.nnodes} needs a checkpoint that every node can read, not GGUF or "
                "a model, tokenizer or processor in memory"
            )
        if self._model is not None and (config.revision or config.load_format != "auto"):
            raise ValueError(
                "revision and load_format do not apply to a model in memory or to GGUF"
            )


def _get_tokenizer(processor: Any, tokenizer: Any) -> Any:
    """Return the tokenizer of `processor`, with the processor's chat template."""
    from transformers import ProcessorMixin  # It imports the image libraries.

    if not isinstance(processor, ProcessorMixin):
        type_name = type(processor).__name__
        raise ValueError(f"processor must be a transformers processor, not {type_name}")
    if tokenizer is not None:
        raise ValueError("give either tokenizer or processor")
    attributes = vars(processor)
    tokenizer = copy.deepcopy(attributes["tokenizer"])
    tokenizer.chat_template = attributes["chat_template"] or tokenizer.chat_template
    return tokenizer


def _find_transformers_model(policy: nn.Module, is_embedding: bool) -> Any:
    """Return the transformers model inside wrappers such as PEFT's, DDP or FSDP."""
    # Imported here because it takes seconds, which a caller that has a model has already spent.
    from transformers import PreTrainedModel

    hf_config = get_policy_config(policy)
    for module in policy.modules():
        if isinstance(module, PreTrainedModel) and module.config is hf_config:
            has_head = module.get_output_embeddings() is not None or _get_classifier_names(module)
            if not (has_head or is_embedding):
                raise ValueError(
                    f"{type(module).__name__} has no LM head: load it with AutoModelForCausalLM, "
                    "or set is_embedding"
                )
            return module
    raise ValueError(
        "model_path must be a path, a Hub name or a transformers model, "
        f"not {type(policy).__name__}"
    )


def _get_classifier_names(model: nn.Module) -> list[str]:
    """Return the sequence classification classes of `model`, whose own class may be a subclass."""
    names = [base.__name__ for base in type(model).__mro__]
    return [name for name in names if name.endswith(CLASSIFIER_SUFFIX)]


def _save_configs(model: Any, directory: Path) -> None:
    values = get_config_dict(model.config) | {
        "architectures": _get_classifier_names(model) or None,
        "dtype": str(model.dtype).removeprefix("torch."),  # `model.half()` does not update it.
    }
    (directory / CONFIG_FILE_NAME).write_text(json.dumps(values, default=str))
    generation_config = vars(model).get("generation_config")
    if generation_config is not None:
        values = {"eos_token_id": generation_config.eos_token_id}
        (directory / GENERATION_CONFIG_FILE_NAME).write_text(json.dumps(values))


def _find_tokenizer(name_or_path: str) -> str | None:
    """Return the directory that a model was loaded from, if it has a tokenizer."""
    if not name_or_path:
        return None
    try:
        directory = fetch_files(name_or_path, METADATA_FILE_PATTERNS, "the model's name_or_path")
    except ValueError as error:
        raise ValueError(f"pass tokenizer or tokenizer_path, since {error}") from error
    return str(directory) if has_tokenizer_files(directory) else None
