"""A schema whose masks are dear: llguidance builds much of its lexer anew at each word."""

FEW_WORDS = {
    "type": "array",
    "items": {"type": "string", "maxLength": 300, "pattern": r"^(?:\S+\s+){0,29}\S+$"},
}
SENTENCES = '["' + "the world and the pizza never stop " * 4 + 'END", "Hello world"]'
