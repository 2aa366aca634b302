"""Output that no working model gives, such as the `!!!!` of a sampler with unwritten noise."""

import math
import re
from itertools import groupby

from seedspec_cli.check.replies import Reply

LONGEST_RUN = 16

# Indents, round numbers, and the rules of tables and headings are runs too.
_ORDINARY = re.compile(r"[ \t0=_#*|:\u2500-\u257f-]+")
_RUN = re.compile(rf"(.{{1,10}}?)\1{{{LONGEST_RUN - 1},}}", re.S)


def degeneracy(reply: Reply) -> str | None:
    """Returns what makes a reply look like gibberish, if anything does."""
    for position, token in enumerate(reply.tokens):
        if not math.isfinite(token.logprob):
            return f"token {position} has the logprob {token.logprob}"
    runs = [(text, len(list(run))) for text, run in groupby(it.text for it in reply.tokens)]
    runs += [(run[1], len(run[0]) // len(run[1])) for run in _RUN.finditer(reply.text)]
    for unit, count in runs:
        is_all = unit * count == reply.text
        if count >= LONGEST_RUN and (is_all or not _ORDINARY.fullmatch(unit)):
            return f"{unit!r} comes {count} times in a row"
    return None if reply.text else "it has no text"
