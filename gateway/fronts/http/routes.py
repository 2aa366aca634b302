"""What a POST route supplies: its dialect's bodies, events and errors."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from fastapi import Request
from pydantic import BaseModel

from gateway.config import GatewayConfig
from gateway.core import Gateway
from gateway.fronts.http.errors import DescribeError, describe
from gateway.fronts.http.events import Event
from gateway.observing.requests import ID_HEADER
from gateway.policies.catalog import Catalog
from gateway.text.codec import TextCodec
from gateway.validation.request import DecodedPrompt, ValidRequest
from seedspec.errors import InvalidRequestError, RequestError
from seedspec.parameters import Parameters
from seedspec.types import Completion, ModelInfo

Json: TypeAlias = dict[str, Any]


class Accepted(NamedTuple):
    """A request that has passed its checks, with what else its renderer needs."""

    id: str
    request: ValidRequest
    model: ModelInfo
    codec: TextCodec


class Renderer(ABC):
    """Writes one request's response: either `whole`, or else its events in order.

    It runs on the event loop. What it returns is written as by `encode_in_parts`, so a long array
    should be an iterator.
    """

    async def prepare(self, gateway: Gateway) -> None:  # noqa: B027 - most have nothing to do
        """Does what is too slow for the event loop, before the request runs."""

    @abstractmethod
    def whole(self, replies: Iterable[Completion]) -> Iterator[bytes]:
        """Returns the response's JSON in parts. It takes each reply only when it comes to it."""

    @abstractmethod
    def opening_events(self) -> Iterable[Event]: ...

    @abstractmethod
    def piece_events(self, piece: Completion) -> Iterable[Event]: ...

    @abstractmethod
    def closing_events(self) -> Iterable[Event]:
        """Returns the events, at least one, that follow the last piece of the last reply."""

    @abstractmethod
    def failure_event(self, error: RequestError) -> Event:
        """Returns the event that ends a stream in place of the closing ones."""


@dataclass(frozen=True, kw_only=True)
class Translation:
    """A body in the gateway's terms.

    `name_field` and `make_renderer` outlive the rest, so they must hold nothing large: a parsed
    body may be many times its size.
    """

    prompts: list[DecodedPrompt]
    parameters: Parameters
    model: str | None
    is_stream: bool
    name_field: Callable[[str], str]  # the body's name for a field that the gateway blames
    make_renderer: Callable[[Accepted], Renderer]
    request_id: str | None = None  # the client's own; it must be safe in a header and a log

    def rename(self, error: InvalidRequestError) -> InvalidRequestError:
        return renamed(error, self.name_field)


@dataclass(frozen=True, kw_only=True)
class Endpoint:
    path: str
    summary: str  # for /openapi.json, as `body` is
    body: type[BaseModel]
    describe_error: DescribeError = describe
    key_header: str = ""  # one that may hold the API key, in place of a Bearer token

    def open(self, request: Request) -> Mapping[str, str]:
        """Has the request's errors take this route's shape, and returns its headers."""
        request.state.describe_error = self.describe_error
        request.state.connection.describe_error = self.describe_error
        if key := request.headers.get(self.key_header):
            return {**request.headers, "authorization": f"Bearer {key}"}
        return request.headers


@dataclass(frozen=True, kw_only=True)
class Route(Endpoint):
    """A route that generates. `translate` runs off the event loop."""

    operation: str  # as OpenTelemetry names it
    id_prefix: str  # with its separator
    id_headers: tuple[str, ...] = (ID_HEADER,)  # each of them has the request's id
    translate: Callable[[Json], Translation]


@dataclass(frozen=True, kw_only=True)
class Query(Endpoint):
    """A route that only reads its body. `answer` runs off the event loop."""

    answer: Callable[[GatewayConfig, Catalog, Json], Json]


def adapter_fields(model: ModelInfo) -> Json:
    """Returns what a query's answer adds if it is for an adapter."""
    return {"model": model.name, "system_fingerprint": model.fingerprint} if model.parent else {}


def renamed(error: InvalidRequestError, name_field: Callable[[str], str]) -> InvalidRequestError:
    """Returns the error, of the same class, with its field named as the body did."""
    copied = copy.copy(error)
    InvalidRequestError.__init__(copied, name_field(error.field), error.problem)
    return copied
