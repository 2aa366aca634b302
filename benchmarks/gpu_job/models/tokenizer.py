"""A byte-level tokenizer of any size, with a chat template."""

import json
from collections.abc import Iterator
from itertools import chain, count, product
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

from seedspec_cli.check import cases

_BEGIN, _END_OF_TURN = "<|begin_of_text|>", "<|eot_id|>"
_SPECIAL = [_BEGIN, _END_OF_TURN]
_TEMPLATE = (
    "{{ bos_token }}"
    "{% for message in messages %}{{ message.role }}:{{ message.content }}{{ eos_token }}"
    "{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
)
SPECIAL_IDS = {"bos_token_id": _SPECIAL.index(_BEGIN), "eos_token_id": _SPECIAL.index(_END_OF_TURN)}
FIRST_WORD = len(_SPECIAL) + 256  # the special tokens and the bytes come first


def write_tokenizer(folder: Path, vocab_size: int) -> None:
    """Writes a tokenizer in which a known word is one token, and any other one for each byte."""
    splitter = pre_tokenizers.ByteLevel(add_prefix_space=False)
    known = [word for word, _ in splitter.pre_tokenize_str(_known_text())]
    vocabulary: dict[str, int] = {}
    for token in chain(_SPECIAL, sorted(splitter.alphabet()), known, _made_up_words()):
        if len(vocabulary) == vocab_size:
            break
        vocabulary.setdefault(token, len(vocabulary))

    tokenizer = Tokenizer(models.BPE(vocabulary, [], ignore_merges=True))
    tokenizer.add_special_tokens(_SPECIAL)
    tokenizer.pre_tokenizer = splitter
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.post_processor = processors.TemplateProcessing(
        single=f"{_BEGIN} $A", special_tokens=[(_BEGIN, vocabulary[_BEGIN])]
    )
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"bos_token": _BEGIN, "eos_token": _END_OF_TURN, "chat_template": _TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    (folder / "generation_config.json").write_text(json.dumps(SPECIAL_IDS))


def _known_text() -> str:
    """Returns the checks' prompts, so that they take about as many tokens as with a real model."""
    prompts = [case.prompt for case in (*cases.REFERENCES, *cases.NEIGHBOURS)]
    return "\n".join(["user", "assistant", cases.PHRASE, cases.PIZZA, *prompts, cases.LONG_PROMPT])


def _made_up_words() -> Iterator[str]:
    """Endless words, each after a space, which a byte-level tokenizer spells Ġ."""
    syllables = ["".join(pair) for pair in product("bdfgklmnprstvz", "aeiou")]
    for length in count(1):
        yield from ("Ġ" + "".join(word) for word in product(syllables, repeat=length))
