"""A server of one's own, for scripts and notebooks. docs/training.md describes it.

with LLM("HuggingFaceTB/SmolLM2-135M-Instruct") as llm:
    replies = llm.generate(["Once upon a time", "The sea"], seed=7, max_tokens=32)
"""

import os
import secrets
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from itertools import chain
from numbers import Integral
from pathlib import Path
from typing import Any, Self, TypeVar, Unpack

from seedspec.admin import Admin, Folder
from seedspec.bulk import REPLIES_AT_ONCE, send_each
from seedspec.child_server import ChildServer
from seedspec.client import Client
from seedspec.errors import InvalidRequestError, SeedspecError, StartupError
from seedspec.parameters import MAX_TOP_LOGPROBS, Parameters
from seedspec.transport.api_keys import ApiKeys
from seedspec.types import Chat, Completion, Prompt, TokenLogprobs

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")

_TLS_FLAGS = ("tls_cert", "tls_key", "ssl_certfile", "ssl_keyfile")


class LLM(Admin):
    """Runs `seedspec serve` on free loopback ports, and is a client of it. Threads may share it.

    The services end with `close`, with the `with` block, when it is collected, or at the latest
    with this process, however that ends.
    """

    def __init__(
        self,
        model: Folder | None = None,
        *,
        api_key: str | None = None,
        admin_key: str | None = None,
        verbose: bool = False,
        **flags: object,
    ) -> None:
        """Returns once the server is ready, or raises StartupError with the cause.

        `flags` are those of `seedspec serve`, such as `max_model_len=2048`. A list repeats a flag,
        and so does a dict, as NAME=VALUE. Each key is random unless it is given. `verbose` copies
        the server's log to `sys.stderr`.
        """
        if tls_flag := next(filter(flags.get, _TLS_FLAGS), None):
            raise StartupError(f"LLM takes no {tls_flag}: for TLS, use `seedspec serve` and Client")
        self.api_key = secrets.token_hex(16) if api_key is None else api_key
        self.admin_key = secrets.token_hex(16) if admin_key is None else admin_key
        ApiKeys([self.api_key])
        ApiKeys([self.admin_key], "admin key")
        flags = {
            "model": model,
            "api_key": self.api_key,
            "admin_key": self.admin_key,
            "allow_updates": "/",  # only the caller has the key, and it may read there anyway
            **{name: _as_flag(value) for name, value in flags.items()},
        }
        defaults = {"grpc_port": 0, "http_port": 0, "no_request_log": not verbose}
        self._server = ChildServer(flags, defaults, verbose)
        owned = ExitStack()
        owned.callback(self._server.stop)
        self._close = weakref.finalize(self, _release, self._server, owned)
        try:
            self.address, self.url = self._server.wait_until_ready()
            self._client = owned.enter_context(self._connect())
        except BaseException:
            self.close()
            raise

    @property
    def client(self) -> Client:
        """A client with the keys, to stream, replay or list the models."""
        self._check_usable()
        return self._client

    @property
    def pids(self) -> dict[str, int]:
        """The ids of the processes that run now: `serve`, `gateway`, `verify` and any `draft`."""
        self._check_usable()
        return self._server.pids()

    @property
    def log(self) -> str:
        """The end of the server's log."""
        return self._server.log

    def generate(
        self,
        prompts: Iterable[Prompt],
        *,
        seeds: Iterable[int] | None = None,
        progress: bool = True,
        **parameters: Unpack[Parameters],
    ) -> list[Completion]:
        """Returns `n` replies for the first prompt, then `n` for the next, and so on.

        `seed` is for every prompt, and `seeds` has one for each.
        """
        listed = _listed_prompts(prompts)
        own_seeds: Sequence[int | None] = [parameters.get("seed")] * len(listed)
        if seeds is not None:
            if parameters.get("seed") is not None:
                raise InvalidRequestError("seeds", "cannot be combined with seed")
            own_seeds = _listed("seeds", seeds, len(listed))

        def send(client: Client, index: int) -> list[Completion]:
            own = parameters | Parameters(seed=own_seeds[index])
            with _renaming("seed", "seed" if seeds is None else f"seeds[{index}]"):
                return client.generate_many([listed[index]], **own)

        n = parameters.get("n")  # the server refuses a wrong one
        at_once = max(REPLIES_AT_ONCE // n, 1) if isinstance(n, int) and n else REPLIES_AT_ONCE
        groups = self._send_each(send, len(listed), at_once, progress)
        return [replace(it, index=index) for index, it in enumerate(chain.from_iterable(groups))]

    def score(
        self,
        prompts: Iterable[Prompt],
        completions: Iterable[str | Sequence[int]] | None = None,
        *,
        model: str | None = None,
        top: int = 0,
        progress: bool = True,
    ) -> list[Sequence[TokenLogprobs]]:
        """Returns the raw logprobs of each completion's tokens after its prompt, with the `top`
        likeliest tokens at each place. Without completions, it scores each prompt's own tokens but
        the first.

        A completion that is text is tokenised apart from its prompt, and gets no special tokens.
        """
        listed = _listed_prompts(prompts)
        endings = None if completions is None else _listed("completions", completions, len(listed))
        if not (isinstance(top, Integral) and 0 <= top <= MAX_TOP_LOGPROBS):
            raise InvalidRequestError("top", f"must be from 0 to {MAX_TOP_LOGPROBS}, not {top!r}")
        asked = Parameters(model=model, max_tokens=0)
        scoring = asked | Parameters(prompt_logprobs=top)

        def send(client: Client, index: int) -> Sequence[TokenLogprobs]:
            if endings is None:
                return client.generate(listed[index], **scoring).prompt_logprobs
            tokenising = asked | Parameters(return_token_ids=True)
            start = client.generate(listed[index], **tokenising).prompt_token_ids
            own = f"completions[{index}]"
            if isinstance(text := endings[index], str):
                tokenising["add_special_tokens"] = False
                with _renaming("prompts[0]", own):
                    ending = client.generate(text, **tokenising).prompt_token_ids if text else ()
            else:
                ending = _listed(own, text)
            with _renaming("prompts[0]", f"prompts[{index}] + {own}"):
                whole = client.generate([*start, *ending], **scoring)
            return whole.prompt_logprobs[len(start) - 1 :]

        return [*self._send_each(send, len(listed), REPLIES_AT_ONCE, progress)]

    def close(self) -> None:
        """Ends the services, and waits for that. In a fork it does nothing."""
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _administer(self, request: Any, timeout: float | None) -> Any:
        if getattr(request, "path", ""):  # the caller may have changed its working folder
            request.path = str(Path.cwd() / os.path.expanduser(request.path))  # noqa: PTH111
        return self.client._administer(request, timeout)

    def _send_each(
        self, send: Callable[[Client, int], _Result], count: int, at_once: int, progress: bool
    ) -> Sequence[_Result]:
        def checked(index: int) -> _Result:
            self._check_usable()  # so that a server that has gone for good is not waited for
            return send(client, index)

        self._check_usable()
        # Closing a client cancels its requests, so an interrupt leaves the server idle.
        with self._connect() as client:
            return send_each(checked, count, at_once=at_once, progress=progress)

    def _connect(self) -> Client:
        return Client(self.address, api_key=self.api_key, admin_key=self.admin_key)

    def _check_usable(self) -> None:
        if not self._server.is_ours:
            raise SeedspecError("this LLM belongs to the process that this one was forked from")
        if not self._close.alive:
            raise SeedspecError("this LLM is closed")
        self._server.check_running()


def _release(server: ChildServer, owned: ExitStack) -> None:
    if server.is_ours:
        owned.close()


def _as_flag(value: object) -> object:
    if isinstance(value, Mapping):
        return [f"{name}={item}" for name, item in value.items()]
    return value


@contextmanager
def _renaming(field: str, argument: str) -> Iterator[None]:
    """Has the refusal of a request's field name the argument that it came from."""
    try:
        yield
    except InvalidRequestError as error:
        if error.field.partition(".")[0] != field:
            raise
        raise InvalidRequestError(argument, error.problem) from None


def _listed_prompts(prompts: Iterable[Prompt]) -> list[Prompt]:
    listed = _listed("prompts", prompts)
    for kind, whole in [(Mapping, "chat"), (Integral, "list of ids")]:
        if listed and isinstance(listed[0], kind):
            raise InvalidRequestError("prompts", f"must be a list of prompts, not one {whole}")
    return listed


def _listed(name: str, items: Iterable[_Item], count: int | None = None) -> list[_Item]:
    """Returns an argument as a list, which must have `count` items if that is given."""
    if isinstance(items, str | bytes | Chat | Mapping) or not isinstance(items, Iterable):
        raise InvalidRequestError(name, f"must be a list, not one {type(items).__name__}")
    listed = list(items)
    if count not in (None, len(listed)):
        raise InvalidRequestError(name, f"has {len(listed)} items, for {count} prompts")
    return listed
