"""Tools, and chat templates that have a place for them."""

from seedspec import Tool

WEATHER = Tool(
    "weather",
    "The weather in a city",
    {
        "type": "object",
        "properties": {"city": {"enum": ["Oslo", "東京"]}, "days": {"enum": [1, 2, 3]}},
        "required": ["city", "days"],
        "additionalProperties": False,
    },
)
CLOCK = Tool("clock")


def _template(call, result_role):
    return (
        "{% for tool in tools or [] %}{{ tool.function.name }};{% endfor %}"
        "{% for m in messages %}"
        f"{{{{ '{result_role}' if m.role == 'tool' else m.role }}}}:{{{{ m.content }}}}"
        f"{{% for call in m.tool_calls or [] %}}{{% set f = call.function %}}{call}{{% endfor %}}"
        "{% endfor %}"
    )


TEMPLATES = {
    "tagged": _template("<tool_call>{{ f | tojson }}</tool_call>", "tool"),
    "llama": _template(
        '{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}', "ipython"
    ),
    "other": _template("CALL {{ f.name }} {{ f.arguments | tojson }}", "tool"),
}
