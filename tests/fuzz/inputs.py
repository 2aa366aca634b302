"""Turns a fuzzer's bytes into text, cuts and JSON values."""

import json
import random
import zlib

ODD_VALUES = [
    *(None, True, False, 0, -1, 1, 7.0, 0.5, 2**31, 2**32, 2**63, -(2**63) - 1, 10**400, 1e308),
    *("", "a", "{}", "\x1b[2J", '{"', [], [[]], [0], [-1], [2**64], ["a"], [None], [{}], {}),
    *({"a": None}, {"1": 10**400}, {"type": "text"}, {"function": 1}),
]
JSON_WORDS = [
    *(json.dumps(value).encode() for value in ODD_VALUES),
    *(b"NaN", b"1e999", b'"\\ud800"', b"\xff", b"\xef\xbb\xbf", b"\0", b"\n", b"\\", b'"', b"{"),
]


def text_of(data):
    return data.decode(errors="surrogateescape")


def chance_of(data):
    """Returns randomness that is a function of the input, so that a finding repeats."""
    return random.Random(zlib.crc32(data))


def cut(text, chance):
    """Returns the text in pieces of random lengths."""
    pieces, at, longest = [], 0, chance.choice([3, 12, 200])
    while at < len(text):
        pieces.append(text[at : (at := at + chance.randint(1, longest))])
    return pieces


def with_odd_value(value, chance):
    """Returns a JSON value with one member replaced. Few edits of bytes leave JSON whole."""
    if not (value and isinstance(value, dict | list)):
        return chance.choice(ODD_VALUES)
    key = chance.choice(list(value) if isinstance(value, dict) else range(len(value)))
    changed = value.copy()
    changed[key] = with_odd_value(value[key] if chance.random() < 0.8 else None, chance)
    return changed


def assert_is_one_harmless_line(error):
    assert str(error).isprintable(), repr(str(error))
