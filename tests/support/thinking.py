"""Models that think, with templates and tokenizers for each way of marking it."""

from tokenizers import AddedToken

from gateway.config import ReplySettings
from gateway.text.chat_template import ChatTemplate
from gateway.text.codec import TextCodec
from seedspec.model.files import ModelFiles
from tests.support import models, tokenizers

PARSED = {"replies": ReplySettings(parses_reasoning=True)}  # as a gateway's `settings`

_CALLS = (
    "{% for call in m.tool_calls or [] %}"
    '<tool_call>\n{"name": "{{ call.function.name }}", '
    '"arguments": {{ call.function.arguments | tojson }}}\n</tool_call>'
    "{% endfor %}"
)


def template(opener="<think>", closer="</think>", opens=False):
    """Like Qwen3's. With `opens`, the prompt ends within the thinking, as DeepSeek R1's does."""
    return (
        "{% for tool in tools or [] %}{{ tool.function.name }};{% endfor %}"
        "{% for m in messages %}{{ m.role }}:"
        f"{{% if m.reasoning_content %}}{opener}{{{{ m.reasoning_content }}}}{closer}{{% endif %}}"
        f"{{{{ m.content }}}}{_CALLS}<|end|>{{% endfor %}}"
        "{% if add_generation_prompt %}assistant:"
        f"{{% if enable_thinking is false %}}{opener}{closer}"
        f"{{% else %}}{opener * opens}{{% endif %}}{{% endif %}}"
    )


# Like gpt-oss's, whose earlier thinking is under the key `thinking`.
CHANNELS_TEMPLATE = (
    "{{ reasoning_effort or 'medium' }};"
    "{% for tool in tools or [] %}{{ tool.function.name }};{% endfor %}"
    "{% for m in messages %}{% if m.tool_calls %}{% set f = m.tool_calls[0].function %}"
    "{% if m.thinking %}<|start|>assistant<|channel|>analysis<|message|>{{ m.thinking }}<|end|>"
    "{% endif %}<|start|>assistant to=functions.{{ f.name }}<|channel|>commentary json<|message|>"
    "{{ f.arguments | tojson }}</s>"
    "{% else %}<|start|>{{ m.role }}<|message|>{{ m.content }}<|end|>{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant{% endif %}"
)


def tokenizer(*markers, special=False):
    """The tests' usual tokenizer, with a token for each marker."""
    made = tokenizers.byte_level()
    made.add_tokens([AddedToken(it, special=special, normalized=False) for it in markers])
    return made


def channels_tokenizer():
    return tokenizer("<|start|>", "<|channel|>", "<|message|>", "<|constrain|>", special=True)


def codec(folder, template):
    """The text side of a model with the template, and with gpt-oss's special tokens."""
    tokenizers.save(folder, channels_tokenizer(), template)
    (folder / "config.json").write_text("{}")
    return TextCodec(ModelFiles.locate(str(folder)))


def saying(folder, chat, reply, template, tokenizer=tokenizers.TOKENIZER, context=256):
    """Writes a model that wants to answer the chat with the reply, whose tokens are the usual ones
    for that text, or else as they are given.
    """
    prompt = tokenizers.ids(ChatTemplate(template, {}).render(chat), tokenizer)
    tokens = tokenizers.ids(reply, tokenizer) if isinstance(reply, str) else reply
    script = [tokenizers.EOS] * (len(prompt) - 1) + tokens
    return models.scripted(folder, script, context, template=template, tokenizer=tokenizer)
