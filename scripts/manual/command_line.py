"""The reference for the command line, which Typer writes."""

import re

import typer.cli
import typer.main

from rescind_controlplane.cli import app


def pages() -> dict[str, str]:
    command = typer.main.get_command(app)
    text = typer.cli.get_docs_for_click(obj=command, ctx=typer.Context(command), name="rescind")
    # The page has a title already. In a list of commands, each name becomes a link to its section.
    sections = re.split(r"(?m)^(?=#+ `rescind)", text.replace("# `rescind`", "## `rescind`", 1))
    return {"command-line.md": "".join(map(_link_commands, filter(None, sections)))}


def _link_commands(section: str) -> str:
    before, label, commands = section.partition("**Commands**:")
    prefix = section.split("`")[1].replace(" ", "-")
    return before + label + re.sub(r"(?m)^\* `([\w-]+)`", rf"* [`\1`](#{prefix}-\1)", commands)
