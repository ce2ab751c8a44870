"""The command that runs a worker."""

import asyncio
import importlib
import os
import signal
import sys
import threading
from typing import Annotated

import typer

from rescind import Invalid, Worker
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
    found = _load(target)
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


def _load(target: str) -> Worker:
    module, _, name = target.partition(":")
    if not (
        name.isidentifier() and all(part.isidentifier() for part in module.split("."))
    ) or module.endswith(".py"):
        raise Invalid(f"name the worker as module:name, as in shop:worker for shop.py, not {target!r}")
    sys.path.insert(0, os.getcwd())
    try:
        loaded = importlib.import_module(module)
    except ModuleNotFoundError as error:
        # One that the module itself fails to import deserves its traceback.
        if not f"{module}.".startswith(f"{error.name}."):
            raise
        raise Invalid(f"there is no module {module!r} in this folder or on the path") from None
    if not isinstance(found := getattr(loaded, name, None), Worker):
        raise Invalid(f"{module} has no rescind.Worker named {name!r}")
    return found
