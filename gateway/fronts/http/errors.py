"""An error's HTTP status and headers, and its body: OpenAI's, unless a route has its own."""

from collections.abc import Callable
from http import HTTPStatus
from typing import Any, TypeAlias

import grpc
from fastapi import Request
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException

from seedspec.errors import ContextLengthError, InvalidRequestError, RequestError, UnknownModelError

DescribeError: TypeAlias = Callable[[Exception], tuple[int, dict[str, Any]]]

_STATUSES = {
    grpc.StatusCode.INVALID_ARGUMENT: HTTPStatus.BAD_REQUEST,
    grpc.StatusCode.FAILED_PRECONDITION: HTTPStatus.BAD_REQUEST,
    grpc.StatusCode.UNAUTHENTICATED: HTTPStatus.UNAUTHORIZED,
    grpc.StatusCode.PERMISSION_DENIED: HTTPStatus.FORBIDDEN,
    grpc.StatusCode.NOT_FOUND: HTTPStatus.NOT_FOUND,
    grpc.StatusCode.RESOURCE_EXHAUSTED: HTTPStatus.TOO_MANY_REQUESTS,
    grpc.StatusCode.UNAVAILABLE: HTTPStatus.SERVICE_UNAVAILABLE,
    # The request should be sent again, which TRL does only after a 5xx.
    grpc.StatusCode.ABORTED: HTTPStatus.SERVICE_UNAVAILABLE,
    grpc.StatusCode.UNIMPLEMENTED: HTTPStatus.NOT_IMPLEMENTED,
}
# For the causes that share a status with another.
_CODES = {
    grpc.StatusCode.ABORTED: "aborted",
    grpc.StatusCode.FAILED_PRECONDITION: "failed_precondition",
}
_HEADERS: dict[int, dict[str, str]] = {
    HTTPStatus.UNAUTHORIZED: {"www-authenticate": "Bearer"},
    HTTPStatus.TOO_MANY_REQUESTS: {"retry-after": "1"},
}


class TooLargeError(RequestError):
    def __init__(self, limit: int) -> None:
        super().__init__(
            grpc.StatusCode.RESOURCE_EXHAUSTED, f"the body is larger than {limit} bytes"
        )


def describe(error: Exception) -> tuple[int, dict[str, Any]]:
    """Returns an error's HTTP status and body."""
    param = code = None
    message = str(error)
    match error:
        case UnknownModelError():
            status: int = HTTPStatus.NOT_FOUND
            param, code = "model", "model_not_found"
        case TooLargeError():
            status = HTTPStatus.REQUEST_ENTITY_TOO_LARGE
        case RequestError():
            status = _STATUSES.get(error.code, HTTPStatus.INTERNAL_SERVER_ERROR)
            code = _CODES.get(error.code)
            if isinstance(error, InvalidRequestError) and error.field != "body":
                param = error.field
            if isinstance(error, ContextLengthError):  # some clients read the code, some the words
                code = "context_length_exceeded"
                message += f"; this model's maximum context length is {error.context_length} tokens"
        case HTTPException():
            status, message = error.status_code, error.detail
        case _:
            status, message = HTTPStatus.INTERNAL_SERVER_ERROR, "the gateway failed; see its log"
    kind = "invalid_request_error" if status < HTTPStatus.INTERNAL_SERVER_ERROR else "server_error"
    return status, {"error": {"message": message, "type": kind, "param": param, "code": code}}


async def respond(request: Request, error: Exception) -> JSONResponse:
    status, body = getattr(request.state, "describe_error", describe)(error)
    headers = dict(getattr(error, "headers", _HEADERS.get(status)) or {})
    return JSONResponse(body, status, headers | getattr(request.state, "id_headers", {}))
