"""Converts vLLM's `structured_outputs` and OpenAI's `response_format` to sampling keys."""

from collections.abc import Mapping
from typing import Any

JSON_OBJECT_SCHEMA = '{"type": "object"}'
SAMPLING_KEYS_BY_VLLM_NAME = {
    "json": "json_schema",
    "regex": "regex",
    "choice": "choice",
    "grammar": "ebnf",
    "structural_tag": "structural_tag",
}


def convert_structured_outputs(structured_outputs: Any) -> dict[str, Any]:
    if not isinstance(structured_outputs, Mapping):
        raise ValueError(
            f"`structured_outputs` must be a dict, not {type(structured_outputs).__name__}"
        )
    fields = {
        name: value
        for name, value in structured_outputs.items()
        if value is not None and value is not False
    }
    if fields == {"json_object": True}:
        return {"json_schema": JSON_OBJECT_SCHEMA}
    if len(fields) != 1 or not fields.keys() <= SAMPLING_KEYS_BY_VLLM_NAME.keys():
        names = ", ".join([*SAMPLING_KEYS_BY_VLLM_NAME, "json_object"])
        raise ValueError(f"`structured_outputs` must have one of {names}, but has {list(fields)}")
    return {SAMPLING_KEYS_BY_VLLM_NAME[name]: value for name, value in fields.items()}


def convert_response_format(response_format: Mapping[str, Any]) -> dict[str, Any]:
    match response_format:
        case {"type": "text"}:
            return {}
        case {"type": "json_object"}:
            return {"json_schema": JSON_OBJECT_SCHEMA}
        case {"type": "json_schema", "json_schema": {"schema": dict(schema)}}:
            return {"json_schema": schema}
        case {"type": "json_schema", "schema": dict(schema)}:  # The form of /v1/responses.
            return {"json_schema": schema}
        case {"type": "structural_tag"}:
            return {"structural_tag": response_format}
    raise ValueError(
        '`response_format` must have the `type` "text", "json_object", "structural_tag", or '
        '"json_schema" with an object as `schema`'
    )
