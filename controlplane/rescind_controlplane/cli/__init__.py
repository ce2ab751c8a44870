"""The `rescind` command. It goes through the SDK, so it can do nothing that a program cannot."""

import errno
import io
import os
import sys
from importlib import metadata
from typing import Annotated

import typer

from rescind_controlplane.cli.commands import (
    bulk,
    chaos,
    conversations,
    doctor,
    execute,
    forensics,
    groups,
    hooks,
    inbox,
    incidents,
    intents,
    mcp,
    operations,
    policy,
    processes,
    progress,
    provision,
    recovery,
    smoke,
    steering,
    tasks,
    tokens,
    undo,
    webhooks,
    worker,
)
from rescind_controlplane.cli.render.output import fail
from rescind_fence.errors import RescindError

app = typer.Typer(
    help="Stop or redirect a running agent, and get a true receipt of what it had already done.",
    epilog="Connects to RESCIND_URL with RESCIND_TOKEN, or else to the stack that `rescind dev` is running.",
    no_args_is_help=True,
    add_completion=False,
    # Rich tracebacks show local variables, and those include tokens.
    pretty_exceptions_enable=False,
)
for commands in (
    processes,
    intents,
    operations,
    conversations,
    steering,
    progress,
    inbox,
    worker,
    tasks,
    execute,
    mcp,
    bulk,
    undo,
    incidents,
    forensics,
    recovery,
    chaos,
    doctor,
    provision,
    smoke,
):
    app.add_typer(commands.app)
app.add_typer(policy.app, name="policy", rich_help_panel="Deciding")
app.add_typer(webhooks.app, name="webhook", rich_help_panel="Deciding")
app.add_typer(groups.app, name="group", rich_help_panel="Many at once")
app.add_typer(hooks.app, name="hooks", rich_help_panel="Tasks")
app.add_typer(tokens.app, name="token", rich_help_panel="Running Rescind")


def _show_version(asked: bool) -> None:
    if asked:
        print(f"rescind {metadata.version('rescind')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Print the version.")
    ] = False,
) -> None:
    pass


def main() -> None:
    # A name that this terminal cannot show must not crash a command that has already acted.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="rescind")
    except RescindError as error:
        sys.exit(fail(error, as_json="--json" in sys.argv[1:]))
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        # Python would try again at exit to write what is left.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        cut = RescindError(f"{error.strerror}, so what was being written is incomplete")
        sys.exit(fail(cut, as_json="--json" in sys.argv[1:]))
