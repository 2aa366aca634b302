"""Any OpenAI-compatible server, as `bench` and `check` see it."""

import json
import re
import urllib.error
import urllib.request
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from http import HTTPStatus
from http.client import HTTPException, HTTPResponse
from pathlib import Path
from typing import Any

from seedspec import Tls
from seedspec.errors import SeedspecError, one_line
from seedspec.parameters import SAMPLED
from seedspec.transport.rpc import is_local

_SILENCE_SECONDS = 600
_SALTED = ("seedspec", "vllm")
_WRONG_SHAPE = (ArithmeticError, AttributeError, LookupError, RecursionError, TypeError, ValueError)


class ServerError(SeedspecError):
    def __init__(self, message: str, status: int | None = None, retry_after: str = "") -> None:
        super().__init__(message)
        self.status, self.retry_after = status, retry_after


class RefusedError(ServerError):
    """The server won't take such a request, as against failing at it."""


class BusyError(ServerError):
    """The server may take it later."""


class Server:
    def __init__(
        self,
        given: str,
        model: str | None = None,
        api_key: str | None = None,
        authority: Path | None = None,
    ) -> None:
        """`given` is a URL, or NAME=URL. The model is the first that it lists, unless named."""
        named = re.fullmatch(r"([^=/]+)=(.*)", given)
        url = named[2] if named else given
        self.url = re.sub(r"(/v1(/(chat/)?completions)?)?/*$", "", url)
        if not self.url.startswith(("http://", "https://")):
            raise SeedspecError(f"{url!r} is not an http:// or https:// URL")
        if api_key and not (api_key.isascii() and api_key.isprintable()):
            raise SeedspecError("an API key must be printable ASCII")
        self.name = named[1] if named else self.url.partition("://")[2]
        self._api_key = api_key
        tls = Tls(authority=authority).client_context() if authority else None
        self._opener = urllib.request.build_opener(
            urllib.request.ProxyHandler({} if is_local(self.url) else None),
            urllib.request.HTTPSHandler(context=tls),
        )
        try:
            with self._call("models") as response:
                listed = json.load(response)["data"][0]
                self.model, self._owner = model or str(listed["id"]), listed.get("owned_by")
        except ServerError as error:
            if not model:
                hint = "; if it lists no models, name one with --model" if error.status else ""
                raise ServerError(f"{error}{hint}") from error
            self.model, self._owner = model, None

    @property
    def can_be_cold(self) -> bool:
        return self._owner in ("llamacpp", *_SALTED)

    def forget_its_make(self) -> None:
        """Treats it as an unknown server from now on, for a version that refuses `own_fields`."""
        self._owner = None

    def own_fields(self, cold: bool, salt: str | None = None) -> dict[str, Any]:
        """Returns the fields that make known servers sample alike, and skip their caches if `cold`.

        A warm request finds the prefixes of those that had its `salt`.
        """
        if self._owner == "llamacpp":  # its own defaults truncate
            off = {it.name: it.default for it in SAMPLED if it.name != "temperature"}
            return {**off, "cache_prompt": not cold}
        if self._owner in _SALTED and (cold or salt):
            return {"cache_salt": salt or uuid.uuid4().hex}
        return {}

    @contextmanager
    def post(self, route: str, body: Mapping[str, Any]) -> Iterator[Iterator[dict[str, Any]]]:
        """Gives the chunks of a stream, or else the one response. A field that is None is left out.

        Within it, the errors of reading an unexpected shape become ServerError.
        """
        sent = {name: value for name, value in body.items() if value is not None}
        with self._call(route, {"model": self.model, **sent}) as response:
            is_stream = response.headers.get_content_type() != "application/json"
            if sent.get("stream") and not is_stream:
                raise RefusedError(f"{self.url} answered a streamed request whole")
            yield self._chunks(response) if sent.get("stream") else iter([json.load(response)])

    def _chunks(self, response: HTTPResponse) -> Iterator[dict[str, Any]]:
        for line in response:
            if line.startswith(b"data:") and (data := line[5:].strip()) not in (b"", b"[DONE]"):
                chunk = json.loads(data)
                if chunk.get("error"):
                    raise ServerError(f"{self.url} failed: {one_line(chunk['error'])}")
                yield chunk

    @contextmanager
    def _call(self, route: str, body: object = None) -> Iterator[HTTPResponse]:
        data = None if body is None else json.dumps(body).encode()
        headers = {"content-type": "application/json", "user-agent": "seedspec"}
        try:
            request = urllib.request.Request(f"{self.url}/v1/{route}", data, headers)
            if self._api_key:  # a redirect may lead to another host
                request.add_unredirected_header("authorization", f"Bearer {self._api_key}")
            with self._opener.open(request, timeout=_SILENCE_SECONDS) as response:
                yield response
        except urllib.error.HTTPError as error:
            message = f"{self.url} answered {error.code}: {_explanation(error)}"
            retry_after = error.headers.get("retry-after", "")
            raise _kind_of(error.code)(message, error.code, retry_after) from error
        except (OSError, HTTPException) as error:
            raise ServerError(f"cannot reach {self.url}: {one_line(error)}") from error
        except _WRONG_SHAPE as error:
            raise ServerError(
                f"{self.url} does not speak OpenAI's API: {one_line(repr(error))}"
            ) from error


def _kind_of(status: int) -> type[ServerError]:
    if status in (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_MANY_REQUESTS):
        return BusyError
    is_refusal = 400 <= status < 500 or status == HTTPStatus.NOT_IMPLEMENTED
    return RefusedError if is_refusal else ServerError


def _explanation(error: urllib.error.HTTPError) -> str:
    text = str(error.reason)
    try:
        with error:
            text = error.read().decode(errors="replace") or text
        return one_line(json.loads(text)["error"]["message"])
    except (OSError, HTTPException, *_WRONG_SHAPE):
        return one_line(text)
