"""Tools, and chat templates that have a place for them."""

from dataclasses import dataclass
from functools import cache

from gateway.text.chat_template import ChatTemplate
from gateway.text.markers import SpecialTokens
from gateway.tools.calls import Calls
from gateway.tools.learning import learn
from gateway.tools.offer import ToolOffer
from gateway.tools.parser import CallParser
from seedspec import Tool
from seedspec.model.token_bytes import TokenBytes
from tests.support import tokenizers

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


def template_with(call, before="", between="", after="", check=""):
    """A template whose calls are `call`, in which `f` is the function, with text around them."""
    return (
        "{% for tool in tools or [] %}{{ tool.function.name }};{% endfor %}"
        "{% for m in messages %}{{ m.role }}:{{ m.content or '' }}"
        f"{check}{{% if m.tool_calls %}}{{{{ {before!r} }}}}"
        f"{{% for call in m.tool_calls %}}{{% set f = call.function %}}{call}"
        f"{{{{ '' if loop.last else {between!r} }}}}{{% endfor %}}{{{{ {after!r} }}}}{{% endif %}}"
        "</s>{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
    )


def _each(argument, separator=""):
    """Repeats a text for each argument: `k` is its key, and `v` its value."""
    return (
        f"{{% for k, v in f.arguments.items() %}}{{{{ '' }}}}{argument}"
        f"{{{{ '' if loop.last else {separator!r} }}}}{{% endfor %}}{{{{ '' }}}}"
    )


@dataclass(frozen=True)
class Sample:
    """A template, and what its model writes to call WEATHER for Oslo and 2 days, and then CLOCK."""

    template: str
    reply: str
    markers: tuple[str, ...] = ()  # its special tokens

    @cache  # noqa: B019 - the samples live as long as the process
    def tokenizer(self):
        made = tokenizers.byte_level()
        made.add_special_tokens(list(self.markers))
        return made

    def special(self):
        return SpecialTokens(self.tokenizer(), TokenBytes(self.tokenizer()))

    @cache  # noqa: B019
    def style(self):
        return learn(ChatTemplate(self.template, {}), self.special(), ["</s>"]).style


OSLO = '{"city": "Oslo", "days": 2}'
_NAME, _JSON = "{{ f.name }}", "{{ f.arguments | tojson }}"
_VALUE = "{{ v if v is string else v | tojson }}"
_OBJECTS = f'{{"name": "weather", "arguments": {OSLO}}}, {{"name": "clock", "arguments": {{}}}}'
_NINE = (
    "{% for id in (m.tool_calls or []) | map(attribute='id') | list + [m.tool_call_id] if id %}"
    "{{ raise_exception('Bad id') if id | length != 9 or not id.isalnum() else '' }}{% endfor %}"
    "{{ m.tool_call_id or '' }}"
)

SAMPLES = {
    "objects": Sample(
        template_with(f'<call>{{"args": {_JSON}, "tool": "{_NAME}"}}</call>', between="\n"),
        f'<call>{{"tool": "weather", "args": {OSLO}}}</call>\n'
        '<call>{"tool": "clock", "args": {}}</call>',
    ),
    "bare list": Sample(template_with("{{ f | tojson }}", "[", ", ", "]"), f"[{_OBJECTS}]"),
    "mistral list": Sample(
        template_with(
            f'{{"name": "{_NAME}", "arguments": {_JSON}, "id": "{{{{ call.id }}}}"}}',
            *("[TOOL_CALLS][", ", ", "]", _NINE),
        ),
        f"[TOOL_CALLS][{_OBJECTS}]",
        ("[TOOL_CALLS]",),
    ),
    "mistral": Sample(
        template_with(f"[TOOL_CALLS]{_NAME}[ARGS]{_JSON}"),
        f"[TOOL_CALLS]weather[ARGS]{OSLO}[TOOL_CALLS]clock[ARGS]{{}}",
        ("[TOOL_CALLS]", "[ARGS]"),
    ),
    "fenced": Sample(  # as DeepSeek's, which also takes the arguments only as text
        template_with(
            "<|c|>function<|sep|>{{ f.name }}\n```json\n{{ '' + f.arguments }}\n```<|/c|>",
            *("<|calls|>", "\n", "<|/calls|>"),
        ),
        f"<|calls|><|c|>function<|sep|>weather\n```json\n{OSLO}\n```<|/c|>\n"
        "<|c|>function<|sep|>clock\n```json\n{}\n```<|/c|><|/calls|>",
        ("<|calls|>", "<|/calls|>", "<|c|>", "<|/c|>", "<|sep|>"),
    ),
    "numbered": Sample(  # as Kimi's, whose ids hold the name
        template_with(f"<|c|>{{{{ call.id }}}}<|a|>{_JSON}<|/c|>", "<|calls|>", "", "<|/calls|>"),
        f"<|calls|><|c|>functions.weather:0<|a|>{OSLO}<|/c|>"
        "<|c|>functions.clock:1<|a|>{}<|/c|><|/calls|>",
    ),
    "parameters": Sample(  # as Qwen3-Coder's
        template_with(
            f"<tool_call>\n<function={_NAME}>\n"
            + _each(f"<parameter={{{{ k }}}}>\n{_VALUE}\n</parameter>\n")
            + "</function>\n</tool_call>",
            between="\n",
        ),
        "<tool_call>\n<function=weather>\n<parameter=city>\nOslo\n</parameter>\n"
        "<parameter=days>\n2\n</parameter>\n</function>\n</tool_call>\n"
        "<tool_call>\n<function=clock>\n</function>\n</tool_call>",
    ),
    "pairs": Sample(  # as GLM's
        template_with(
            f"<tool_call>{_NAME}"
            + _each(f"<arg_key>{{{{ k }}}}</arg_key><arg_value>{_VALUE}</arg_value>")
            + "</tool_call>"
        ),
        "<tool_call>weather<arg_key>city</arg_key><arg_value>Oslo</arg_value>"
        "<arg_key>days</arg_key><arg_value>2</arg_value></tool_call><tool_call>clock</tool_call>",
        ("<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"),
    ),
    "invoke": Sample(  # as DeepSeek V3.2's, with a special token within each tag
        template_with(
            f'<|X|invoke name="{_NAME}">\n'
            + _each(
                '<|X|parameter name="{{ k }}" string="{{ v is string | tojson }}">'
                f"{_VALUE}</|X|parameter>\n"
            )
            + "</|X|invoke>",
            *("<|X|calls>\n", "\n", "\n</|X|calls>"),
        ),
        '<|X|calls>\n<|X|invoke name="weather">\n'
        '<|X|parameter name="city" string="true">Oslo</|X|parameter>\n'
        '<|X|parameter name="days" string="false">2</|X|parameter>\n</|X|invoke>\n'
        '<|X|invoke name="clock">\n</|X|invoke>\n</|X|calls>',
        ("|X|",),
    ),
    "python": Sample(
        template_with(f"{_NAME}({_each('{{ k }}={{ v | tojson }}', ', ')})", "[", ", ", "]"),
        "[weather(city='Oslo', days=2), clock()]",
    ),
    "quoted": Sample(  # as Gemma 4's
        template_with(
            f"<|c>call:{_NAME}{{{{ '{{' }}}}"
            + _each("{{ k }}:{{ '<|q|>' + v + '<|q|>' if v is string else v | tojson }}", ",")
            + "}<c|>"
        ),
        "<|c>call:weather{city:<|q|>Oslo<|q|>,days:2}<c|><|c>call:clock{}<c|>",
        ("<|c>", "<c|>", "<|q|>"),
    ),
}


def parse(style, pieces, tools=(WEATHER, CLOCK), required=False):
    """Returns a reply's content and its calls, once it has seen that the deltas add up to them."""
    calls, content, deltas, ended = Calls(0), [], [], []
    parser = CallParser(ToolOffer(tools, style, required, True), calls)
    for piece, final in [*((piece, False) for piece in pieces), ("", True)]:
        content.append(parser.feed(piece, final=final))
        more, whole = calls.take()
        deltas += more
        ended += whole
    assert [(it.id, it.name) for it in deltas if it.id] == [(it.id, it.name) for it in ended]
    for index, call in enumerate(ended):
        assert "".join(it.arguments for it in deltas if it.index == index) == call.arguments
    assert len({call.id for call in ended}) == len(ended)
    return "".join(content), [(call.name, call.arguments) for call in ended]
