"""Stop strings, chat templates and BOS."""

import datetime

import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer

from gateway.text.codec import TextCodec
from gateway.text.stops import StopMatcher
from seedspec import Chat, InvalidRequestError, ModelInfo
from seedspec.model.files import ModelFiles
from seedspec.model.fingerprint import differing_parts
from tests.support import tokenizers
from tests.support.tokenizers import BOS, END_OF_TURN, EOS, ids
from tests.support.validating import validate

MESSAGES = [
    {"role": "user", "content": " Hello {{ 7 * 7 }} <b>世界</b>\n"},
    {"role": "assistant", "content": "Hi"},
    {"role": "user", "content": "Again"},
]


@pytest.fixture
def codec(tmp_path):
    def make(**text):
        tokenizers.save(tmp_path, **text)
        (tmp_path / "config.json").write_text("{}")
        return TextCodec(ModelFiles.locate(str(tmp_path)))

    return make


def prompt_ids(codec, prompt):
    model = ModelInfo("model", 4096, codec.vocabulary.size, "", {})
    return list(validate([prompt], {}, codec, model).prompts[0].token_ids)


def render(codec, chat):
    return codec.template_for(chat).render(chat)


@given(
    pieces=st.lists(st.text("abc", max_size=3), max_size=8),
    stops=st.lists(st.text("abc", min_size=1, max_size=4), max_size=3),
)
def test_what_is_sent_is_the_text_before_the_first_stop(pieces, stops):
    matcher, seen, sent = StopMatcher(stops), "", ""
    for piece in pieces:
        seen += piece
        sent += matcher.feed(piece)
        starts = [seen.index(stop) for stop in stops if stop in seen]
        assert bool(matcher.matched) == bool(starts)
        if starts:
            assert sent == seen[: min(starts)]
            return
        held = seen.removeprefix(sent)
        assert not held or any(stop.startswith(held) for stop in stops)
    assert sent + matcher.flush() == seen


def test_one_bos_whoever_adds_it(codec):
    text = codec()
    turn = [*ids("user: Hello"), END_OF_TURN, *ids("assistant:")]
    assert prompt_ids(text, Chat([{"role": "user", "content": "Hello"}])) == [BOS, *turn]
    assert prompt_ids(text, "Hello") == prompt_ids(text, "<s>Hello") == [BOS, *ids("Hello")]
    assert prompt_ids(text, [BOS, BOS, 9]) == [BOS, BOS, 9]


def test_the_tokenizers_eos_joins_the_listed_ones(codec):
    assert codec(eos=[END_OF_TURN, 9]).eos_token_ids == {EOS, END_OF_TURN, 9}


def test_a_template_sees_a_fixed_date_unless_one_is_given(codec):
    text = codec(template="{{ strftime_now('%Y-%m-%d') }} {{ date_string }}")
    assert render(text, Chat(MESSAGES)) == "2024-07-26 26 Jul 2024"
    assert render(text, Chat(MESSAGES, datetime.date(2031, 1, 2))) == "2031-01-02 02 Jan 2031"


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        (None, "has no chat template"),
        ("{{ raise_exception('Roles must\nalternate') }}", "Roles must alternate"),
        ("{{ messages.append(1) }}", "unsafe"),
    ],
)
def test_a_chat_that_cannot_be_rendered_is_a_bad_request(codec, template, cause):
    with pytest.raises(InvalidRequestError, match=cause):
        render(codec(template=template), Chat(MESSAGES))


def test_the_fingerprint_covers_the_text_side(codec):
    before = codec().fingerprint_parts
    for part, change in {
        "chat_template": {"template": "x"},
        "generation_config": {"eos": [EOS, END_OF_TURN]},
        "tokenizer": {"tokenizer": tokenizers.sentencepiece()},
    }.items():
        assert differing_parts(before, codec(**change).fingerprint_parts) == [part]


def test_template_features_render_as_in_transformers(codec, tmp_path):
    template = """
        {%- for message in messages %}
            {% if loop.index > 2 %}{% break %}{% endif %}
            {% generation %}{{ message | tojson(indent=1) }}{% endgeneration %}{{ eos_token }}
        {% endfor %}
    """
    rendered = render(codec(template=template), Chat(MESSAGES))
    theirs = AutoTokenizer.from_pretrained(tmp_path)
    assert rendered == theirs.apply_chat_template(MESSAGES, tokenize=False)


@pytest.mark.hub
def test_a_pretrained_models_text_is_handled_as_in_transformers():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    ours, theirs = TextCodec(ModelFiles.locate(name)), AutoTokenizer.from_pretrained(name)
    expected = theirs.apply_chat_template(MESSAGES, add_generation_prompt=True)["input_ids"]
    assert prompt_ids(ours, Chat(MESSAGES)) == expected
    for token in range(ours.vocabulary.size):
        piece = theirs.decode([token], clean_up_tokenization_spaces=False)
        assert ours.token_bytes[token].decode(errors="replace") == piece
