"""Errors in Anthropic's shape."""

from http import HTTPStatus

from gateway.fronts.http.errors import describe
from gateway.fronts.http.routes import Json
from seedspec.errors import ContextLengthError

_TYPES: dict[int, str] = {
    HTTPStatus.BAD_REQUEST: "invalid_request_error",
    HTTPStatus.UNAUTHORIZED: "authentication_error",
    HTTPStatus.NOT_FOUND: "not_found_error",
    HTTPStatus.METHOD_NOT_ALLOWED: "invalid_request_error",
    HTTPStatus.REQUEST_TIMEOUT: "timeout_error",
    HTTPStatus.REQUEST_ENTITY_TOO_LARGE: "request_too_large",
    HTTPStatus.TOO_MANY_REQUESTS: "rate_limit_error",
    HTTPStatus.SERVICE_UNAVAILABLE: "overloaded_error",
}


def describe_error(error: Exception) -> tuple[int, Json]:
    """Returns an error's HTTP status and body."""
    status, body = describe(error)
    message = body["error"]["message"]
    if isinstance(error, ContextLengthError):
        message = f"{error} (prompt is too long)"  # the words that clients look for
    described = {"type": _TYPES.get(status, "api_error"), "message": message}
    return status, {"type": "error", "error": described}
