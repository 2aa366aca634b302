"""Grammars whose masks are dear, and a way to check each grammar only once."""

from unittest import mock

from gateway.validation.grammar_check import GrammarChecker

# llguidance builds much of its lexer anew at each word.
FEW_WORDS = {
    "type": "array",
    "items": {"type": "string", "maxLength": 300, "pattern": r"^(?:\S+\s+){0,29}\S+$"},
}
DEAR_REGEX = r"(\S{1,40}\s?){200,400}"
SENTENCES = '["' + "the world and the pizza never stop " * 4 + 'END", "Hello world"]'


def sharing_checks():
    """Gateways of one tokenizer then share what their helpers find, and few have to start one."""
    examine, findings = GrammarChecker._examine, {}

    async def once(checker, grammar):
        if grammar not in findings:
            findings[grammar] = await examine(checker, grammar)
        return findings[grammar]

    return mock.patch.object(GrammarChecker, "_examine", once)
