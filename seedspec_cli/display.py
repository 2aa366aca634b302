"""Shows replies, and progress, in a terminal."""

import re
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from rich import progress
from rich.console import Console
from rich.style import Style

from seedspec import Completion, Origin

# Escape sequences start with one of these. Tabs and newlines are left alone.
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")

# A correction is underlined too, for eyes that can't tell red from green.
_STYLES: dict[Origin, tuple[str, Style]] = {
    "draft": ("accepted draft", Style(color="green")),
    "correction": ("correction", Style(color="red", underline=True)),
    "bonus": ("bonus", Style(color="cyan")),
    "plain": ("no draft", Style()),
}
_DIM = Style(dim=True)
LEGEND = ", ".join(style.render(name) for name, style in _STYLES.values())


@dataclass(frozen=True)
class Timed:
    reply: Completion
    decode_rate: float | None  # tokens/s after the first piece, if there was more than one


def print_stream(pieces: Iterable[Completion]) -> Timed:
    """Prints the text as it comes. It is in colour if the pieces have origins.

    Thinking goes to standard error, so that standard output is the answer alone.
    """
    seen, times, is_thinking = [], [], False
    for piece in pieces:
        seen.append(piece)
        times.append(time.perf_counter())
        if piece.reasoning_content:
            _print_thinking(piece.reasoning_content)
            is_thinking = True
        if is_thinking and (piece.text or piece.finish_reason):
            print(file=sys.stderr, flush=True)
            is_thinking = False
        text = harmless(piece.text) if sys.stdout.isatty() else piece.text
        if piece.origins:
            text = "".join(_STYLES[it.origin][1].render(harmless(it.text)) for it in piece.origins)
        print(text, end="", flush=True)
    print()
    later = sum(len(piece.token_ids) for piece in seen[1:])
    return Timed(Completion.join(seen), later / (times[-1] - times[0]) if later else None)


def _print_thinking(text: str) -> None:
    text = harmless(text)
    print(_DIM.render(text) if sys.stderr.isatty() else text, end="", file=sys.stderr, flush=True)


def harmless(text: str) -> str:
    """Escapes control characters, so that a terminal shows them and obeys none."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


def print_summary(timed: Timed) -> None:
    """Prints a reply's counts to standard error, so that standard output is the reply alone."""
    reply = timed.reply
    facts = [f"{len(reply.token_ids)} tokens ({reply.finish_reason})"]
    if reply.usage and reply.usage.reasoning_tokens:
        facts.append(f"{reply.usage.reasoning_tokens} of them thinking")
    if timed.decode_rate:
        facts.append(f"{timed.decode_rate:.1f} tokens/s")
    if (usage := reply.usage) and (
        drafted := usage.accepted_draft_tokens + usage.rejected_draft_tokens
    ):
        accepted = usage.accepted_draft_tokens
        facts.append(f"{accepted} of {drafted} drafts accepted ({accepted / drafted:.0%})")
    facts += [f"seed {reply.seed}", reply.fingerprint]
    console = Console(stderr=True, markup=False, highlight=False, soft_wrap=True)
    console.print(", ".join(facts), style="dim")


@contextmanager
def progress_bar(
    what: str, total: int | None = None, done: int = 0
) -> Iterator[Callable[[], None]]:
    """Gives what to call after each. It is drawn on standard error, if that is a terminal."""
    console = Console(stderr=True, soft_wrap=True)
    with progress.Progress(
        what,
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeRemainingColumn() if total else progress.TimeElapsedColumn(),
        console=console,
        transient=True,
        refresh_per_second=1,  # the server may be on these cores
        redirect_stdout=sys.stdout.isatty(),
        disable=not console.is_terminal,
    ) as bar:
        task = bar.add_task(what, total=total, completed=done)
        yield lambda: bar.advance(task)
