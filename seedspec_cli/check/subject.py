"""A server under test: what it can be asked, and all that it has answered."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from enum import StrEnum
from http import HTTPStatus
from typing import Any

from seedspec_cli.check.cases import Case
from seedspec_cli.check.replies import Reply, read_reply
from seedspec_cli.openai_server import RefusedError, Server, ServerError

_TOP_LOGPROBS = 5  # the most that every server allows
_PROBE = Case("One, two,", 0, None, (("max_tokens", 2),))


class Route(StrEnum):
    auto = "auto"
    chat = "chat"
    completions = "completions"


@dataclass(frozen=True)
class Settings:
    route: Route
    max_tokens: int
    logprobs: bool
    extra_body: Mapping[str, Any] = field(default_factory=dict)


class Subject:
    """Threads may share it."""

    def __init__(self, server: Server, settings: Settings, on_reply: Callable[[], None]) -> None:
        """Raises ServerError if the server won't generate at all."""
        self.server, self._on_reply = server, on_reply
        self.answered: list[tuple[Case, Reply]] = []
        self._references: dict[Case, Reply] = {}
        self.settings = replace(settings, logprobs=False)
        self.fingerprint = self._find_route().fingerprint
        # Each says why not, or is empty.
        self.no_seeds = self._refusal_of(replace(_PROBE, seed=1))
        self.no_logprobs = self._find_logprobs() if settings.logprobs else "--no-logprobs was given"
        self.answered.clear()

    def ask(
        self, case: Case, *, stream: bool = False, cold: bool = True, salt: str | None = None
    ) -> Reply:
        settings = self.settings
        if settings.route is Route.chat:
            route = "chat/completions"
            body: dict[str, Any] = {"messages": [{"role": "user", "content": case.prompt}]}
            body |= {"logprobs": True, "top_logprobs": _TOP_LOGPROBS} if settings.logprobs else {}
        else:
            route = "completions"
            body = {"prompt": case.prompt, "logprobs": _TOP_LOGPROBS if settings.logprobs else None}
        body |= {"max_tokens": settings.max_tokens, **self.server.own_fields(cold, salt)}
        body |= {**dict(case.fields), **settings.extra_body}
        body |= {"temperature": case.temperature, "seed": case.seed, "stream": stream or None}
        with self.server.post(route, body) as chunks:
            reply = read_reply(chunks)
        self.answered.append((case, reply))
        self._on_reply()
        return reply

    def reference(self, case: Case) -> Reply:
        """Its reply alone, asked for once. Call it while nothing else runs."""
        if case not in self._references:
            if not self.server.can_be_cold:  # then let it be warm, as it will be from now on
                self.ask(replace(case, fields=(*case.fields, ("max_tokens", 2))))
                self.answered.pop()
            self._references[case] = self.ask(case)
        return self._references[case]

    def _find_route(self) -> Reply:
        """A model with no chat template has only the other route."""
        if self.settings.route is not Route.auto:
            return self.ask(_PROBE)
        try:
            self.settings = replace(self.settings, route=Route.chat)
            return self.ask(_PROBE)
        except ServerError as error:
            if error.status in (None, HTTPStatus.TOO_MANY_REQUESTS):
                raise
            self.settings = replace(self.settings, route=Route.completions)
            try:
                return self.ask(_PROBE)
            except ServerError:
                raise error from None

    def _find_logprobs(self) -> str:
        self.settings = replace(self.settings, logprobs=True)
        problem = self._refusal_of(_PROBE) or (
            "" if self.answered[-1][1].tokens else "it sent none"
        )
        self.settings = replace(self.settings, logprobs=not problem)
        return problem

    def _refusal_of(self, case: Case) -> str:
        try:
            self.ask(case)
        except RefusedError as error:
            return str(error)
        return ""
