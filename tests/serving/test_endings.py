"""Where a reply ends, and how its text is cut into pieces.

The scripted model is its own drafter, so all but the first token arrive in runs of nine.
"""

import pytest

from gateway.replies import writer
from gateway.rounds import lane
from seedspec import Completion
from tests.support import models, tokenizers
from tests.support.services import bits
from tests.support.tokenizers import BOS, END_OF_TURN, EOS, ids, letters


@pytest.fixture
def saying(services, tmp_path):
    """Gives a function that streams the script, and checks it against plain, unary decoding."""

    def start(script, **text):
        model = models.scripted(tmp_path, script, **text)
        verifier = services.verifier(model)
        plain = services.gateway(model, verifier).client
        speculative = services.gateway(model, verifier, services.drafter(model), 8).client

        def stream(**parameters):
            parameters |= {"seed": 0, "logprobs": 1}
            pieces = list(speculative.stream([BOS], **parameters))
            reply = Completion.join(pieces)
            assert bits(reply) == bits(plain.generate([BOS], **parameters))
            assert reply.token_ids == tuple(entry.token_id for entry in reply.logprobs)
            assert reply.token_ids == (*script, EOS)[: reply.usage.completion_tokens]
            assert reply.usage.accepted_draft_tokens <= max(len(reply.token_ids) - 1, 0)
            assert [piece.finish_reason for piece in pieces[:-1]] == [None] * (len(pieces) - 1)
            return reply, [piece.text for piece in pieces]

        return stream

    return start


def summary(reply):
    return reply.text, len(reply.token_ids), reply.finish_reason


@pytest.mark.parametrize("eos", [EOS, END_OF_TURN])
def test_each_listed_eos_ends_an_accepted_run(saying, eos):
    reply, pieces = saying([*letters("abcd"), eos, *letters("efghij")], eos=[EOS, END_OF_TURN])()
    assert summary(reply) == ("abcd", 5, "stop")
    assert pieces == ["a", "bcd"]
    assert (reply.usage.accepted_draft_tokens, reply.usage.rejected_draft_tokens) == (4, 0)


def test_a_special_token_that_is_no_eos_is_silent(saying):
    reply, _ = saying([*letters("ab"), END_OF_TURN, *letters("cd")])()
    assert summary(reply) == ("abcd", 6, "stop")


def test_max_tokens_at_each_place_in_a_run(saying):
    stream = saying(letters("abcdefghijklm"))
    for count in range(1, 14):
        assert summary(stream(max_tokens=count)[0]) == ("abcdefghijklm"[:count], count, "length")


@pytest.mark.parametrize(
    ("stop", "text", "count"),
    [
        (["de"], "abc", 5),
        (["gh", "cd"], "ab", 4),  # two in one run: the first to be completed
        (["bcdefg", "de"], "abc", 5),  # though the other starts earlier
        (["de", "bcde", "e"], "a", 5),  # completed by one token: the earliest start
        (["a"], "", 1),
        (["ijk"], "abcdefgh", 11),  # across two rounds
    ],
)
def test_a_stop_inside_an_accepted_run(saying, stop, text, count):
    assert summary(saying(letters("abcdefghijklm"))(stop=stop)[0]) == (text, count, "stop")


def test_a_stop_inside_a_token(saying):
    script = ids("Hello world and the END")
    assert len(script) == 5
    assert summary(saying(script)(stop=["rld an", "wor"])[0]) == ("Hello ", 2, "stop")


def test_a_stop_on_the_last_allowed_token_is_a_stop(saying):
    assert summary(saying(letters("abcd"))(stop="cd", max_tokens=4)[0]) == ("ab", 4, "stop")


def test_held_text_is_sent_once_when_no_stop_follows(saying):
    stream = saying(letters("<<a<<"))
    reply, pieces = stream(stop="<<>")
    assert (summary(reply), pieces[0]) == (("<<a<<", 6, "stop"), "")
    assert summary(stream(stop="<<>", max_tokens=4)[0]) == ("<<a<", 4, "length")


@pytest.mark.parametrize("kind", [tokenizers.byte_level, tokenizers.sentencepiece])
@pytest.mark.parametrize("text", ["A 世界🙂ab", "a \ufffd b\ufffd", "Hello  world\n the  END "])
def test_text_cut_at_each_token(saying, kind, text):
    tokenizer = kind()
    script = ids(text, tokenizer)
    stream = saying(script, tokenizer=tokenizer)
    # SentencePiece starts a text with a space, and a reply that follows a prompt keeps it.
    whole = f" {text}" if kind is tokenizers.sentencepiece else text
    assert stream()[0].text == whole
    for count in range(1, len(script) + 1):
        cut = stream(max_tokens=count)[0].text
        assert cut in {whole.encode()[:n].decode(errors="replace") for n in range(40)}
    assert cut == whole


def test_a_stop_whose_character_spans_tokens(saying):
    assert summary(saying(ids("A 世界🙂ab"))(stop="界")[0]) == ("A 世", 8, "stop")


def test_a_stop_token_ends_a_run_as_eos_does(saying):
    stream = saying(letters("abcdefg"))
    assert summary(stream(stop_token_ids=letters("fd"))[0]) == ("abc", 4, "stop")


def test_ignore_eos_goes_on_past_it(saying):
    stream = saying([*letters("ab"), EOS, *letters("cde")])
    assert summary(stream(ignore_eos=True, max_tokens=5)[0]) == ("abcd", 5, "length")
    assert summary(stream(ignore_eos=True, stop_token_ids=[EOS])[0]) == ("ab", 3, "stop")


def test_stop_strings_wait_for_min_tokens(saying):
    stream = saying(letters("abcabcabc"))
    for least, text in [(1, ""), (2, "abc"), (4, "abc"), (5, "abcabc"), (8, "abcabcabc")]:
        assert stream(stop=["ab", "abx"], min_tokens=least)[0].text == text


def test_max_tokens_zero_is_an_empty_reply(saying):
    reply, pieces = saying(letters("abc"))(max_tokens=0)
    assert (summary(reply), pieces) == (("", 0, "length"), [""])


def test_a_reply_that_stopped_is_not_failed_by_a_round_that_ran_on(services, tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "_REST_RATIO", 1e9)
    monkeypatch.setattr(writer, "_LONGEST_REST_SECONDS", 60)
    monkeypatch.setattr(lane, "_SLOW_ROUND_SECONDS", 60)
    model = models.scripted(tmp_path, letters("abcdefghijklm"))
    verifier = services.verifier(model)
    step, failures = verifier.engine.backend.step, []

    def failing_late(segments, **options):
        if any(segment.start > 8 for segment in segments):
            failures.append(segments)
            raise RuntimeError("a fault")
        return step(segments, **options)

    verifier.engine.backend.step = failing_late
    replies = services.gateway(model, verifier).client.generate_many([[BOS]], n=6, stop="f", seed=0)
    assert [summary(reply) for reply in replies] == [("abcde", 6, "stop")] * 6
    assert failures
