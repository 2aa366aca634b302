"""The ways in which models mark their thinking, and where in it a reply starts."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, TypeAlias

# Whether a reply may open its thinking, starts within it, or starts after it.
Phase: TypeAlias = Literal["before", "within", "after"]


@dataclass(frozen=True)
class ThinkingStyle:
    name: str  # receipts store it
    opener: str
    closer: str

    def phase_after(self, prompt: str) -> Phase:
        """Returns where a reply starts, from the end of its prompt."""
        prompt = prompt.rstrip()
        if prompt.endswith(self.opener.rstrip()):
            return "within"
        return "after" if prompt.endswith(self.closer) and self != CHANNELS else "before"

    def phase_in(self, turn: str) -> Phase:
        """Returns where a reply starts that continues an assistant's turn."""
        return "within" if turn.rfind(self.opener) > turn.rfind(self.closer) else "after"


# gpt-oss writes a series of messages, each with a channel. This is the first, if it thinks.
CHANNELS = ThinkingStyle("channels", "<|channel|>analysis<|message|>", "<|end|>")
STYLES = {
    style.name: style
    for style in (
        CHANNELS,
        ThinkingStyle("think", "<think>", "</think>"),
        ThinkingStyle("mistral", "[THINK]", "[/THINK]"),
        ThinkingStyle("seed", "<seed:think>", "</seed:think>"),
        ThinkingStyle("thought", "<thought>", "</thought>"),
        ThinkingStyle("kimi", "◁think▷", "◁/think▷"),
        ThinkingStyle("cohere", "<|START_THINKING|>", "<|END_THINKING|>"),
        ThinkingStyle("gemma", "<|channel>thought", "<channel|>"),
    )
}


@dataclass(frozen=True)
class Thinking:
    """How one reply's thinking is treated."""

    style: ThinkingStyle
    phase: Phase
    is_parsed: bool  # if not, it stays in the text, and only tool calls heed it
    budget: int | None = None


def style_of_template(source: str) -> ThinkingStyle | None:
    """Returns the style that a template spells out, to open a reply or to render earlier ones."""
    if "<|channel|>" in source and "<|message|>" in source:
        return CHANNELS
    marked = (it for it in STYLES.values() if it.opener in source or it.closer in source)
    return next((style for style in marked if style != CHANNELS), None)


def style_of_vocabulary(has_token: Callable[[str], bool]) -> ThinkingStyle | None:
    """Returns the style whose markers are tokens, for a model whose template shows none."""
    return next((it for it in STYLES.values() if has_token(it.opener) & has_token(it.closer)), None)
