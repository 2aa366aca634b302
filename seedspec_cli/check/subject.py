"""A server under test: what it can be asked, and all that it has answered."""

import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import Any

from seedspec_cli.check.cases import Case
from seedspec_cli.check.replies import Reply, read_reply
from seedspec_cli.openai_server import BusyError, RefusedError, Server, ServerError

_TOP_LOGPROBS = 5  # the most that every server allows
_ATTEMPTS = 6  # while the server is busy
_LONGEST_WAIT_SECONDS = 60
# A reasoning model's first tokens may have no text.
_PROBE = Case("Count to ten.\n\nOne, two,", 0, None, (("max_tokens", 8),))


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
    """A server under test, and what it has been found to support. Threads may share it."""

    def __init__(self, server: Server, settings: Settings, on_reply: Callable[[], None]) -> None:
        """Probes the server. It raises ServerError if the server won't generate at all."""
        self.server, self._on_reply = server, on_reply
        self.answered: list[tuple[Case, Reply]] = []  # but for those that were cut short
        self._references: dict[Case, Reply] = {}
        self.settings = replace(settings, logprobs=False)
        self.fingerprint = self._find_fields().fingerprint
        # Each says why not, or is empty.
        self.no_seeds = self._find_seeds()
        self.no_logprobs = self._find_logprobs() if settings.logprobs else "--no-logprobs was given"

    def askable(self, cases: Iterable[Case]) -> list[Case]:
        return [case for case in cases if case.seed is None or not self.no_seeds]

    def ask(self, case: Case, *, cold: bool = True, salt: str | None = None) -> Reply:
        return self._send(case, self.settings, self.server.own_fields(cold, salt))

    def stream(self, case: Case, *, logprobs: bool) -> Reply:
        settings = replace(self.settings, logprobs=logprobs)
        return self._send(case, settings, {**self.server.own_fields(cold=True), "stream": True})

    def reference(self, case: Case) -> Reply:
        """Returns a case's reply alone, which is asked for once.

        Call it while nothing else runs.
        """
        if case not in self._references:
            if not self.server.can_be_cold:  # then let it be warm, as it will be from now on
                self.ask(case.shortened())
            self._references[case] = self.ask(case)
        return self._references[case]

    def _send(self, case: Case, settings: Settings, fields: Mapping[str, Any]) -> Reply:
        if settings.route is Route.chat:
            route = "chat/completions"
            body: dict[str, Any] = {"messages": [{"role": "user", "content": case.prompt}]}
            body |= {"logprobs": True, "top_logprobs": _TOP_LOGPROBS} if settings.logprobs else {}
        else:
            route = "completions"
            body = {"prompt": case.prompt, "logprobs": _TOP_LOGPROBS if settings.logprobs else None}
        body |= {"temperature": case.temperature, "seed": case.seed}
        body |= {"max_tokens": settings.max_tokens, **fields, **dict(case.fields)}
        body |= settings.extra_body
        if case.seed_scope:
            body["seed_scope"] = case.seed_scope
        reply = self._post(route, body)
        if not case.is_short:
            self.answered.append((case, reply))
        self._on_reply()
        return reply

    def _post(self, route: str, body: Mapping[str, Any], attempt: int = 1) -> Reply:
        try:
            with self.server.post(route, body) as chunks:
                return read_reply(chunks)
        except BusyError as error:
            if attempt == _ATTEMPTS:
                raise
            asked = error.retry_after[:9]
            time.sleep(min(int(asked) if asked.isdecimal() else attempt, _LONGEST_WAIT_SECONDS))
        return self._post(route, body, attempt + 1)

    def _find_fields(self) -> Reply:
        route = self.settings.route
        try:
            return self._find_route(route)
        except RefusedError:
            if not self.server.can_be_cold:
                raise
        self.server.forget_its_make()
        return self._find_route(route)

    def _find_route(self, route: Route) -> Reply:
        """Settles the route, and returns its first reply.

        A model with no chat template has only one.
        """
        self.settings = replace(self.settings, route=Route.chat if route is Route.auto else route)
        try:
            return self.ask(_PROBE)
        except ServerError as error:
            if route is not Route.auto or error.status is None or isinstance(error, BusyError):
                raise
            try:
                return self._find_route(Route.completions)
            except ServerError:
                raise error from None

    def _find_seeds(self) -> str:
        try:
            self.ask(replace(_PROBE, seed=0))
        except RefusedError as error:
            return str(error)
        return ""

    def _find_logprobs(self) -> str:
        """Returns why the server gives no logprobs, if it gives none. Some answer 500 for that."""
        settings = replace(self.settings, logprobs=True)
        try:
            if not self._send(_PROBE, settings, self.server.own_fields(cold=True)).tokens:
                return "it sent none"
        except ServerError as error:
            if error.status is None or isinstance(error, BusyError):
                raise
            return str(error)
        self.settings = settings
        return ""
