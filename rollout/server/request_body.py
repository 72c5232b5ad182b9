"""Reading and validation of JSON request bodies."""

import asyncio
import gc
from typing import Any, ClassVar

import msgspec
from starlette.datastructures import QueryParams
from starlette.requests import Request

from rollout.server.errors import HttpError

MAX_INLINE_BODY_BYTES = 1 << 20  # a few milliseconds of parsing


class RequestBody(msgspec.Struct, kw_only=True, forbid_unknown_fields=True):
    """Base class of request bodies. A null field gets its default; an unknown one is an error."""

    # Undeclared fields that are accepted if false, because false describes what the server does.
    ACCEPTED_IF_FALSE: ClassVar[frozenset[str]] = frozenset()
    # Undeclared fields that are accepted if they are an empty list.
    ACCEPTED_IF_EMPTY: ClassVar[frozenset[str]] = frozenset()
    # Whether fields can also be query parameters. Those are strings, so conversions are not strict.
    ACCEPTS_QUERY: ClassVar[bool] = False


async def read_body(request: Request, body_type: type[RequestBody], max_bytes: int) -> RequestBody:
    """Read and validate the body. Raise a 413 as soon as it is known to exceed `max_bytes`."""
    _check_body_size(int(request.headers.get("content-length", 0)), max_bytes)
    data = bytearray()
    async for chunk in request.stream():
        data += chunk
        _check_body_size(len(data), max_bytes)
    query_fields = _get_query_fields(request.query_params) if body_type.ACCEPTS_QUERY else {}
    if len(data) <= MAX_INLINE_BODY_BYTES:
        return _parse_body(data, query_fields, body_type)
    return await asyncio.to_thread(_parse_large_body, data, query_fields, body_type)


def _get_query_fields(query_params: QueryParams) -> dict[str, Any]:
    """A repeated parameter is a list."""
    fields: dict[str, Any] = {}
    for name, value in query_params.multi_items():
        fields.setdefault(name, []).append(value)
    return {name: values[0] if len(values) == 1 else values for name, values in fields.items()}


def _check_body_size(byte_count: int, max_bytes: int) -> None:
    if byte_count > max_bytes:
        raise HttpError(413, f"the request body exceeds --max-body-bytes ({max_bytes:,})")


def _parse_body(
    data: bytearray, query_fields: dict[str, Any], body_type: type[RequestBody]
) -> RequestBody:
    try:
        fields = msgspec.json.decode(data or b"{}", type=dict)
        fields.update(query_fields)
        for name in body_type.ACCEPTED_IF_FALSE & fields.keys():
            if fields[name] is False:
                del fields[name]
        for name in body_type.ACCEPTED_IF_EMPTY & fields.keys():
            if fields[name] == []:
                del fields[name]
        non_null_fields = {name: value for name, value in fields.items() if value is not None}
        return msgspec.convert(non_null_fields, body_type, strict=not body_type.ACCEPTS_QUERY)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        # msgspec reports a field as the JSONPath `$.name`.
        raise ValueError(f"request body: {error}".replace("`$.", "`")) from None


def _parse_large_body(
    data: bytearray, query_fields: dict[str, Any], body_type: type[RequestBody]
) -> RequestBody:
    # msgspec holds the GIL, so even a worker thread delays the event loop. For a body with many
    # lists, most of that time would be garbage collections that free nothing.
    gc.disable()
    try:
        return _parse_body(data, query_fields, body_type)
    finally:
        gc.enable()
