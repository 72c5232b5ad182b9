"""Checks that a sentence-transformers checkpoint pools in the way that the engine does."""

from typing import Any

from rollout.engine.model_loader.hub import fetch_file, read_json

MODULES_FILE_NAME = "modules.json"
POOLING_FILE_NAME = "1_Pooling/config.json"
SUPPORTED_MODULES = ("Transformer", "Pooling", "Normalize")


def check_last_token_pooling(model_path: str) -> None:
    """Raise ValueError if the checkpoint's embedding is not its last token's hidden state."""
    modules_path = fetch_file(model_path, MODULES_FILE_NAME)
    for module in read_json(modules_path, list[dict[str, Any]]) if modules_path else []:
        module_type = str(module.get("type"))
        if module_type.rpartition(".")[2] not in SUPPORTED_MODULES:
            raise ValueError(f"{modules_path}: the module {module_type} is not supported")
    pooling_path = fetch_file(model_path, POOLING_FILE_NAME)
    for name, value in (read_json(pooling_path, dict[str, Any]) if pooling_path else {}).items():
        is_last_token = name == "pooling_mode_lasttoken" or value in ("lasttoken", ["lasttoken"])
        if name.startswith("pooling_mode") and value and not is_last_token:
            raise ValueError(
                f"{pooling_path}: {name}={value!r} is not supported: expected last-token pooling"
            )
