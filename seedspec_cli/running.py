"""What every server command does: its log, its ports, its traces and its signals."""

import asyncio
import contextlib
import gc
import logging
import os
import signal
from collections.abc import Callable, Coroutine

import uvloop

from seedspec.transport.drain import Drain
from seedspec.transport.rpc import bind
from seedspec_cli.logs import start_logging
from seedspec_cli.options import LogStyle
from seedspec_cli.parent import Parent
from seedspec_cli.signals import STOP_SIGNALS, limit_time_to_exit

logger = logging.getLogger(__name__)


def set_up(name: str, log_format: LogStyle, host: str, *ports: int) -> None:
    """Starts logging, and finds a port in use before a model has been loaded in vain."""
    start_logging(name, as_json=log_format is LogStyle.json)
    # PyTorch reads this on import. Its idle threads would otherwise spin, on the cores where this
    # worker and the other one hash and pack their weights.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    with contextlib.ExitStack() as bound:
        for port in ports:
            bound.enter_context(bind(host, port))


def run(
    service: Callable[[Callable[..., None]], Coroutine[None, None, None]],
    drain: Drain,
    parent: Parent | None,
    gpu_share: float = 0.0,
) -> None:
    """Runs a service. SIGTERM drains it, and SIGINT, or a second SIGTERM, ends it at once."""

    def on_ready(address: str, url: str = "") -> None:
        logger.info("listening on %s", f"{address} (gRPC) and {url}" if url else address)
        if parent:
            parent.report(address=address, url=url, gpu_share=gpu_share)

    async def main() -> None:
        task, loop = asyncio.create_task(service(on_ready)), asyncio.get_running_loop()
        is_draining = is_cancelled = False

        def on_signal(number: int, _: object) -> None:
            nonlocal is_draining, is_cancelled
            if is_cancelled or loop.is_closed():
                return
            # systemd signals a launcher's children too, and the launcher does again.
            if number == signal.SIGTERM and (parent or not is_draining):
                is_draining = True
                loop.call_soon_threadsafe(drain.requested.set)
            else:
                is_cancelled = True  # a second cancellation would cut its clean-up short
                loop.call_soon_threadsafe(task.cancel)
                limit_time_to_exit()

        # The loop's own handlers would go when it closes, and a late signal print a traceback.
        for number in STOP_SIGNALS:
            signal.signal(number, on_signal)
        with contextlib.suppress(asyncio.CancelledError):
            await task

    # A full collection would walk all that torch imports, and stall every stream meanwhile.
    gc.freeze()
    try:
        uvloop.run(main())
    finally:
        limit_time_to_exit()
