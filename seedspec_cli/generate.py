"""`seedspec generate`: one prompt, one reply."""

import dataclasses
import json
import sys
from typing import Annotated

import typer

from seedspec import Completion, InvalidRequestError, Message, Parameters, Prompt
from seedspec_cli import options as opt
from seedspec_cli.display import print_stream, print_summary


def generate(
    prompt: Annotated[str, typer.Argument(help="The text to continue. - reads standard input.")],
    chat: Annotated[bool, opt.flag("chat", "Send the prompt as a user's chat message.")] = False,
    system: opt.System = None,
    seed: opt.Seed = None,
    max_tokens: opt.MaxTokens = None,
    temperature: opt.Temperature = None,
    top_k: opt.TopK = None,
    top_p: opt.TopP = None,
    min_p: opt.MinP = None,
    stop: opt.Stop = None,
    logprobs: Annotated[
        int | None, opt.flag("logprobs", "Print JSON, with this many top logprobs for each token.")
    ] = None,
    as_json: Annotated[bool, opt.flag("json", "Print the whole reply as JSON.")] = False,
    host: opt.Host = opt.DEFAULT_HOST,
    grpc_port: opt.GrpcPort = opt.DEFAULT_GRPC_PORT,
    api_key: opt.ApiKey = None,
    tls_ca: opt.TlsCa = None,
) -> None:
    """Stream one reply from a running server. --system implies --chat."""
    text = _read_standard_input() if prompt == "-" else prompt
    request: Prompt = text
    if chat or system is not None:
        request = [*opening_messages(system), Message(role="user", content=text)]
    parameters = Parameters(
        seed=seed,
        max_tokens=max_tokens,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        min_p=min_p,
        stop=stop,
        logprobs=logprobs,
    )
    with opt.connect(host, grpc_port, api_key, tls_ca) as client:
        if as_json or logprobs is not None:
            print(_to_json(client.generate(request, **parameters)))
        else:
            print_summary(print_stream(client.stream(request, **parameters)))


def opening_messages(system: str | None) -> list[Message]:
    return [] if system is None else [Message(role="system", content=system)]


def _read_standard_input() -> str:
    """As it is, but for a byte order mark, which is the file's and not the prompt's."""
    try:
        return sys.stdin.buffer.read().decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise InvalidRequestError("prompt", f"standard input is not UTF-8: {error}") from error


def _to_json(reply: Completion) -> str:
    fields = dataclasses.asdict(reply)
    for entry in fields["logprobs"]:
        entry["top"] = [other._asdict() for other in entry["top"]]
    return json.dumps(fields, default=list)  # bytes become lists of numbers
