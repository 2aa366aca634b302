"""One OpenAI-compatible server, as a client sees it."""

import json
import os
import re
import time
import urllib.error
import urllib.request
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from http.client import HTTPException, HTTPResponse
from typing import Any

from seedspec.errors import SeedspecError, one_line
from seedspec_cli.bench.prompts import BenchPrompt

_SILENCE_SECONDS = 600


@dataclass(frozen=True)
class Sample:
    """One request. Counts are from `usage`, since a chunk is not a token."""

    task: str
    first_token_seconds: float
    later_seconds: float
    prompt_tokens: int
    completion_tokens: int
    accepted_drafts: int
    rejected_drafts: int


class Server:
    def __init__(self, given: str) -> None:
        """`given` is a URL, or NAME=URL."""
        named = re.fullmatch(r"([^=/]+)=(.*)", given)
        url = named[2] if named else given
        self.url = url.rstrip("/").removesuffix("/v1")
        if not self.url.startswith(("http://", "https://")):
            raise SeedspecError(f"{url!r} is not an http:// or https:// URL")
        self.name = named[1] if named else self.url.partition("://")[2]
        with self._call("models") as response:
            listed = json.load(response)["data"][0]
            self.model, self._owner = listed["id"], listed.get("owned_by")

    def time(self, prompt: BenchPrompt, settings: Mapping[str, Any], cold: bool) -> Sample:
        body = {
            "model": self.model,
            "messages": [{"role": "user", "content": prompt.text}],
            "stream": True,
            "stream_options": {"include_usage": True},
            **self._own_settings(cold),
            **settings,
        }
        start, first, usage = time.perf_counter(), None, None
        with self._call("chat/completions", body) as response:
            for chunk in self._chunks(response):
                usage = chunk.get("usage") or usage
                if first is None and any(map(_has_token, chunk["choices"])):
                    first = time.perf_counter()
            end = time.perf_counter()
            if first is None or not usage:
                raise SeedspecError(f"{self.url} ended a stream with no reply, or with no usage")
            drafts = usage.get("completion_tokens_details") or {}
            return Sample(
                task=prompt.task,
                first_token_seconds=first - start,
                later_seconds=end - first,
                prompt_tokens=usage["prompt_tokens"],
                completion_tokens=usage["completion_tokens"],
                accepted_drafts=drafts.get("accepted_prediction_tokens") or 0,
                rejected_drafts=drafts.get("rejected_prediction_tokens") or 0,
            )

    def _own_settings(self, cold: bool) -> dict[str, Any]:
        """What makes the servers that we know of sample alike, and start with a cold cache."""
        if self._owner == "llamacpp":
            return {"top_k": 0, "top_p": 1, "min_p": 0, "cache_prompt": not cold}
        if self._owner in ("seedspec", "vllm") and cold:
            return {"cache_salt": uuid.uuid4().hex}
        return {}

    def _chunks(self, response: HTTPResponse) -> Iterator[dict[str, Any]]:
        for line in response:
            if line.startswith(b"data:") and (data := line[5:].strip()) != b"[DONE]":
                chunk = json.loads(data)
                if "error" in chunk:
                    raise SeedspecError(f"{self.url} failed: {one_line(chunk['error'])}")
                yield chunk

    @contextmanager
    def _call(self, route: str, body: object = None) -> Iterator[HTTPResponse]:
        headers = {"content-type": "application/json"}
        if key := os.environ.get("SEEDSPEC_API_KEY"):
            headers["authorization"] = f"Bearer {key}"
        data = None if body is None else json.dumps(body).encode()
        try:
            request = urllib.request.Request(f"{self.url}/v1/{route}", data, headers)
            with urllib.request.urlopen(request, timeout=_SILENCE_SECONDS) as response:
                yield response
        except urllib.error.HTTPError as error:
            answer = one_line(error.read().decode(errors="replace"))
            raise SeedspecError(f"{self.url} answered {error.code}: {answer}") from error
        except (OSError, HTTPException) as error:
            raise SeedspecError(f"cannot reach {self.url}: {one_line(error)}") from error
        except (ValueError, LookupError, TypeError) as error:
            raise SeedspecError(
                f"{self.url} does not speak OpenAI's API: {one_line(repr(error))}"
            ) from error


def _has_token(choice: Mapping[str, Any]) -> bool:
    """A first chunk may have only the role, and come before the prompt has been read."""
    return bool(choice["delta"].get("content") or choice.get("finish_reason"))
