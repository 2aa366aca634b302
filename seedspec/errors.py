"""The errors that seedspec raises on purpose. Each message is one line that names the cause."""

from typing import Any

import grpc

QUEUE_IS_FULL = "the queue is full"  # it starts the one RESOURCE_EXHAUSTED that is worth a retry


class SeedspecError(Exception):
    """The base of all of seedspec's errors."""

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles the message and the fields. Python's own way would call `__init__` with the
        message, which is not what most subclasses take.
        """
        return _without_init, (type(self), self.args), vars(self)


def _without_init(kind: type[SeedspecError], args: tuple[object, ...]) -> SeedspecError:
    return kind.__new__(kind, *args)


class StartupError(SeedspecError):
    """A service can't start as it was configured."""


class RequestError(SeedspecError):
    """A request failed. The gateway raises it, and the client raises it again."""

    def __init__(self, code: grpc.StatusCode, message: str) -> None:
        super().__init__(message)
        self.code = code


class InvalidRequestError(RequestError):
    """The request itself is at fault."""

    def __init__(self, field: str, problem: str) -> None:
        super().__init__(grpc.StatusCode.INVALID_ARGUMENT, f"{field}: {problem}")
        self.field = field
        self.problem = problem


class ContextLengthError(InvalidRequestError):
    """A prompt, or it and its `max_tokens`, are too long for the model."""

    def __init__(self, field: str, problem: str, context_length: int) -> None:
        super().__init__(field, problem)
        self.context_length = context_length


class UnknownModelError(RequestError):
    def __init__(self, asked: str, served: str, num_adapters: int = 0) -> None:
        message = f"model: {one_line(asked, 100)!r} is not served here; {served!r} is"
        if num_adapters:
            message += ", and the adapters that /v1/models lists"
        super().__init__(grpc.StatusCode.NOT_FOUND, message)


def one_line(error: object, limit: int = 300) -> str:
    """Returns another library's message, or one that quotes a user, made safe for a log or
    header.
    """
    text = " ".join(str(error).split())
    text = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text[: limit + 1])
    return text if len(text) <= limit else text[:limit] + "..."
