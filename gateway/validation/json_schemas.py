"""Writes a JSON Schema as a part of a grammar."""

import json
from collections.abc import Mapping
from typing import Any

ANY_OBJECT = {"type": "object"}

# At most one space after a comma or a colon, and none elsewhere, so that a model can't spend its
# reply on whitespace. These replace any options in the schema, which could loosen it.
_JSON_OPTIONS = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}


def json_rule(schema: Mapping[str, Any]) -> str:
    """Returns the right-hand side of a rule for the JSON that follows the schema."""
    return "%json " + json.dumps({**schema, "x-guidance": _JSON_OPTIONS}, ensure_ascii=False)
