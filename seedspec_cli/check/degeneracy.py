"""Output that no working model gives, such as the `!!!!` of a sampler with unwritten noise."""

import math
import re
from itertools import groupby

from seedspec_cli.check.replies import Reply

LONGEST_RUN = 16

# Indents, and the rules of tables and headings, are runs too.
_LAYOUT = set(" \t-=_#*|:")
_RUN = re.compile(rf"(.{{1,4}}?)\1{{{LONGEST_RUN - 1},}}", re.S)


def degeneracy(reply: Reply) -> str | None:
    """What is wrong with it, if anything."""
    for position, token in enumerate(reply.tokens):
        if not math.isfinite(token.logprob):
            return f"token {position} has the logprob {token.logprob}"
    for text, run in groupby(token.text for token in reply.tokens):
        if (count := len(list(run))) >= LONGEST_RUN:
            return f"the token {text!r} comes {count} times in a row"
    for found in _RUN.finditer(reply.text):
        if not set(found[1]) <= _LAYOUT or found[0] == reply.text:
            return f"{found[1]!r} comes {len(found[0]) // len(found[1])} times in a row"
    if reply.finish_reason == "length" and not reply.text:
        return "it ran to its length with no text"
    return None
