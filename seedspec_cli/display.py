"""Shows replies in a terminal."""

import re
import sys
import time
from collections.abc import Iterable
from dataclasses import dataclass

from rich.console import Console

from seedspec import Completion

# Escape sequences start with one of these. Tabs and newlines are left alone.
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


@dataclass(frozen=True)
class Timed:
    reply: Completion
    decode_rate: float | None  # tokens/s after the first piece, if there was more than one


def print_stream(pieces: Iterable[Completion]) -> Timed:
    """Prints the text as it comes. A terminal is shown control characters, and obeys none."""
    seen, times = [], []
    for piece in pieces:
        seen.append(piece)
        times.append(time.perf_counter())
        text = piece.text
        if sys.stdout.isatty():
            text = _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)
        print(text, end="", flush=True)
    print()
    later = sum(len(piece.token_ids) for piece in seen[1:])
    return Timed(Completion.join(seen), later / (times[-1] - times[0]) if later else None)


def print_summary(timed: Timed) -> None:
    """To standard error, so that standard output is the reply alone."""
    reply = timed.reply
    facts = [f"{len(reply.token_ids)} tokens ({reply.finish_reason})"]
    if timed.decode_rate:
        facts.append(f"{timed.decode_rate:.1f} tokens/s")
    if (usage := reply.usage) and (
        drafted := usage.accepted_draft_tokens + usage.rejected_draft_tokens
    ):
        facts.append(f"{usage.accepted_draft_tokens} of {drafted} drafts accepted")
    facts += [f"seed {reply.seed}", reply.fingerprint]
    console = Console(stderr=True, markup=False, highlight=False, soft_wrap=True)
    console.print(", ".join(facts), style="dim")
