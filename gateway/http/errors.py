"""Errors in OpenAI's shape."""

from http import HTTPStatus

import grpc
from fastapi import Request
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException

from seedspec.errors import InvalidRequestError, RequestError, one_line

_STATUSES = {
    grpc.StatusCode.INVALID_ARGUMENT: HTTPStatus.BAD_REQUEST,
    grpc.StatusCode.UNAVAILABLE: HTTPStatus.SERVICE_UNAVAILABLE,
}


class UnknownModelError(Exception):
    def __init__(self, asked: str, served: str) -> None:
        super().__init__(f"model: {one_line(asked, 100)!r} is not served here; {served!r} is")


def describe(error: Exception) -> tuple[int, dict[str, object]]:
    """Its status and its body."""
    param = code = None
    message = str(error)
    match error:
        case RequestError():
            status: int = _STATUSES.get(error.code, HTTPStatus.INTERNAL_SERVER_ERROR)
            if isinstance(error, InvalidRequestError) and error.field != "body":
                param = error.field
        case UnknownModelError():
            status, param, code = HTTPStatus.NOT_FOUND, "model", "model_not_found"
        case HTTPException():
            status, message = error.status_code, error.detail
        case _:
            status, message = HTTPStatus.INTERNAL_SERVER_ERROR, "the gateway failed; see its log"
    kind = "invalid_request_error" if status < HTTPStatus.INTERNAL_SERVER_ERROR else "server_error"
    return status, {"error": {"message": message, "type": kind, "param": param, "code": code}}


async def respond(request: Request, error: Exception) -> JSONResponse:
    status, body = describe(error)
    return JSONResponse(body, status, getattr(error, "headers", None))
