"""Pieces of grammars in llguidance's Lark syntax."""

import json

from gateway.text.markers import SpecialTokens


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def marker(text: str, special: SpecialTokens) -> str:
    """Returns the sequence for a text that may name special tokens. Only a rule can hold those."""
    parts = special.split(text)
    return " ".join(literal(part) if isinstance(part, str) else f"<[{part}]>" for part in parts)
