"""The command's entry point."""

import errno
import importlib.metadata
import io
import logging
import os
import signal
import sys
from typing import Annotated

import typer

from seedspec_cli.signals import end_on_signals

_SERVERS = ("serve", "gateway", "draft", "verify")


def _print_version(is_asked: bool) -> None:
    if is_asked:
        print(f"seedspec {importlib.metadata.version('seedspec')}")
        raise typer.Exit


def _options(
    version: Annotated[
        bool, typer.Option("--version", help="Show the version.", callback=_print_version)
    ] = False,
) -> None:
    """A speculative-decoding LLM server: the same seed, the same bits."""


def build_app() -> typer.Typer:
    from seedspec_cli import chat, demo, generate, health, serve, services
    from seedspec_cli.bench.command import bench
    from seedspec_cli.check.command import check
    from seedspec_cli.replay.command import replay
    from seedspec_cli.vllm.command import ServeCommand

    app = typer.Typer(
        callback=_options,
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
    )
    app.command(cls=ServeCommand, options_metavar="[MODEL] [OPTIONS]", rich_help_panel="Servers")(
        serve.serve
    )
    for server in (services.gateway, services.draft, services.verify):
        app.command(rich_help_panel="Servers")(server)
    for client in (generate.generate, chat.chat, bench, check, replay, health.health):
        app.command(rich_help_panel="Clients")(client)
    app.command()(demo.demo)
    return app


def main() -> None:
    if sys.argv[1:] and sys.argv[1] in _SERVERS:  # before the imports, which take seconds
        end_on_signals()
    # gRPC reads this when it is imported. Its own log lines would bury the one that helps.
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    from seedspec.errors import SeedspecError
    from seedspec_cli.parent import Parent

    if isinstance(sys.stdout, io.TextIOWrapper):  # a reply may have what the locale can't encode
        sys.stdout.reconfigure(errors="backslashreplace")
    logging.captureWarnings(True)
    # `serve` has children to wait for, and a folder to remove.
    parent = Parent.attach(signal.SIGINT if sys.argv[1:2] == ["serve"] else signal.SIGKILL)
    try:
        build_app()(prog_name="seedspec", obj=parent, standalone_mode=parent is None)
    except typer.BadParameter as error:  # typer prints it, unless there is a parent to tell
        assert parent
        parent.report(error=error.format_message())
        sys.exit(error.exit_code)
    except SeedspecError as error:
        if parent:
            parent.report(error=str(error))
        else:
            print(f"seedspec: {error}", file=sys.stderr)
        sys.exit(1)
    except OSError as error:
        if error.errno != errno.ENOSPC:
            raise
        print(f"seedspec: cannot write the output: {error.strerror}", file=sys.stderr)
        os._exit(1)  # Python would try to write it again
