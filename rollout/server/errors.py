"""Conversion of exceptions to HTTP error responses."""

from typing import Any

import msgspec
from starlette.responses import Response

from rollout import QueueFullError, RankError

# The first matching type applies. The engine raises a plain RuntimeError for a call that its
# current state does not allow.
STATUS_CODES: dict[type[Exception], int] = {
    QueueFullError: 429,
    RankError: 503,
    ValueError: 400,
    RuntimeError: 409,
}


class HttpError(Exception):
    """An error with an explicit HTTP status code."""

    def __init__(self, status_code: int, message: str) -> None:
        super().__init__(message)
        self.status_code = status_code


# Any other exception is a bug: it is logged, and the client gets a 500 without details.
REPORTED_ERRORS = (HttpError, ValueError, RuntimeError)


def make_error_body(error: Exception) -> dict[str, Any]:
    """OpenAI clients read `error`; clients of SGLang's weight routes read the other two keys."""
    status_code = _get_status_code(error)
    message = str(error).encode(errors="backslashreplace").decode()  # escapes lone surrogates
    error_type = "invalid_request_error" if status_code < 500 else "server_error"
    return {
        "error": {"message": message, "type": error_type, "code": status_code},
        "success": False,
        "message": message,
    }


def make_error_response(error: Exception) -> Response:
    """Return the JSON response for one of `REPORTED_ERRORS`."""
    status_code = _get_status_code(error)
    return Response(
        msgspec.json.encode(make_error_body(error)),
        status_code=status_code,
        headers={"www-authenticate": "Bearer"} if status_code == 401 else None,
        media_type="application/json",
    )


def _get_status_code(error: Exception) -> int:
    if isinstance(error, HttpError):
        return error.status_code
    return next(code for error_type, code in STATUS_CODES.items() if isinstance(error, error_type))
