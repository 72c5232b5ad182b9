"""Validation of the `model` field of a request."""

from collections.abc import Collection

from rollout.server.errors import HttpError

DEFAULT_MODEL_NAME = "default"  # what SGLang's clients send


def check_model_name(model: str | None, served_model_name: str) -> None:
    if model not in (None, DEFAULT_MODEL_NAME, served_model_name):
        raise HttpError(404, f"unknown model {model!r}: the served model is {served_model_name!r}")


def select_adapter(
    model: str | None, served_model_name: str, adapter_names: Collection[str]
) -> str | None:
    """Return the adapter that `model` names, alone or as SGLang's "base:adapter", if any."""
    if model is not None:
        for prefix in ("", f"{served_model_name}:", f"{DEFAULT_MODEL_NAME}:"):
            if model.startswith(prefix) and model.removeprefix(prefix) in adapter_names:
                return model.removeprefix(prefix)
    check_model_name(model, served_model_name)
    return None
