"""No setting in a tokenizer's files, and no template, makes a prompt or a reply's text random."""

import json

import pytest
from jinja2.sandbox import ImmutableSandboxedEnvironment
from tokenizers import Tokenizer, models

from gateway.text.chat_template import ChatTemplate
from gateway.text.codec import TextCodec
from seedspec import Chat
from seedspec.model.files import ModelFiles
from tests.support import tokenizers

TEXT = "the tokens never miss the pizza " * 20
MESSAGES = [{"role": "user", "content": "Why <function f at 0x7f3a5c1d2e80>?"}]


def codec_with(folder, tokenizer=tokenizers.TOKENIZER, **settings):
    tokenizers.save(folder, tokenizer)
    (folder / "config.json").write_text("{}")
    stored = json.loads(tokenizer.to_str())
    stored["model"] |= settings
    (folder / "tokenizer.json").write_text(json.dumps(stored))
    return TextCodec(ModelFiles.locate(str(folder)))


def render(source):
    return ChatTemplate(source, {}).render(Chat(MESSAGES))


def test_bpe_dropout_is_off(tmp_path):
    codec = codec_with(tmp_path, dropout=0.1)
    for _ in range(20):
        assert codec.encode(TEXT, add_special_tokens=False) == tokenizers.ids(TEXT)


def test_a_dropout_of_one_is_not_random_and_so_keeps_its_tokens(tmp_path):
    codec = codec_with(tmp_path, dropout=1.0)
    assert codec.encode(TEXT, add_special_tokens=False) == tokenizers.letters(TEXT)


def test_a_file_cannot_turn_on_unigram_sampling(tmp_path):
    unigram = Tokenizer(models.Unigram([("a", -1.0), ("b", -1.0), ("ab", -1.9)]))
    codec = codec_with(tmp_path, unigram, alpha=0.1, nbest_size=8)
    assert codec.encode("ab" * 50, add_special_tokens=False) == [2] * 50


def test_an_id_that_several_pieces_share_has_one_text(tmp_path):
    vocab = tokenizers.TOKENIZER.get_vocab()
    shared = {**vocab, **dict.fromkeys(["zb", "zc", "zd"], vocab["z"])}
    assert {codec_with(tmp_path, vocab=shared).token_bytes[vocab["z"]] for _ in range(8)} == {b"z"}


@pytest.mark.parametrize("source", ["{{ range(999) | random }}", "{{ lipsum(2, html=false) }}"])
def test_a_template_draws_no_random_numbers(source):
    (text,) = {render(source) for _ in range(5)}
    assert text


@pytest.mark.parametrize(
    "value",
    [
        *("raise_exception", "strftime_now", "lipsum", "range", "joiner()", "cycler(1)"),
        *("cycler(1).next", "messages[0].items", "messages[0]['keys']", "''.format", "self.b"),
        *("messages | map(attribute='role')", "messages | reverse", "messages | attr('count')"),
        *("messages | map(attribute='get') | list", "[1] | batch(1)", "{'a': 1} | items"),
    ],
)
def test_a_template_prints_no_address(value):
    source = "{% block b %}{% endblock %}{{ X }} {{ [X] }} {{ 'a' ~ (X) }} {{ '%s' % [X] }}"
    assert "0x" not in render(source.replace("X", value))


def test_a_set_has_one_order():
    source = "{% set s = dict.fromkeys('zyxwvuts').keys() - ['w'] %}{{ s | join }} {{ s }}"
    assert render(source) == "stuvxyz {'s', 't', 'u', 'v', 'x', 'y', 'z'}"


@pytest.mark.parametrize(
    "source",
    [
        "{{ messages[0].content }} {{ messages }} {{ 7 - 2.5 }}",
        "{% set m = messages | selectattr('role', 'eq', 'x') %}{{ m is iterable }} {{ not m }}",
        "{% set m = messages | map(attribute='role') %}{{ m | first }} {{ m | list }}",
        "{% set f = messages[0].items %}{{ f is callable }} {{ f is iterable }} {{ f.type }}",
        "{% set j, c = joiner(), cycler(1, 2) %}{{ j() }}{{ j() }}{{ c.next() }}{{ c.current }}",
        "{% for a in 'ab' | reverse %}{{ loop.cycle(3, 4) }}{{ loop.length }}{{ a }}{% endfor %}",
        "{% macro m(self_) %}{{ caller() }}{% endmacro %}{% call m(1) %}a{% endcall %}",
        "{{ '{self}{function}'.format(self=1, function=2) }} {{ namespace(context=1).context }}",
    ],
)
def test_any_other_template_renders_as_in_jinjas_sandbox(source):
    expected = ImmutableSandboxedEnvironment().from_string(source).render(messages=MESSAGES)
    assert render(source) == expected
