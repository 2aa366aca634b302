"""Markers in a reply's text, which may be cut in two by a token's end, or be special tokens."""

import re
from collections.abc import Callable, Iterable
from functools import cached_property, lru_cache

from tokenizers import Tokenizer

from seedspec.model.token_bytes import TokenBytes

_SURROGATES = range(0xD800, 0xE000)  # no decoded text and no valid request holds one


@lru_cache(maxsize=256)
def finder(*markers: str) -> re.Pattern[str]:
    """Returns a pattern for the first of the markers, which is then group 1, or else for an end of
    the text that may yet become one.
    """
    starts = {marker[:length] for marker in markers for length in range(1, len(marker))}
    return re.compile(f"({_any_of(markers)})" + (rf"|(?:{_any_of(starts)})\Z" if starts else ""))


def _any_of(texts: Iterable[str]) -> str:
    return "|".join(map(re.escape, sorted(texts, key=lambda text: (-len(text), text))))


class SpecialTokens:
    """Finds a tokenizer's special tokens by their names."""

    def __init__(self, tokenizer: Tokenizer, token_bytes: TokenBytes) -> None:
        added = tokenizer.get_added_tokens_decoder()
        self.ids = {added[it].content: it for it in sorted(added) if token_bytes.is_special(it)}

    def split(self, text: str) -> list[str | int]:
        """Returns the ids of the special tokens that a text names, and the text between them."""
        parts = self._pattern.split(text) if self.ids else [text]
        return [self.ids[part] if index % 2 else part for index, part in enumerate(parts) if part]

    @cached_property
    def _pattern(self) -> re.Pattern[str]:
        return re.compile(f"({_any_of(self.ids)})")


class Placeholders:
    """Gives each special token that a request must notice a character that no text can hold.

    So it can be matched as text is, and told from its name written out in ordinary tokens.
    """

    def __init__(self, special: SpecialTokens, shown: Callable[[int], str]) -> None:
        """`shown` gives a special token's text in a reply."""
        self._special, self._shown = special, shown
        self._texts: dict[int, str] = {}  # by the placeholder's code point
        self.by_token: dict[int, str] = {}

    def mark(self, text: str) -> str:
        """Returns the text with a placeholder for each special token that it names."""
        return self.join(self._special.split(text))

    def join(self, parts: Iterable[str | int]) -> str:
        """Returns the same for a text that has been split."""
        return "".join(part if isinstance(part, str) else self._of(part) for part in parts)

    def unmark(self, text: str) -> str:
        """Returns the text as a reply shows it, with no placeholder left."""
        return text if text.isascii() or not self._texts else text.translate(self._texts)

    def _of(self, token: int) -> str:
        if token not in self.by_token:
            code = _SURROGATES[min(len(self.by_token), len(_SURROGATES) - 1)]
            self.by_token[token], self._texts[code] = chr(code), self._shown(token)
        return self.by_token[token]
