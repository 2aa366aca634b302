"""`seedspec generate`: one prompt's reply, or a file's."""

import json
import sys
from pathlib import Path
from typing import Annotated

import typer

from seedspec import Chat, InvalidRequestError, Message, Parameters, Prompt, SeedspecError
from seedspec_cli import options as opt
from seedspec_cli.display import print_stream, print_summary
from seedspec_cli.parameter_flags import with_parameter_flags
from seedspec_cli.reply_json import reply_json
from seedspec_cli.served import Served


@with_parameter_flags
def generate(
    *,
    prompt: Annotated[
        str | None, typer.Argument(help="The text to continue. - reads standard input.")
    ] = None,
    input_file: Annotated[
        Path | None, opt.flag("input", "In place of a prompt: a JSONL file of requests.")
    ] = None,
    output: Annotated[
        Path | None, opt.flag("output", "Where their rows go. If it has some, the run resumes.")
    ] = None,
    model: opt.AskedModel = None,
    chat: Annotated[bool, opt.flag("chat", "Send the prompt as a user's chat message.")] = False,
    system: opt.System = None,
    seed: Annotated[
        int | None, opt.flag("seed", "The seed, or a file's run seed.", show_default="a fresh one")
    ] = None,
    seed_scope: opt.SeedScope = None,
    reasoning_effort: opt.ReasoningEffort = None,
    parameters: Parameters,
    stop: opt.Stop = None,
    logprobs: Annotated[
        int | None, opt.flag("logprobs", "Print JSON, with this many top logprobs for each token.")
    ] = None,
    receipt: Annotated[bool, opt.flag("receipt", "Print JSON, with the reply's receipt.")] = False,
    as_json: Annotated[bool, opt.flag("json", "Print the whole reply as JSON.")] = False,
    concurrency: opt.Concurrency = 32,
    host: opt.Host = opt.DEFAULT_HOST,
    grpc_port: opt.GrpcPort = opt.DEFAULT_GRPC_PORT,
    api_key: opt.ApiKey = None,
    tls_ca: opt.TlsCa = None,
) -> None:
    """Stream a reply from a running server, or run a file of requests. --system implies --chat."""
    opening = opening_messages(system) if chat or system is not None else None
    parameters.update({"stop": stop, "logprobs": logprobs, "return_receipt": receipt or None})
    parameters.update({"seed_scope": seed_scope, "model": model})
    with opt.connect(host, grpc_port, api_key, tls_ca) as client:
        if model is not None:  # a server from before adapters would ignore the name
            Served(client).named(model)
        if prompt is None and input_file and output:
            from seedspec_cli.batch.jobs import read_jobs
            from seedspec_cli.batch.rows import count_rows
            from seedspec_cli.batch.run import run_batch

            jobs = read_jobs(input_file, parameters, opening, count_rows(output), reasoning_effort)
            run_batch(client, jobs, output, seed, concurrency)
            return
        if prompt is None or input_file or output:
            raise SeedspecError("give either a prompt, or both --input and --output")

        text = _read_standard_input() if prompt == "-" else prompt
        request: Prompt = text
        if opening is not None:
            messages = [*opening, Message(role="user", content=text)]
            request = Chat(messages, reasoning_effort=reasoning_effort)
        elif reasoning_effort is not None:
            raise SeedspecError("--reasoning-effort applies only to a chat: add --chat")
        parameters["seed"] = seed
        if as_json or receipt or logprobs is not None:
            print(json.dumps(reply_json(client.generate(request, **parameters))))
        else:
            print_summary(print_stream(client.stream(request, **parameters)))


def opening_messages(system: str | None) -> list[Message]:
    return [] if system is None else [Message(role="system", content=system)]


def _read_standard_input() -> str:
    """Returns standard input, less a byte order mark, which is the file's and not the prompt's."""
    try:
        return sys.stdin.buffer.read().decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise InvalidRequestError("prompt", f"standard input is not UTF-8: {error}") from error
