"""Estimates the memory that a matcher takes along a reply, by trying its grammar on random text.

Compiling takes little. llguidance builds its lexer as masks need it, so nearly all the memory comes
later, inside patterns and strings of limited length. Random text seldom gets as far as those, so
each is also tried alone.
"""

import contextlib
import json
import mmap
import random
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from seedspec.model.grammar import GrammarCompiler, GrammarError
from seedspec.model.matcher import Matcher

_TOKENS = 128  # of the whole grammar, and of each part
_STRING_KEYWORDS = ("pattern", "format", "minLength", "maxLength")
_LARK_TOKEN = re.compile(
    r'(?P<schema>%json\s*)|"(?:\\.|[^"\\\n])*"|(?://|#).*|(?P<regex>/(?:\\.|[^/\\\n])+/[imsux]*)'
)


def estimate_bytes(compiler: GrammarCompiler, grammar: str) -> Iterator[int]:
    """Yields ever better estimates, the first as soon as the grammar has compiled.

    Each takes the tokens that are left to cost what the earlier ones did. It measures the whole
    process, which must do nothing else. Raises GrammarError if the grammar does not compile.
    """
    before, rng = _private_bytes(), random.Random(0)
    matchers = [compiler.new_matcher(grammar)]  # all are kept, so that none reuses another's memory
    compiled = _private_bytes()
    yield compiled - before
    parts = [None, *dict.fromkeys(_parts_of(grammar))]
    for index, part in enumerate(parts):
        with contextlib.suppress(GrammarError):  # as when only EOS may follow
            if part:
                matchers.append(compiler.new_matcher(f"start: {part}"))
            for count in _walk(matchers[-1], rng):
                share = (index * _TOKENS + count) / (len(parts) * _TOKENS)
                yield compiled - before + int((_private_bytes() - compiled) / share)
    yield _private_bytes() - before


def _private_bytes() -> int:
    """Returns the process's resident memory, less that of the files that it has mapped."""
    try:
        _, resident, shared, *_ = map(int, Path("/proc/self/statm").read_text().split())
    except OSError:  # only Linux has it. Elsewhere, no grammar is held back.
        return 0
    return (resident - shared) * mmap.PAGESIZE


def _walk(matcher: Matcher, rng: random.Random) -> Iterator[int]:
    """Feeds it random tokens that it allows, and yields their count after each."""
    reply: list[int] = []
    while len(reply) < _TOKENS and len(allowed := np.flatnonzero(matcher.allowed()[0])):
        reply.append(int(allowed[rng.randrange(len(allowed))]))
        matcher.advance(reply, len(reply))
        yield len(reply)


def _parts_of(grammar: str) -> Iterator[str]:
    """Yields a rule for each regex in a Lark grammar, and each limited string in its schemas."""
    position = 0
    while token := _LARK_TOKEN.search(grammar, position):
        position = token.end()
        if token["regex"]:
            yield token["regex"]
        elif token["schema"]:
            with contextlib.suppress(ValueError, RecursionError):
                schema, position = json.JSONDecoder().raw_decode(grammar, position)
                yield from (f"%json {json.dumps(it)}" for it in _limited_strings(schema))


def _limited_strings(schema: Any) -> Iterator[dict[str, Any]]:
    if isinstance(schema, dict):
        if limits := {key: schema[key] for key in _STRING_KEYWORDS if key in schema}:
            yield {"type": "string", **limits}
        if isinstance(names := schema.get("patternProperties"), dict):
            yield from ({"type": "string", "pattern": pattern} for pattern in names)
        schema = list(schema.values())
    if isinstance(schema, list):
        for each in schema:
            yield from _limited_strings(each)
