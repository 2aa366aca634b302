"""`seedspec chat`: a conversation in the terminal."""

import contextlib
import sys
from typing import Annotated

from seedspec import Chat, Client, InvalidRequestError, Message, Parameters
from seedspec.errors import one_line
from seedspec_cli import options as opt
from seedspec_cli.display import LEGEND, print_stream, print_summary
from seedspec_cli.generate import opening_messages
from seedspec_cli.parameter_flags import with_parameter_flags
from seedspec_cli.served import Served


@with_parameter_flags
def chat(
    *,
    model: opt.AskedModel = None,
    system: opt.System = None,
    seed: opt.Seed = None,
    seed_scope: opt.SeedScope = None,
    reasoning_effort: opt.ReasoningEffort = None,
    parameters: Parameters,
    color: Annotated[
        bool, opt.flag("color", "Colour each token by how the verifier came by it.", "colour")
    ] = False,
    host: opt.Host = opt.DEFAULT_HOST,
    grpc_port: opt.GrpcPort = opt.DEFAULT_GRPC_PORT,
    api_key: opt.ApiKey = None,
    tls_ca: opt.TlsCa = None,
) -> None:
    """Talk to a running server."""
    with contextlib.suppress(ImportError):
        import readline  # noqa: F401 - importing it gives input() editing and history

    parameters.update({"seed": seed, "seed_scope": seed_scope, "return_origins": color})
    parameters["model"] = model
    with opt.connect(host, grpc_port, api_key, tls_ca) as client:
        name = one_line(Served(client).named(model).name)
        print(f"{name}: /clear starts over, Ctrl-C cuts a reply, Ctrl-D leaves", file=sys.stderr)
        if color:
            print(LEGEND, file=sys.stderr)
        history = opening_messages(system)
        while (line := _read_line()) is not None:
            if line == "/clear":
                history = opening_messages(system)
            elif line:
                history = _take_turn(client, history, line, reasoning_effort, parameters)


def _read_line() -> str | None:
    try:
        return input("> " if sys.stdin.isatty() else "").strip()
    except EOFError:
        return None


def _take_turn(
    client: Client, history: list[Message], line: str, effort: str | None, parameters: Parameters
) -> list[Message]:
    """Returns the history, with this turn if it was completed."""
    asked = [*history, Message(role="user", content=line)]
    request = Chat(asked, reasoning_effort=effort)
    try:
        with contextlib.closing(client.stream(request, **parameters)) as pieces:
            timed = print_stream(pieces)
    except KeyboardInterrupt:
        print()
        return history
    except InvalidRequestError as error:
        print(f"seedspec: {error}", file=sys.stderr)
        return history
    print_summary(timed)
    answer = Message(role="assistant", content=timed.reply.text)
    if timed.reply.reasoning_content:
        answer["reasoning_content"] = timed.reply.reasoning_content
    return [*asked, answer]
