"""The commands that run users' code: a worker, and a gateway."""

import asyncio
import os
import signal
import sys
import threading
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager
from typing import Annotated

import typer

from rescind import Effect, Forbidden, Invalid, Role, Worker, connect
from rescind._shared.fork import reset_signals_in_children
from rescind_controlplane.cli.commands.processes import run_loop
from rescind_controlplane.cli.connecting import ConnectWithin, retrying
from rescind_controlplane.cli.inputs.loading import load
from rescind_controlplane.transports.http.worker_health import Serving, WorkerHealth

app = typer.Typer()

_EXIT_SECONDS = 5

Http = Annotated[str | None, typer.Option(metavar="HOST:PORT", help="Serve health probes and metrics here.")]


@app.command(rich_help_panel="Tasks")
def worker(
    target: Annotated[
        str, typer.Argument(metavar="MODULE:NAME", help="Where the rescind.Worker is, as in shop:worker.")
    ],
    concurrency: Annotated[
        int | None, typer.Option(min=1, help="The most tasks to run at once; overrides the Worker's setting.")
    ] = None,
    stop_window: Annotated[
        float | None,
        typer.Option(help="Seconds that a stopped task has to end; overrides the Worker's setting."),
    ] = None,
    http: Http = None,
    connect_within: ConnectWithin = 0,
) -> None:
    """Run a worker's tasks. SIGTERM or Ctrl-C drains it, and a second one ends it at once."""
    if not isinstance(found := load(target, "worker"), Worker):
        raise Invalid(f"{target.partition(':')[0]} has no rescind.Worker named {target.partition(':')[2]!r}")
    found.concurrency = concurrency or found.concurrency
    if stop_window is not None:
        found._options["stop_window"] = stop_window

    @asynccontextmanager
    async def serving() -> AsyncIterator[Serving]:
        async with found._dispatching() as (client, dispatcher):
            yield Serving(client._session, dispatcher, list(found._functions))

    banner = f"rescind worker is running {', '.join(found._functions) or 'no tasks'}"
    run_loop(_until_stopped(serving, banner, http, connect_within), "rescind-worker")


@app.command(rich_help_panel="Tasks")
def gateway(
    target: Annotated[
        str, typer.Argument(metavar="MODULE:NAME", help="A list of effects, as in shop:effects.")
    ],
    http: Http = None,
    connect_within: ConnectWithin = 0,
) -> None:
    """Perform effects for workers that hold no credentials. SIGTERM or Ctrl-C lets those under way end."""
    found = load(target, "effects")
    effects = [found] if isinstance(found, Effect) else found
    if not (isinstance(effects, list | tuple) and effects and all(isinstance(e, Effect) for e in effects)):
        raise Invalid(f"{target} is not an effect, or a list of effects")

    @asynccontextmanager
    async def serving() -> AsyncIterator[Serving]:
        async with connect(effects=effects) as client:
            if (role := client.principal.role) is not Role.GATEWAY:
                raise Forbidden(f"a gateway needs a token with the role gateway, and this one's is {role}")
            yield Serving(client._session)

    banner = f"rescind gateway is serving {', '.join(each.name for each in effects)}"
    run_loop(_until_stopped(serving, banner, http, connect_within), "rescind-gateway")


async def _until_stopped(
    serving: Callable[[], AbstractAsyncContextManager[Serving]], banner: str, http: str | None, within: float
) -> None:
    loop, signals, health = asyncio.get_running_loop(), (signal.SIGTERM, signal.SIGINT), WorkerHealth()
    async with AsyncExitStack() as stack:
        # Started first and stopped last, so that probes are answered while it connects and drains.
        if http:
            banner += f", with probes at {await stack.enter_async_context(health.served(http))}"
        health.serving = await retrying(lambda: stack.enter_async_context(serving()), within)
        for number in signals:
            loop.add_signal_handler(number, health.stopping.set)
        reset_signals_in_children(*signals)
        print(banner, flush=True)
        await health.stopping.wait()
        for number in signals:
            loop.remove_signal_handler(number)
            signal.signal(number, signal.SIG_DFL)
    # Drained, so whatever still runs was left behind, and must not keep the process alive.
    sys.stdout.flush()
    exit_timer = threading.Timer(_EXIT_SECONDS, os._exit, [0])
    exit_timer.daemon = True
    exit_timer.start()
