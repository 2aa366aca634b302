"""Small tokenizers of the two kinds that models use."""

import json

from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

BOS, EOS, END_OF_TURN = 0, 1, 2
SPECIAL = ["<s>", "</s>", "<|end|>"]
WORDS = ["the", "and", "stop", "Hello", "world", "END", "ing", "never", "miss", "tokens", "pizza"]
TEMPLATE = (
    "{{ bos_token }}"
    "{% for message in messages %}{{ message.role }}: {{ message.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)


def _bpe(pieces, words, **options):
    """Each word is built up from the left, a character at a time."""
    merges = list(dict.fromkeys((w[:n], w[n]) for w in words for n in range(1, len(w))))
    tokens = dict.fromkeys([*SPECIAL, *pieces, *(left + right for left, right in merges)])
    tokenizer = Tokenizer(models.BPE({t: i for i, t in enumerate(tokens)}, merges, **options))
    tokenizer.add_special_tokens(SPECIAL)
    tokenizer.post_processor = processors.TemplateProcessing(
        single="<s> $A", special_tokens=[("<s>", BOS)]
    )
    return tokenizer


def byte_level(words=WORDS):
    """Like GPT-2's and Llama 3's. It adds a BOS."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = _bpe(alphabet, [*(f"Ġ{word}" for word in words), *words])
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def sentencepiece():
    """Like Llama 2's: a space is ▁, and what is not a piece falls back to its bytes."""
    pieces = [*(f"<0x{byte:02X}>" for byte in range(256)), "▁", *map(chr, range(0x21, 0x7F))]
    tokenizer = _bpe(pieces, [f"▁{word}" for word in WORDS], byte_fallback=True)
    tokenizer.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    tokenizer.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", 1, 0),
        ]
    )
    return tokenizer


TOKENIZER = byte_level()
VOCAB_SIZE = TOKENIZER.get_vocab_size()


def ids(text, tokenizer=TOKENIZER):
    return tokenizer.encode(text, add_special_tokens=False).ids


def letters(text):
    """One token for each byte."""
    return [token for character in text for token in ids(character)]


def save(folder, tokenizer=TOKENIZER, template=TEMPLATE, eos=EOS):
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": template}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": eos}))
