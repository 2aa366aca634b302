"""How much faster a reply is audited than it was generated.

python -m benchmarks.replay

For each prompt, three take turns with cold caches: generating with the drafter, generating without,
and auditing the receipt.
"""

import time
import uuid
from collections.abc import Callable
from functools import partial
from typing import TypeVar

import typer

from benchmarks.rounds import spread
from seedspec import Client, Message
from seedspec_cli.bench.prompts import DEFAULT_PROMPTS
from seedspec_cli.launcher import Launcher
from seedspec_cli.options import DEFAULT_DRAFT, DEFAULT_MODEL
from seedspec_cli.stack import Stack

_Result = TypeVar("_Result")


def timed(call: Callable[..., _Result]) -> tuple[_Result, float]:
    start = time.perf_counter()
    return call(cache_salt=uuid.uuid4().hex), time.perf_counter() - start


def turns(drafted: Client, plain: Client, text: str, tokens: int) -> list[float]:
    def generating(client: Client) -> Callable[..., str]:
        return lambda cache_salt: (
            client.generate(
                [Message(role="user", content=text)],
                seed=0,
                max_tokens=tokens,
                ignore_eos=True,
                return_receipt=True,
                cache_salt=cache_salt,
            ).receipt
        )

    receipt, with_drafter = timed(generating(drafted))
    audit, auditing = timed(partial(drafted.replay, receipt))
    _, without = timed(generating(plain))
    assert (audit.proved, audit.proved_tokens) == (True, tokens), audit
    return [with_drafter, without, auditing, with_drafter / auditing, without / auditing]


def main(model: str = DEFAULT_MODEL, draft: str = DEFAULT_DRAFT, tokens: int = 256) -> None:
    with Launcher() as launcher:
        stack = Stack(launcher, model, draft)
        clients = stack.client(), stack.client(drafted=False)
        turns(*clients, "Warm up.", 16)
        rows = [turns(*clients, prompt.text, tokens) for prompt in DEFAULT_PROMPTS]
    names = ["generating, s", "with no drafter, s", "auditing, s", "speed-up", "over no drafter"]
    for name, values in zip(names, zip(*rows, strict=True), strict=True):
        print(f"{name}: {spread(values)}")


if __name__ == "__main__":
    typer.run(main)
