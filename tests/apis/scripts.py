"""A model that goes through a tool loop, if each of its prompts is just what it should be."""

from tests.support import models, thinking
from tests.support.tokenizers import EOS, ids

QUESTION, THOUGHT, ANSWER = "Oslo?", "Ask.", "It rains."
_TOKENIZER = thinking.tokenizer("<think>", "</think>")
_CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>'


def weather_model(folder):
    """Asked QUESTION with the tool `weather`, it thinks and calls that. Given its own turn back,
    and the result "Rain", it thinks and answers.
    """
    turns = [
        f"weather;user:{QUESTION}<|end|>assistant:",
        f"<think>{THOUGHT}</think>{_CALL}",
        "<|end|>tool:Rain<|end|>assistant:",
        f"<think>Say.</think>{ANSWER}",
    ]
    script = []
    for is_reply, text in zip([False, True] * 2, turns, strict=True):
        tokens = ids(text, _TOKENIZER)
        script += tokens if is_reply else [EOS] * len(tokens)
    return models.scripted(
        folder, script[1:], 256, template=thinking.template(), tokenizer=_TOKENIZER
    )
