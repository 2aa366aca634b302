"""Reads a reply's tokens as thinking, text and tool calls, and decides where it ends."""

import codecs

from gateway.text.codec import TextCodec
from gateway.text.markers import Placeholders
from gateway.text.stops import StopMatcher
from gateway.thinking import channels
from gateway.thinking.splitter import Splitter
from gateway.thinking.styles import CHANNELS
from gateway.tools.calls import Calls
from gateway.tools.parser import CallParser
from gateway.validation.grammars import FORMATS
from gateway.validation.request import ValidRequest
from seedspec.types import FinishReason


class ReplyReader:
    """Takes one token at a time: bytes, UTF-8, thinking, stop strings, and then tool calls.

    Thinking that is not parsed stays in the text, and so is split off only after the stop strings,
    to pass by the tool calls' parser.
    """

    def __init__(self, request: ValidRequest, index: int, codec: TextCodec) -> None:
        self._request, self._token_bytes = request, codec.token_bytes
        self._prompt = prompt = request.prompt_of(index)
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self.calls = Calls([prompt.seed, index % request.n, prompt.text])
        self.num_tokens = 0
        self.finish_reason: FinishReason | None = None

        thinking, offer = prompt.thinking, prompt.tools
        # The tool calls' parser gets its own special tokens by their names.
        named = offer.style.special_token_ids if offer else frozenset()

        def shown(token: int) -> str:
            is_shown = token in named or not request.skip_special_tokens
            return codec.token_bytes[token].decode() if is_shown else ""

        placeholders = Placeholders(codec.special, shown)
        placeholders.join(sorted(named))  # so that no stop string matches within their names
        self._unmark, self._special = placeholders.unmark, placeholders.by_token
        special_stops = request.special_stops.items() if request.stops_at_special_tokens else ()
        self._stop_strings = {placeholders.join(parts): stop for stop, parts in special_stops}
        self._stop_strings.update(zip(request.stop, request.stop, strict=True))
        self._stops = StopMatcher([*self._stop_strings], request.include_stop_str_in_output)

        self._parsed: Splitter | channels.ChannelSplitter | None = None
        self._unparsed: Splitter | None = None
        has_channels = thinking is not None and thinking.style == CHANNELS
        if thinking and has_channels:
            names = {tool.name for tool in offer.tools} if offer else ()
            self._parsed = channels.ChannelSplitter(placeholders, thinking.phase, names, self.calls)
        elif thinking:
            opener, closer = map(placeholders.mark, (thinking.style.opener, thinking.style.closer))
            if thinking.is_parsed:
                self._parsed = Splitter(opener, closer, thinking.phase)
            else:
                self._unparsed = Splitter(opener, closer, thinking.phase, keeps_markers=True)
        self._parser = CallParser(offer, self.calls) if offer and not has_channels else None

        # A format decides every character of its answer, a first space too.
        is_formatted = any(map(request.answer_format.get, FORMATS))
        self._drops_space = prompt.opens_turn and codec.has_space_prefix and not is_formatted

    @property
    def stop_string(self) -> str:
        """The stop string that has ended the reply, if one has."""
        return self._stop_strings.get(self._stops.matched, "")

    @property
    def num_reasoning_tokens(self) -> int:
        return self._parsed.num_tokens if self._parsed else 0

    def read(self, token: int) -> tuple[str, str]:
        """Returns the thinking and the text that the token releases. Calls go to `calls`."""
        request = self._request
        self.num_tokens += 1
        is_end = token in request.end_token_ids
        is_last = is_end or self.num_tokens == self._prompt.max_tokens
        if is_end or self._token_bytes.is_special(token):
            text = self._decode_special(token, is_end, is_last)
        else:
            text = self._utf8.decode(self._token_bytes[token], is_last)
        thought = ""
        if self._parsed:
            thought, text = self._parsed.feed(text, final=is_last)
        text = self._stops.feed(text, may_stop=self.num_tokens > request.min_tokens)
        if is_last:
            text += self._stops.flush()
        if is_end or self._stops.matched:
            self.finish_reason = "stop"
        elif is_last:
            self.finish_reason = "length"
        text = self._without_calls(self._parser, text) if self._parser else self._unmark(text)
        if self.finish_reason == "stop" and self.calls.count:
            self.finish_reason = "tool_calls"
        if text and self._drops_space:
            text, self._drops_space = text.removeprefix(" "), False
        return thought and self._unmark(thought), text

    def _decode_special(self, token: int, is_end: bool, is_last: bool) -> str:
        """Returns the text of a token that is special or ends the reply, which is usually none."""
        request = self._request
        if not is_end and token in self._special:
            return self._utf8.decode(b"", True) + self._special[token]
        is_shown = request.include_stop_str_in_output or not is_end
        is_shown &= not (request.skip_special_tokens and self._token_bytes.is_special(token))
        return self._utf8.decode(self._token_bytes[token] * is_shown, is_last)

    def _without_calls(self, parser: CallParser, text: str) -> str:
        final, thought = self.finish_reason is not None, ""
        if self._unparsed:
            thought, text = self._unparsed.feed(text, final=final)
            thought = self._unmark(thought)
        return thought + parser.feed(self._unmark(text), final=final) if text or final else thought
