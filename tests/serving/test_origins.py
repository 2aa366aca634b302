"""Where each token came from."""

from collections import Counter

import pytest

from gateway.replies.builder import origins_of
from tests.support.http import COMPLETIONS, Http


@pytest.mark.parametrize(
    ("tokens", "draft", "expected"),
    [
        ([1], [], "plain"),
        ([1], [2, 3], "correction"),
        ([1, 9], [1, 2, 3], "draft correction"),
        ([1, 2, 9], [1, 2], "draft draft bonus"),
        ([1, 7, 9], [1, 2, 3], "draft draft bonus"),  # 7 was a leaf
        ([1, 2], [1, 2, 3], "draft bonus"),  # the verifier had room for only one
    ],
)
def test_a_verdicts_origins(tokens, draft, expected):
    assert origins_of(tokens, draft) == expected.split()


def test_they_add_up_to_the_text_and_to_the_usage(speculative, plain):
    asked = {"seed": 3, "max_tokens": 120, "return_origins": True}
    reply = speculative.generate("Hello", **asked)
    counts = Counter(each.origin for each in reply.origins)
    assert "".join(each.text for each in reply.origins) == reply.text
    assert (counts.total(), counts["draft"]) == (120, reply.usage.accepted_draft_tokens)
    assert set(counts) == {"plain", "draft", "correction", "bonus"}
    assert {each.origin for each in plain.generate("Hello", **asked).origins} == {"plain"}


def test_over_http(front):
    asked = {"prompt": "Hello", "seed": 3, "max_tokens": 60, "return_origins": True}
    choices = [chunk["choices"][0] for chunk in Http(front.url).stream(COMPLETIONS, **asked)]
    assert sum(len(choice["origins"]) for choice in choices) == 60
    assert all("".join(it["text"] for it in each["origins"]) == each["text"] for each in choices)
