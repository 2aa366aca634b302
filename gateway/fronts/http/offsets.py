"""Finds where each token of an echoed prompt stands in its text."""

from array import array
from collections.abc import Iterator, Sequence
from functools import cache

from tokenizers import Encoding

from gateway.text.codec import TextCodec


def text_offsets(text: str, token_ids: Sequence[int], codec: TextCodec) -> Sequence[int]:
    """Returns the character at which each of a text's tokens starts. It tokenises the text again.

    A token that the tokenizer added, such as a BOS, stands at the start or at the end.
    """
    (encoding,) = codec.tokenizer.encode_batch([text], add_special_tokens=False)
    own = array("I", encoding.ids)
    added = len(token_ids) - len(own)
    before = next(it for it in range(added + 1) if token_ids[it : it + len(own)] == own)
    starts = _starts(text, encoding, codec)
    return array("I", [*[0] * before, *starts, *[len(text)] * (added - before)])


def _starts(text: str, encoding: Encoding, codec: TextCodec) -> Iterator[int]:
    """Yields the tokenizer's own offsets, mended in two ways. Some tokenizers trim a token's first
    spaces off them. And within a word, BPE does not count the characters that it drops.
    """

    @cache
    def is_dropped(character: str) -> bool:
        return not codec.encode(character, add_special_tokens=False)

    earliest = 0
    for token, (start, _) in zip(encoding.ids, encoding.offsets, strict=True):
        piece = codec.token_bytes[token].decode(errors="replace")
        if not text.startswith(piece, start) or piece.isspace():
            trimmed = start - (len(piece) - len(piece.lstrip(" ")))
            if trimmed >= earliest and text.startswith(piece, trimmed):
                start = trimmed
        start = max(start, earliest)
        while not (is_there := text.startswith(piece, start)):
            if start == len(text) or not is_dropped(text[start]):
                break
            start += 1
        yield start
        earliest = start + len(piece) * is_there
