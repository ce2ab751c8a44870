"""The command that runs any other command under an intent."""

import contextlib
import os
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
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
    launch(Job(intent, command, version, scope, create, pass_token, lease, stop_window), _run)


# Runs the job's command under a version and with an environment, until all of its processes have ended.
Work = Callable[[rescind.Client, Job, int, dict[str, str], Front], Awaitable[None]]


def launch(job: Job, work: Work) -> NoReturn:
    """Do a job, report a stop, and exit. This forks, so call it before any thread or loop starts."""
    split(partial(_hold, job, work))


async def _hold(job: Job, work: Work, front: Front) -> None:
    status, message = FAILED, ""
    try:
        if not job.command or not job.command[0]:
            raise Invalid("the command is empty")
        async with rescind.connect(lease=job.lease, stop_window=job.stop_window) as client:
            latest = await _latest(client, job)
            try:
                await work(client, job, job.version or latest.version, _environment(job.pass_token), front)
            except (rescind.Revoked, rescind.Refused) as stop:
                status, message = STOPPED, await _account(client, stop, front)
    except (RescindError, OSError) as error:
        message = f"rescind: {getattr(error, 'code', 'error')}: {text(error).plain}\n"
    front.finish(status if front.status is None else front.status, message)


async def _run(client: rescind.Client, job: Job, version: int, env: dict[str, str], front: Front) -> None:
    async with client.run(job.intent, version=version, scope=job.scope) as run:
        named = {"RESCIND_INTENT": run.intent.id, "RESCIND_INTENT_VERSION": str(run.version)}
        await subprocesses.supervise_attached(job.command, env | named, front, run._state, run.scope)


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
