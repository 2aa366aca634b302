"""A mask depends on the reply before it, and not on the drafts that were tried on the way."""

import random

import numpy as np
import pytest

from gateway.validation.grammars import answer_format
from seedspec.model.grammar import GrammarCompiler
from seedspec.model.token_bytes import TokenBytes
from tests.support import tokenizers

# As in real vocabularies, some tokens end one lexeme and start the next.
SPANNING = ["1,", "],", '",', '":', '"]', "[]", "},", '{"', '["', '"}', "]}"]
TOKENIZER = tokenizers.byte_level(SPANNING)
LIKELY = [TOKENIZER.token_to_id(piece) for piece in [*SPANNING, *'[]{}",:1a']]
STRINGS = {"type": "array", "items": {"type": "string"}}


@pytest.mark.parametrize(
    "parameters",
    [
        {"json_object": True},
        {"json_schema": {"properties": {"a": STRINGS, "1": {"items": STRINGS}}, "type": "object"}},
        {"regex": r'(\[a*\],|"1*")+'},
    ],
)
def test_rolling_back_leaves_no_trace(parameters):
    compiler = GrammarCompiler(TokenBytes(TOKENIZER), TOKENIZER.get_vocab_size())
    grammar, rng = f"start: {answer_format(parameters).source}", random.Random(0)

    def extend(cursor, reply, count):
        for _ in range(count):
            allowed, _ = cursor.allowed_after(reply)
            if choices := [token for token in LIKELY if allowed[token]]:
                reply = [*reply, rng.choice(choices)]
        return reply

    for _ in range(300):
        drafting, plain = (compiler.compile(grammar).result() for _ in range(2))
        reply = []
        for _ in range(16):
            drafting.allowed_after(extend(drafting, reply, rng.randint(1, 4)))
            reply = extend(plain, reply, 1)
            np.testing.assert_equal(drafting.allowed_after(reply), plain.allowed_after(reply))
