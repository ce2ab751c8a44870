"""The command that runs any other command under an intent."""

import contextlib
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Annotated, NoReturn

import typer
from rich.console import Console

import rescind
from rescind._processes.front import FAILED, Front, split
from rescind._run import subprocesses
from rescind_controlplane.cli.render import intents
from rescind_controlplane.cli.render.output import text
from rescind_fence.errors import Conflict, Forbidden, Invalid, NotFound, RescindError

app = typer.Typer()

# As `timeout` uses it: the wrapper ended the command.
STOPPED = 124
_RECEIPT_WAIT_SECONDS = 2.0


@dataclass(frozen=True)
class Additions:
    """For the command: more environment variables, and arguments that go straight after its name."""

    env: Mapping[str, str] = field(default_factory=dict)
    arguments: Sequence[str] = ()


# Something that runs beside the command, inside the run. It is entered before the command starts, and left
# once all its processes have ended. After a stop it is left under cancellation, so shield its clean-up.
Beside = Callable[[rescind.Client, rescind.Run], AbstractAsyncContextManager[Additions]]


@dataclass(frozen=True)
class Job:
    intent: str
    command: Sequence[str]
    version: int | None = None
    scope: str = ""
    # The objective with which to create the intent, if there is none.
    create: str | None = None
    pass_token: bool = False
    lease: float = 30
    stop_window: float = 10


@app.command("exec", rich_help_panel="Tasks", context_settings={"allow_interspersed_args": False})
def execute(
    command: Annotated[list[str], typer.Argument(metavar="-- COMMAND...", help="The command to run.")],
    intent: Annotated[str, typer.Option(metavar="ID", help="The intent that the command works on.")],
    version: Annotated[
        int | None, typer.Option(min=1, help="The version to run under; by default, the latest.")
    ] = None,
    scope: Annotated[str, typer.Option(help="The part of the work that the command does.")] = Job.scope,
    create: Annotated[
        str | None,
        typer.Option(
            metavar="OBJECTIVE", help="Create the intent if there is none. A worker's token cannot."
        ),
    ] = None,
    pass_token: Annotated[
        bool, typer.Option("--pass-token", help="Leave Rescind's URL and token in the command's environment.")
    ] = False,
    lease: Annotated[float, typer.Option(help="Seconds of outage that the command survives.")] = Job.lease,
    stop_window: Annotated[
        float, typer.Option(help="Seconds between SIGTERM and SIGKILL.")
    ] = Job.stop_window,
) -> None:
    """Run a command under an intent. A stop ends it, and every process that it started."""
    launch(Job(intent, command, version, scope, create, pass_token, lease, stop_window))


def launch(job: Job, beside: Beside | None = None) -> NoReturn:
    """Do all that `rescind exec` does, and exit. This forks, so call it before any thread or loop starts."""
    split(partial(_hold, job, beside))


async def run_command(
    run: rescind.Run,
    command: Sequence[str],
    env: Mapping[str, str],
    front: Front,
    *,
    pass_token: bool = False,
) -> None:
    """Run a command with `env` added to its environment, until it and all that it started have ended."""
    named = {"RESCIND_INTENT": run.intent.id, "RESCIND_INTENT_VERSION": str(run.version)}
    variables = {**_environment(pass_token), **named, **env}
    await subprocesses.supervise_attached(command, variables, front, run._state, run.scope)


async def _hold(job: Job, beside: Beside | None, front: Front) -> None:
    status, message = FAILED, ""
    try:
        if not job.command or not job.command[0]:
            raise Invalid("the command is empty")
        async with rescind.connect(lease=job.lease, stop_window=job.stop_window) as client:
            try:
                await _run(client, job, beside, front)
            except (rescind.Revoked, rescind.Refused) as stop:
                status, message = STOPPED, await _account(client, stop, front)
    except (RescindError, OSError) as error:
        message = f"rescind: {getattr(error, 'code', 'error')}: {text(error).plain}\n"
    front.finish(status if front.status is None else front.status, message)


async def _run(client: rescind.Client, job: Job, beside: Beside | None, front: Front) -> None:
    latest = await _latest(client, job)
    async with (
        client.run(job.intent, version=job.version or latest.version, scope=job.scope) as run,
        beside(client, run) if beside else contextlib.nullcontext(Additions()) as more,
    ):
        command = [job.command[0], *more.arguments, *job.command[1:]]
        await run_command(run, command, more.env, front, pass_token=job.pass_token)


async def _latest(client: rescind.Client, job: Job) -> rescind.Intent:
    try:
        return await client.get(job.intent)
    except NotFound as error:
        if job.create is None:
            raise NotFound(f"{error}. Create it first, or pass --create OBJECTIVE") from None
    try:
        return await client.create(job.create, id=job.intent)
    except Conflict:
        # Another `exec` was quicker.
        return await client.get(job.intent)
    except Forbidden as error:
        raise Forbidden(
            f"there is no intent {job.intent!r}, and this token may not create one ({error}). "
            "Have an owner run `rescind create OBJECTIVE --id ID` first"
        ) from None


async def _account(client: rescind.Client, stop: rescind.Revoked | rescind.Refused, front: Front) -> str:
    """What to print after a stop: what became of the command, why, and the receipt."""
    if not front.started:
        return f"rescind: the command was not started: {text(stop).plain}\n"
    what = "was stopped" if front.status is None else "had exited when its run was stopped"
    said = f"rescind: the command {what}: {text(stop).plain}\n"
    if not isinstance(stop, rescind.Revoked) or stop.cause is None:
        return said + "What it did outside the gate is not known.\n"
    try:
        receipt = await client.receipt(
            stop.intent, epoch=stop.cause.epoch or None, wait=_RECEIPT_WAIT_SECONDS
        )
    except RescindError as error:
        return said + f"What it did is not known, and the receipt cannot be read yet: {text(error).plain}\n"
    console = Console(
        stderr=True, markup=False, emoji=False, highlight=False, width=None if os.isatty(2) else 400
    )
    with console.capture() as captured:
        console.print(intents.receipt(receipt))
    return said + "".join(f"{line.rstrip()}\n" for line in captured.get().splitlines())


def _environment(pass_token: bool) -> dict[str, str]:
    variables = dict(os.environ)
    # Under the C locale, Python sets LC_CTYPE for itself as it starts.
    with contextlib.suppress(OSError):
        given = os.fsdecode(Path("/proc/self/environ").read_bytes()).split("\0")
        variables.pop("LC_CTYPE", None)
        variables.update(entry.partition("=")[::2] for entry in given if entry.startswith("LC_CTYPE="))
    if pass_token:
        return variables
    # URLs hold passwords too. The token is left empty, or an SDK would fall back to the local admin's.
    kept = {name: value for name, value in variables.items() if not name.startswith("RESCIND_")}
    return kept | {"RESCIND_TOKEN": ""}
