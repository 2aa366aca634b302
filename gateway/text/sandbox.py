"""Jinja's sandbox, less all that would make a template's text differ from one run to the next:
its random numbers, the addresses in objects' reprs, and the order of sets.
"""

import functools
import itertools
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from jinja2.constants import LOREM_IPSUM_WORDS
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Cycler

_SHOW_ADDRESSES = (
    types.BuiltinFunctionType,
    types.FunctionType,
    types.GeneratorType,
    types.MethodType,
)


class _Function:
    def __init__(self, function: Callable[..., object]) -> None:
        self._function = function

    def __call__(self, /, *args: object, **options: object) -> object:
        return self._function(*args, **options)

    def __repr__(self) -> str:
        return "<function>"


class _Iterator(Iterator[object]):
    def __init__(self, items: Iterator[object]) -> None:
        self._items = items

    def __next__(self) -> object:
        return next(self._items)

    def __repr__(self) -> str:
        return "<iterator>"


class _Cycler(Cycler):
    def __repr__(self) -> str:
        return "<cycler>"


class _SortedSet(set[object]):
    def __iter__(self) -> Iterator[object]:
        return iter(sorted(super().__iter__(), key=repr))

    def __repr__(self) -> str:
        return "{" + ", ".join(map(repr, self)) + "}" if self else "set()"


def deterministic(value: Any) -> Any:
    """Returns the value, or one that acts like it but prints and iterates the same in every run."""
    kind: Any = type(value)
    if kind is set:
        return _SortedSet(value)
    if kind in _SHOW_ADDRESSES or kind.__repr__ is object.__repr__:
        if callable(value):
            return _Function(value)
        if isinstance(value, Iterator):
            return _Iterator(value)
    return value


def _deterministic_filter(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)  # which keeps Jinja's marks on it
    def wrapped(*args: object, **options: object) -> Any:
        return deterministic(function(*args, **options))

    return wrapped


def _lipsum(n: int = 5, html: bool = True, min: int = 20, max: int = 100) -> str:
    """Jinja's `lipsum`, with the same `min` words in each paragraph."""
    words = itertools.islice(itertools.cycle(LOREM_IPSUM_WORDS.split()), min)
    paragraph = " ".join(words).capitalize() + "."
    return "\n".join([f"<p>{paragraph}</p>"] * n) if html else "\n\n".join([paragraph] * n)


class DeterministicEnvironment(ImmutableSandboxedEnvironment):
    """Passes each value that a template can make through `deterministic`.

    A function that is given to a template from outside must have been through it too.
    """

    intercepted_binops = frozenset(["-"])  # the difference of two dicts' keys is a set

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.filters["random"] = self._first
        self.filters = {name: _deterministic_filter(it) for name, it in self.filters.items()}
        self.globals.update(lipsum=_lipsum, cycler=_Cycler)
        self.globals = {name: deterministic(it) for name, it in self.globals.items()}

    def getattr(self, obj: Any, attribute: str) -> Any:
        return deterministic(super().getattr(obj, attribute))

    def getitem(self, obj: Any, argument: Any) -> Any:
        return deterministic(super().getitem(obj, argument))

    def call(self, context: Context, function: Any, /, *args: Any, **options: Any) -> Any:
        return deterministic(super().call(context, function, *args, **options))

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        return deterministic(super().call_binop(context, operator, left, right))

    def _first(self, choices: Sequence[object]) -> object:
        return choices[0] if choices else self.undefined("there is nothing to choose from")
