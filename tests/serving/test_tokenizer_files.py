"""What a tokenizer's other files say, against transformers, and receipts from before that."""

import json
import shutil
from pathlib import Path

import pytest
from transformers import AutoTokenizer

from gateway.text.codec import TextCodec
from seedspec import Chat
from seedspec.errors import StartupError
from seedspec.model.files import ModelFiles
from seedspec.model.fingerprint import differing_parts
from seedspec_engine.models.families import FAMILIES
from tests.support import models, tokenizers
from tests.support.tokenizers import VOCAB_SIZE

CHAT = [{"role": "user", "content": "Hello"}]
THINKING = {
    "added_tokens_decoder": {
        str(VOCAB_SIZE + 1): {"content": "</think>", "special": False, "lstrip": True},
        str(VOCAB_SIZE): {"content": "<think>", "special": False},
    }
}


def edit_settings(folder, **settings):
    path = Path(folder) / "tokenizer_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))


def codec_of(folder, template=None):
    return TextCodec(ModelFiles.locate(str(folder)), template)


@pytest.fixture
def folder(tmp_path):
    tokenizers.save(tmp_path)
    (tmp_path / "config.json").write_text("{}")
    return tmp_path


@pytest.mark.parametrize(
    "settings",
    [
        THINKING,
        {"additional_special_tokens": ["</think>", "<think>"]},
        {"extra_special_tokens": ["<think>", "pizza"]},
        {"extra_special_tokens": {"start_token": "<think>"}},
        {"pad_token": "<think>", "unk_token": {"__type": "AddedToken", "content": "</think>"}},
        {**THINKING, "pad_token": "</think>", "mask_token": "<mask>"},
    ],
)
def test_tokens_that_only_the_config_declares_are_as_transformers_gives_them(folder, settings):
    before = codec_of(folder).fingerprint_parts
    edit_settings(folder, **settings)
    ours, theirs = codec_of(folder), AutoTokenizer.from_pretrained(folder)
    text = "a<think> pizzas  </think><mask>the"
    ids = ours.encode(text, add_special_tokens=False)
    assert ids == theirs.encode(text, add_special_tokens=False) != tokenizers.ids(text)
    assert ours.vocabulary.size == len(theirs)
    silent = [not theirs.decode([token], skip_special_tokens=True) for token in ids]
    assert [*map(ours.token_bytes.is_special, ids)] == silent
    assert "added_tokens" in differing_parts(before, ours.fingerprint_parts)


def test_a_token_with_no_row_in_the_embedding_stays_text(folder, caplog):
    (folder / "config.json").write_text(json.dumps({"vocab_size": VOCAB_SIZE + 1}))
    edit_settings(folder, **THINKING)
    ids = codec_of(folder).encode("<think></think>", add_special_tokens=False)
    assert ids == [VOCAB_SIZE, *tokenizers.ids("</think>")]
    assert "'</think>', which the embedding has no row for" in caplog.text


def test_declaring_a_token_again_changes_no_fingerprint(folder):
    before = codec_of(folder).fingerprint_parts
    edit_settings(folder, added_tokens_decoder={"2": {"content": "<|end|>", "special": True}})
    assert codec_of(folder).fingerprint_parts == before
    assert {*before} == {"tokenizer", "chat_template", "generation_config"}


@pytest.mark.parametrize("declared", [["<a>"], {"x": {"content": "a"}}, {"9": {}}, {"9": "a"}])
def test_a_malformed_declaration_is_named(folder, declared):
    edit_settings(folder, added_tokens_decoder=declared)
    with pytest.raises(
        StartupError, match=r"tokenizer_config\.json .* an added token is malformed"
    ):
        codec_of(folder)


@pytest.mark.parametrize("model_type", FAMILIES)
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"bos_token": None, "eos_token": "</s>"},
        {"tokenizer_class": "LlamaTokenizer"},
        {"tokenizer_class": "LlamaTokenizerFast"},  # here, of a byte-level tokenizer
        {"tokenizer_class": "GPTNeoXTokenizer"},
        {"tokenizer_class": "PreTrainedTokenizerFast"},
    ],
)
def test_a_template_sees_the_special_tokens_that_transformers_assumes(folder, model_type, settings):
    if "tokenizer_class" not in settings and not model_type.startswith(("gemma", "gpt2", "qwen")):
        settings = {**settings, "tokenizer_class": "GPT2Tokenizer"}  # the rest must name a class
    if settings.get("tokenizer_class") == "LlamaTokenizer":
        tokenizers.save(folder, tokenizers.sentencepiece())
    (folder / "config.json").write_text(json.dumps({"model_type": model_type}))
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    template = "{{ bos_token }}|{{ eos_token }}|{{ unk_token }}|{{ pad_token }}|{{ mask_token }}"
    theirs = AutoTokenizer.from_pretrained(folder)
    expected = theirs.apply_chat_template(CHAT, chat_template=template, tokenize=False)
    ours = codec_of(folder, template)
    assert ours.template_for(Chat(CHAT)).render(Chat(CHAT)) == expected
    assert ("default_tokens" in ours.fingerprint_parts) == (expected not in ("||||", "|</s>|||"))
    assert "default_tokens" not in codec_of(folder, "{{ messages }}").fingerprint_parts


@pytest.mark.parametrize("backend", ["native", "reference"])
def test_a_receipt_from_before_added_tokens_were_read_is_proved(services, tmp_path, backend):
    """Those tokens now have logits, which would move every logprob."""
    earlier = models.save(models.llama(vocab_size=VOCAB_SIZE + 9), tmp_path / "earlier")
    later = shutil.copytree(earlier, tmp_path / "later")
    edit_settings(later, **THINKING)
    before, client = (
        services.gateway(it, services.verifier(it, backend=backend)).client
        for it in (earlier, str(later))
    )
    asked = {"seed": 1, "max_tokens": 12, "logprobs": 0, "ignore_eos": True, "return_receipt": True}
    old = before.generate([5, 6], **asked)
    new = client.generate([5, 6], **asked)
    assert new.logprobs != old.logprobs
    assert [client.replay(it.receipt).finding for it in (old, new)] == ["", ""]
    assert "before a correction" in client.replay({**json.loads(old.receipt), "text": "?"}).finding
    thought = client.generate([5], max_tokens=1, logit_bias={VOCAB_SIZE: 100})
    assert thought.text == "<think>"


def test_a_chats_reply_drops_the_space_that_sentencepiece_writes_first(services, tmp_path):
    pieces = tokenizers.sentencepiece()
    built = models.llama(vocab_size=pieces.get_vocab_size())
    client = services.serve(models.save(built, tmp_path, tokenizer=pieces)).client
    hello = pieces.token_to_id("▁Hello")
    asked = {"max_tokens": 2, "logit_bias": {hello: 100}, "return_receipt": True}
    chat, continued = client.generate(CHAT, **asked), client.generate("the", **asked)
    assert chat.text == pieces.decode([hello, hello]) == "Hello Hello"
    assert "".join(piece.text for piece in client.stream(CHAT, **asked)) == chat.text
    assert continued.text == " Hello Hello"
    assert client.generate(CHAT, choice=[" Hello"]).text == " Hello"
    released = {**json.loads(chat.receipt), "text": " Hello Hello"}
    assert all(client.replay(it).proved for it in (chat.receipt, continued.receipt, released))


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        (["a", "b"], "each entry must have a name and a template"),
        ([{"name": "default"}], "each entry must have a name and a template"),
        ([{"name": [], "template": "a"}], "each entry must have a name and a template"),
        ("{% break %}", "cannot read the chat template .* outside loop"),
        ("{{" + "(" * 999, "cannot read the chat template .* recursion"),
    ],
    ids=["strings", "no template", "a list as a name", "not Python", "too deep"],
)
def test_a_malformed_template_is_named(folder, template, cause):
    edit_settings(folder, chat_template=template)
    with pytest.raises(StartupError, match=cause):
        codec_of(folder)


def test_a_template_that_is_not_text_is_warned_of(folder, caplog):
    edit_settings(folder, chat_template={"default": "a"})
    codec_of(folder)
    assert "has a chat_template that is not text" in caplog.text
