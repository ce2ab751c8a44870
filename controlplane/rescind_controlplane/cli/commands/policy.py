"""Commands that check, apply and show a tenant's policy."""

import sys
from typing import Annotated

import typer
from rich.console import Group

from rescind import Invalid, NotFound
from rescind.blocking import connect
from rescind_controlplane.cli.inputs.yaml_files import read_text
from rescind_controlplane.cli.options import Json, MaybeExpected, Reason, parse_time
from rescind_controlplane.cli.render import inbox
from rescind_controlplane.cli.render.output import show, text
from rescind_fence.model.policy import ApplyPolicy

app = typer.Typer(help="Check, apply and show the policy.", no_args_is_help=True)

File = Annotated[str, typer.Argument(help="The policy, as a YAML file; - is standard input.")]


@app.command()
def check(
    file: File,
    since: Annotated[
        str | None,
        typer.Option(help="Also test it on past operations, back to a time or an age such as 24h."),
    ] = None,
    as_json: Json = False,
) -> None:
    """Check a policy file. Without --since it needs no control plane."""
    source, start = read_policy(file), parse_time("--since", since, -1)
    if start is None:
        return show({"sound": True}, lambda _: text("The policy is sound."), as_json=as_json)
    with connect() as client:
        return show(client.check_policy(source, since=start), inbox.rehearsal, as_json=as_json)


@app.command()
def apply(
    file: File, expected_version: MaybeExpected = None, reason: Reason = "", as_json: Json = False
) -> None:
    """Put a policy in force. If the file is bad, the old one stays."""
    source = read_policy(file)
    with connect() as client:
        made = client.apply_policy(source, reason=reason, expected_version=expected_version)
    exempt = ""
    if made.floor < made.version:
        exempt = f" Existing versions of intents stay under {made.floor or 'no policy'} or later."
    show(made, lambda _: text(f"Policy {made.version} is in force.{exempt}"), as_json=as_json)


@app.command()
def get(
    version: Annotated[int | None, typer.Option(help="Print this version, not the one in force.")] = None,
    as_json: Json = False,
) -> None:
    """Print the policy as it was applied."""
    with connect() as client:
        if (found := client.policy(version)) is None:
            raise NotFound("there is no policy, so everything up to consequential is allowed")
    if as_json or sys.stdout.isatty():
        show(found, lambda _: Group(*map(text, found.text.splitlines())), as_json=as_json)
    else:
        # Byte for byte, so that applying it again changes nothing.
        sys.stdout.buffer.write(found.text.encode())


def read_policy(file: str) -> str:
    from rescind_fence.policy.file import parse

    source = read_text(file)
    try:
        ApplyPolicy(source).check()
        parse(source)
    except Invalid as error:
        raise Invalid(f"{file}: {error}") from None
    return source
