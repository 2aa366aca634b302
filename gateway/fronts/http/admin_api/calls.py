"""The response of a route that changes the server."""

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import grpc
from fastapi import Request, Response
from fastapi.responses import JSONResponse, PlainTextResponse
from pydantic import BaseModel

from gateway.core import Gateway
from gateway.fronts.http.admin_api.schemas import NoBody, NoOptions
from gateway.fronts.http.bodies import Body, ClientLeftError
from gateway.fronts.http.routes import Endpoint, Json, renamed
from gateway.policies.updates import Headers, Updates
from gateway.validation.shapes import read_as
from seedspec.errors import InvalidRequestError, RequestError

# Room for the longest path, escaped. It is so little that it is parsed on the event loop.
_MAX_BODY_BYTES = 64 << 10


class Call(NamedTuple):
    """A call that is allowed, with its body and its query string as its command's models."""

    updates: Updates
    headers: Headers
    body: Any
    options: Any


@dataclass(frozen=True, kw_only=True)
class Command(Endpoint):
    """A route that needs --allow-updates. `run` returns its response."""

    run: Callable[[Call], Awaitable[Json | str]]
    body: type[BaseModel] = NoBody
    options: type[BaseModel] = NoOptions
    is_text: bool = False  # its response is plain text, and not JSON
    names: Mapping[str, str] = field(default_factory=dict)  # the body's, for the gateway's fields
    check: Callable[[Json], None] = lambda _: None  # it may refuse a body before its model does


async def respond(gateway: Gateway, request: Request, command: Command) -> Response:
    """Checks who is calling, reads the body, and runs the command to its end."""
    headers = command.open(request)
    with gateway.administering(headers):
        _refuse_web_pages(gateway, request)
        options = read_as(command.options, dict(request.query_params))
        try:
            data = await _read(gateway, request)
        except ClientLeftError:
            return Response()
        command.check(data)
        _refuse_options_in_body(command, data)
        call = Call(gateway.updates, headers, read_as(command.body, data), options)
        try:
            with request.state.connection.answering(is_admin=True):
                answer = await command.run(call)
        except InvalidRequestError as error:
            raise renamed(error, lambda name: command.names.get(name, name)) from error
    return PlainTextResponse(answer) if command.is_text else JSONResponse(answer)


def _refuse_web_pages(gateway: Gateway, request: Request) -> None:
    """Refuses a browser's POST to a server with no key, which any page can have it send.

    Each has an Origin. One that equals the Host is no safer: a page's name may resolve to loopback.
    """
    config = gateway.config
    if "origin" in request.headers and not (config.access.admin_key or config.api_keys):
        cause = "a request with an Origin header, as a web page's has, needs --admin-key"
        raise RequestError(grpc.StatusCode.PERMISSION_DENIED, cause)


def _refuse_options_in_body(command: Command, data: Json) -> None:
    for name in command.options.model_fields:
        if data.get(name) is not None:
            problem = f"goes in the query string, as in {command.path}?{name}=..."
            raise InvalidRequestError(name, problem)


async def _read(gateway: Gateway, request: Request) -> Json:
    limit = min(gateway.config.requests.max_request_bytes, _MAX_BODY_BYTES)
    with gateway.admission.input.share() as share, Body() as body:
        await body.read(request, limit, share)
        return body.parse() if len(body) else {}
