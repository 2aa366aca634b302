"""The gateway's CPU time for reading a token as thinking, text or a call, and how it grows.

python -m benchmarks.parsing

Each token is a piece of its own, which is the dearest case. `benchmarks.host` gives the whole of
what a token costs.
"""

import time
from itertools import cycle, islice

import typer

from gateway.config import ReplySettings
from gateway.policies.policy import Policy
from gateway.replies.builder import ReplyBuilder
from gateway.text.codec import TextCodec
from gateway.validation.defaults import Defaults
from gateway.validation.validate import validate
from seedspec import Chat, ModelInfo, Tool
from seedspec.model.files import ModelFiles
from seedspec.workers.messages import Verdict
from seedspec.workers.policies import Source

_PROSE = "If x < 3, then the sum is 42, so I should check the other case first. "
_CALL = '<tool_call>\n{"name": "write", "arguments": {"text": "'
# Whether the parser is on, whether there are tools, and how the reply starts.
CASES = {
    "Text, with neither": (False, False, ""),
    "Thinking": (True, True, "<think>"),
    "An answer after thinking, with tools": (True, True, "<think></think>"),
    "A call's arguments": (True, True, f"<think></think>{_CALL}"),
}


def microseconds_a_token(codec: TextCodec, case: tuple[bool, bool, str], length: int) -> float:
    parses, has_tools, start = case
    model = ModelInfo("", 2 * length + 1000, codec.tokenizer.get_vocab_size(), "", {})
    policy = Policy(model, codec, Defaults(ReplySettings(parses), {}), Source())
    chat = Chat([{"role": "user", "content": "Hi"}], tools=[Tool("write")] * has_tools)
    builder = ReplyBuilder(validate([chat], {}, policy), 0, codec, "")
    opening, prose = (codec.encode(it, add_special_tokens=False) for it in (start, _PROSE))
    builder.add([(Verdict(opening), ())])
    rounds = [[(Verdict([token]), ())] for token in islice(cycle(prose), length)]
    began = time.process_time()
    for verdicts in rounds:
        builder.add(verdicts)
    return 1e6 * (time.process_time() - began) / length


def main(model: str = "HuggingFaceTB/SmolLM3-3B", repeats: int = 5) -> None:
    """Only the model's tokenizer and template are read."""
    codec, lengths = TextCodec(ModelFiles.locate(model)), (1_000, 10_000, 100_000)
    print("| µs a token |", " | ".join(f"{it:,} tokens" for it in lengths), "|")
    print("|---" * (1 + len(lengths)) + "|")
    for name, case in CASES.items():
        best = [min(microseconds_a_token(codec, case, n) for _ in range(repeats)) for n in lengths]
        print("|", " | ".join([name, *(f"{it:.1f}" for it in best)]), "|")


if __name__ == "__main__":
    typer.run(main)
