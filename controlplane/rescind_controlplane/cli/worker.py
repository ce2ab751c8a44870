"""The command that runs a worker."""

import asyncio
import os
import signal
import sys
import threading
from typing import Annotated

import typer

from rescind import Invalid, Worker
from rescind_controlplane.cli.loading import load
from rescind_controlplane.cli.processes import run_loop

app = typer.Typer()

_EXIT_SECONDS = 5


@app.command(rich_help_panel="Tasks")
def worker(
    target: Annotated[
        str, typer.Argument(metavar="MODULE:NAME", help="Where the rescind.Worker is, as in shop:worker.")
    ],
    concurrency: Annotated[int | None, typer.Option(min=1, help="In place of the worker's own.")] = None,
) -> None:
    """Run a worker's tasks. SIGTERM or Ctrl-C drains it, and a second one ends it at once."""
    if not isinstance(found := load(target, "worker"), Worker):
        raise Invalid(f"{target.partition(':')[0]} has no rescind.Worker named {target.partition(':')[2]!r}")
    found.concurrency = concurrency or found.concurrency

    async def serve() -> None:
        loop, stop, signals = asyncio.get_running_loop(), asyncio.Event(), (signal.SIGTERM, signal.SIGINT)
        async with found.serve():
            for number in signals:
                loop.add_signal_handler(number, stop.set)
            print(f"rescind worker is running {', '.join(found._functions) or 'no tasks'}", flush=True)
            await stop.wait()
            for number in signals:
                loop.remove_signal_handler(number)
                signal.signal(number, signal.SIG_DFL)
        # Drained, so whatever still runs was left behind, and must not keep the process alive.
        sys.stdout.flush()
        impatient = threading.Timer(_EXIT_SECONDS, os._exit, [0])
        impatient.daemon = True
        impatient.start()

    run_loop(serve())
