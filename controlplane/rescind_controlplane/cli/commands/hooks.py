"""The commands that fence a coding agent call by call."""

from functools import partial
from pathlib import Path
from typing import Annotated

import typer

import rescind
from rescind._hooks import hosts
from rescind._hooks.attached import run_agent
from rescind._processes.front import Front
from rescind_controlplane.cli.commands.execute import Job, launch
from rescind_controlplane.cli.render.output import text
from rescind_fence.errors import Invalid

app = typer.Typer(help="Put each tool call of a coding agent through the gate.", no_args_is_help=True)

_AGENTS = ", ".join(hosts.HOSTS)
Agent = Annotated[str, typer.Argument(metavar="AGENT", help=f"One of: {_AGENTS}.")]
Project = Annotated[Path, typer.Option(metavar="FOLDER", help="The project's folder.")]


@app.command()
def install(agent: Agent, project: Project = Path()) -> None:
    """Set a project up, so that the agent makes no call there unless `rescind hooks exec` started it."""
    host = hosts.named(agent)
    changed = host.install(_folder(project))
    print(f"Added the hooks to {text(changed).plain}." if changed else "The hooks are there already.")
    print(f"Start the agent with: rescind hooks exec --intent ID -- {host.program}")


@app.command()
def uninstall(agent: Agent, project: Project = Path()) -> None:
    """Take Rescind's hooks out of a project, and leave its other settings."""
    changed = hosts.named(agent).uninstall(_folder(project))
    print(f"Removed the hooks from {text(changed).plain}." if changed else "There are no hooks to remove.")


@app.command("exec", context_settings={"allow_interspersed_args": False})
def start(
    command: Annotated[list[str], typer.Argument(metavar="-- COMMAND...", help="What starts the agent.")],
    intent: Annotated[str, typer.Option(metavar="ID", help="The intent that the agent works on.")],
    agent: Annotated[
        str | None, typer.Option(help=f"One of: {_AGENTS}. By default, the command's name says which.")
    ] = None,
    version: Annotated[
        int | None, typer.Option(min=1, help="The version to start under; by default, the latest.")
    ] = None,
    scope: Annotated[str, typer.Option(help="The part of the work that the agent does.")] = Job.scope,
    create: Annotated[
        str | None,
        typer.Option(
            metavar="OBJECTIVE", help="Create the intent if there is none. A worker's token cannot."
        ),
    ] = None,
    lease: Annotated[float, typer.Option(help="Seconds of outage that the agent survives.")] = Job.lease,
    stop_window: Annotated[
        float, typer.Option(help="Seconds between SIGTERM and SIGKILL.")
    ] = Job.stop_window,
) -> None:
    """As `rescind exec`, and fence each tool call too. The agent outlasts a pause or a new objective."""
    job = Job(intent, command, version, scope, create, lease=lease, stop_window=stop_window)
    launch(job, partial(_run, agent))


async def _run(
    agent: str | None, client: rescind.Client, job: Job, version: int, env: dict[str, str], front: Front
) -> None:
    host = hosts.named(agent) if agent else hosts.of_program(job.command[0])
    await run_agent(client, job.intent, version, job.scope, host, job.command, env, front)


def _folder(project: Path) -> Path:
    if not project.is_dir():
        raise Invalid(f"{str(project)!r} is not a folder")
    return project
