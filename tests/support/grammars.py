"""A schema whose masks are dear: llguidance builds much of its lexer anew at each word."""

FEW_WORDS = {
    "type": "array",
    "items": {"type": "string", "maxLength": 300, "pattern": r"^(?:\S+\s+){0,29}\S+$"},
}
DEAR_REGEX = r"(\S{1,40}\s?){200,400}"
SENTENCES = '["' + "the world and the pizza never stop " * 4 + 'END", "Hello world"]'
