"""Reads gpt-oss's replies, which are a series of messages, each on a channel.

<|channel|>analysis<|message|>THINKING<|end|>
<|start|>assistant<|channel|>commentary to=functions.NAME <|constrain|>json<|message|>ARGUMENTS
<|start|>assistant<|channel|>final<|message|>ANSWER
"""

import re
from collections.abc import Collection
from typing import Literal

from gateway.text.markers import Placeholders, finder
from gateway.thinking.styles import Phase
from gateway.tools.calls import Calls

START, CHANNEL, CONSTRAIN = "<|start|>", "<|channel|>", "<|constrain|>"
MESSAGE, END = "<|message|>", "<|end|>"
NEXT_MESSAGE = f"{START}assistant"
ANSWER_HEADER = f"{CHANNEL}final{MESSAGE}"

_LONGEST_HEADER = 256  # characters. Beyond that, the model is writing no header.
_RECIPIENT = re.compile(r"\bto=functions\.([A-Za-z0-9_-]+)")

_Part = Literal["header", "thinking", "answer", "call"]
_FIRST_PART: dict[Phase, _Part] = {"before": "header", "within": "thinking", "after": "answer"}


class ChannelSplitter:
    """Gives the analysis channel as thinking, messages to offered tools as calls, and all other
    messages as the answer. Headers are dropped.
    """

    def __init__(
        self, placeholders: Placeholders, phase: Phase, tools: Collection[str], calls: Calls
    ) -> None:
        mark, self._unmark = placeholders.mark, placeholders.unmark
        mark(CONSTRAIN)  # or it would add no text, and the tool's name would run on into "json"
        self._find_body = finder(mark(MESSAGE)).search
        self._find_end = finder(mark(END), mark(START)).search
        self._analysis = mark(CHANNEL) + "analysis"
        self._header_starts = (mark(START), mark(CHANNEL), "assistant", "to=")
        self._tools, self._calls = tools, calls
        self._part = _FIRST_PART[phase]
        self._held = ""
        self.num_tokens = 0  # of the thinking

    def feed(self, text: str, *, final: bool) -> tuple[str, str]:
        """Takes one token's text. Returns what is now known to be thinking, and to be answer."""
        text, self._held = self._held + text, ""
        was_thinking, parts = self._part == "thinking", {"thinking": "", "answer": ""}
        while text:
            if self._part == "header":
                text = self._read_header(text, final)
                continue
            part = self._part
            body, text = self._read_body(text, final)
            if part == "call":
                self._calls.extend(self._unmark(body))
                if self._part != "call":
                    self._calls.end()
            else:
                parts[part] += body
        if final and self._part == "call":
            self._calls.end()
        self.num_tokens += was_thinking and self._part == "thinking"
        return parts["thinking"], parts["answer"]

    def _read_header(self, text: str, final: bool) -> str:
        """Returns the text after the header, once that has ended."""
        found = self._find_body(text, 0, _LONGEST_HEADER)
        if not (
            self._may_be_header(text) and (len(text) < _LONGEST_HEADER or (found and found[1]))
        ):
            self._part = "answer"
            return text
        if not (found and found[1]):
            self._held = "" if final else text
            return ""
        header = text[: found.start()]
        if (recipient := _RECIPIENT.search(header)) and recipient[1] in self._tools:
            self._part = "call"
            self._calls.begin(recipient[1])
        else:
            self._part = "thinking" if self._analysis in header else "answer"
        return text[found.end() :]

    def _may_be_header(self, text: str) -> bool:
        text = text.lstrip(" ")
        return any(text.startswith(it) or it.startswith(text) for it in self._header_starts)

    def _read_body(self, text: str, final: bool) -> tuple[str, str]:
        """Returns what is known to be the message's, and the text after its end."""
        found = self._find_end(text)
        if not found or (final and not found[1]):
            return text, ""
        if found[1]:
            self._part = "header"
            return text[: found.start()], text[found.end() :]
        self._held = found[0]
        return text[: found.start()], ""
