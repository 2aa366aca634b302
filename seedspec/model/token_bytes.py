"""The bytes that each token stands for."""

import json
import re
from collections import Counter
from collections.abc import Mapping
from typing import Any

from tokenizers import Tokenizer

from seedspec.model.vocabulary import Vocabulary

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
# Some tokenizers mark these as special, but a grammar must write them and the gateway read them.
_ALWAYS_TEXT = {"<tool_call>", "</tool_call>"}


def _byte_level_alphabet() -> dict[str, int]:
    """Returns the byte that each character of a byte-level vocabulary stands for.

    Byte-level BPE writes visible Latin-1 bytes as themselves, and the rest from U+0100 on.
    """
    hidden = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
    alphabet = {chr(byte): byte for byte in range(256) if byte not in hidden}
    return alphabet | {chr(0x100 + index): byte for index, byte in enumerate(hidden)}


_ALPHABET = _byte_level_alphabet()


def _decoder_types(decoder: Mapping[str, Any]) -> set[str]:
    return {decoder["type"]}.union(*map(_decoder_types, decoder.get("decoders", [])))


def _pieces_of_shared_ids(tokenizer: Tokenizer) -> dict[int, str]:
    """Returns the first piece, in sorted order, of each id that several pieces have.

    The library gives any one of them, and another at the next start.
    """
    ids = tokenizer.get_vocab(with_added_tokens=False)
    counts, added = Counter(ids.values()), tokenizer.get_added_tokens_decoder()
    shared = [piece for piece, it in ids.items() if counts[it] > 1 and it not in added]
    return {ids[piece]: piece for piece in sorted(shared, reverse=True)}


class TokenBytes:
    """The bytes of each token, by id.

    A token may be part of a character, so text is decoded from these, never token by token.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer, self._shared = tokenizer, _pieces_of_shared_ids(tokenizer)
        decoder = tokenizer.decoder
        self._steps = _decoder_types(json.loads(decoder.__getstate__())) if decoder else set()
        self.is_byte_level = "ByteLevel" in self._steps
        added = tokenizer.get_added_tokens_decoder()
        self._special = {
            token_id
            for token_id, token in added.items()
            if token.special and token.content not in _ALWAYS_TEXT
        }
        self._known = {
            token_id: token.content.encode()
            for token_id, token in added.items()
            if token.special or self.is_byte_level
        }

    def is_special(self, token_id: int) -> bool:
        """Returns whether a token is special, and so adds nothing to a reply's text."""
        return token_id in self._special

    def __getitem__(self, token_id: int) -> bytes:
        if token_id not in self._known:
            self._known[token_id] = self._look_up(token_id)
        return self._known[token_id]

    def _look_up(self, token_id: int) -> bytes:
        piece: str | None = self._shared.get(token_id) or self._tokenizer.id_to_token(token_id)
        if piece is None:  # a gap in the vocabulary
            return b""
        if self.is_byte_level and all(char in _ALPHABET for char in piece):
            return bytes(_ALPHABET[char] for char in piece)
        if "ByteFallback" in self._steps and (match := _BYTE_TOKEN.fullmatch(piece)):
            return bytes.fromhex(match[1])
        decoder = self._tokenizer.decoder
        # Decoders strip the space that starts a text, so the piece is decoded after another.
        text: str = decoder.decode(["a", piece]) if decoder else f"a {piece}"
        return text.removeprefix("a").encode()


def have_same_bytes(one: Vocabulary, other: Vocabulary) -> bool:
    """Returns whether each id stands for the same bytes in both, and is special in both or neither.

    Saving a tokenizer again rewrites its file, so the usual case is told without decoding each id.
    """
    if one.size != other.size:
        return False
    if one.hash == other.hash and _decoding(one.tokenizer) == _decoding(other.tokenizer):
        return True
    ours, theirs = TokenBytes(one.tokenizer), TokenBytes(other.tokenizer)
    return all(
        ours[token] == theirs[token] and ours.is_special(token) == theirs.is_special(token)
        for token in range(one.size)
    )


def _decoding(tokenizer: Tokenizer) -> object:
    """Returns all that decides its tokens' bytes, besides their pieces."""
    decoder = json.loads(tokenizer.decoder.__getstate__()) if tokenizer.decoder else {}
    added = {
        id_: (it.content, it.special) for id_, it in tokenizer.get_added_tokens_decoder().items()
    }
    # A byte-level decoder's options are for encoding.
    return added, decoder.get("type") == "ByteLevel" or decoder
