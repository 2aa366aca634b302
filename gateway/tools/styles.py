"""The ways in which models write a call. Each is a JSON object with a name and arguments."""

from dataclasses import dataclass


@dataclass(frozen=True)
class CallStyle:
    name: str  # receipts store it
    arguments_key: str
    opener: str = ""  # with none, calls can only start a reply
    closer: str = ""
    special_token_ids: frozenset[int] = frozenset()  # in its markers: the parser gets their names


TAGGED = CallStyle("tagged", "arguments", "<tool_call>", "</tool_call>")  # Hermes, Qwen and others
LLAMA_3 = CallStyle("llama3", "parameters")
BARE = CallStyle("bare", "arguments")  # what a grammar makes a model of any other style write
CHANNEL_CALLS = CallStyle("channels", "")  # gpt-oss's, which `gateway.thinking` reads and writes
STYLES = {style.name: style for style in (TAGGED, LLAMA_3, BARE, CHANNEL_CALLS)}


def style_of(template_source: str) -> CallStyle | None:
    """Returns the style in which a template's model writes calls, if it is a known one.

    A template spells out the style, to teach it or to render earlier calls.
    """
    if TAGGED.opener in template_source:
        return TAGGED
    if '"parameters": ' in template_source and "ipython" in template_source:
        return LLAMA_3
    return None
