"""The command that fences an MCP server."""

import asyncio
import os
import re
from typing import Annotated

import typer

from rescind import Invalid
from rescind._mcp.settings import Settings
from rescind_controlplane.telemetry import export, logs
from rescind_fence.model.operations import DEFAULT_TARGET

app = typer.Typer()


def _repeated(flag: str, metavar: str, help: str) -> object:
    return typer.Option(flag, metavar=metavar, help=f"{help} May be repeated.")


@app.command(rich_help_panel="Tasks")
def mcp(
    server: Annotated[
        list[str], typer.Argument(metavar="-- COMMAND... | URL", help="The MCP server to start or to call.")
    ],
    intent: Annotated[str, typer.Option(metavar="ID", help="The intent that the agent works on.")],
    version: Annotated[int, typer.Option(min=1, help="The intent version that the agent was given.")] = 1,
    scope: Annotated[str, typer.Option(help="The part of the work that the agent does.")] = "",
    agent: Annotated[
        str | None,
        typer.Option(
            metavar="NAME", help="A name under which an agent's proxies share its acknowledgements."
        ),
    ] = None,
    listen: Annotated[
        str | None,
        typer.Option(metavar="[HOST:]PORT", help="Serve HTTP, on loopback unless a host is named."),
    ] = None,
    listen_token: Annotated[
        str | None,
        typer.Option(
            metavar="VARIABLE", help="The variable with the bearer token for callers. Needed beyond loopback."
        ),
    ] = None,
    allow_host: Annotated[
        list[str] | None, _repeated("--allow-host", "NAME", "A host name that callers reach the proxy by.")
    ] = None,
    read_only: Annotated[
        list[str] | None, _repeated("--read-only", "TOOL", "A tool that changes nothing.")
    ] = None,
    trust_annotations: Annotated[
        bool,
        typer.Option(
            "--trust-annotations", help="Treat tools that the server marks readOnlyHint as read-only."
        ),
    ] = False,
    key: Annotated[
        list[str] | None,
        _repeated("--key", "TOOL=ARG[,ARG]", "The arguments that identify a tool's operation."),
    ] = None,
    harmless_errors: Annotated[
        list[str] | None,
        _repeated("--harmless-errors", "TOOL", "A tool whose errors mean that nothing changed."),
    ] = None,
    header: Annotated[
        list[str] | None,
        _repeated("--header", "NAME=VARIABLE", "An HTTP header, and the variable with its value."),
    ] = None,
    target: Annotated[str, typer.Option(help="The target name to record for every write.")] = DEFAULT_TARGET,
    timeout: Annotated[float | None, typer.Option(help="Seconds until a write's result is unknown.")] = None,
    wait: Annotated[float, typer.Option(help="Seconds to wait for an approval or for earlier work.")] = 30,
    lease: Annotated[float, typer.Option(help="Seconds of outage that a run survives.")] = 30,
) -> None:
    """Stand between an agent and an MCP server, and put the server's tools through the gate."""
    settings = Settings(
        intent=intent,
        version=version,
        scope=scope,
        agent=agent,
        read_only=frozenset(read_only or ()),
        trust_annotations=trust_annotations,
        keys={tool: names.split(",") for tool, names in _pairs("--key", key, "pay=order").items()},
        harmless_errors=frozenset(harmless_errors or ()),
        target=target,
        timeout=timeout,
        wait=wait,
    )
    named = _pairs("--header", header, "Authorization=API_AUTH")
    headers = {name: _header(name, variable) for name, variable in named.items()}
    address = None if listen is None else _address(listen)
    if address is None and (listen_token is not None or allow_host):
        raise Invalid("--listen-token and --allow-host are for a proxy that has --listen")
    if wrong := [name for name in allow_host or () if not re.fullmatch(r"[\w.-]+|\[[0-9a-fA-F:.]+\]", name)]:
        raise Invalid(f"--allow-host takes a name with no scheme or port, not {wrong[0]!r}")
    token = None if listen_token is None else _token(listen_token)
    # Every one of ours: beside the token, they can hold the root token and Redis's password.
    env = {k: v for k, v in os.environ.items() if not k.startswith("RESCIND_") and k != listen_token}
    try:
        from rescind._mcp.access import Listen
        from rescind._mcp.connection import Address
        from rescind._mcp.serving import serve
    except ImportError as error:
        raise Invalid(f"`rescind mcp` needs the mcp extra: pip install '.[mcp]' ({error})") from None
    logs.configure()
    with export.traces("rescind-mcp"):
        where = Listen(*address, token, allow_host or ()) if address else None
        asyncio.run(serve(settings, Address(server, headers, env), listen=where, lease=lease))


def _pairs(option: str, given: list[str] | None, example: str) -> dict[str, str]:
    pairs: dict[str, str] = {}
    for name, _, value in (item.partition("=") for item in given or ()):
        if not name or not all(value.split(",")):
            raise Invalid(f"{option} must look like {example}")
        if pairs.setdefault(name, value) != value:
            raise Invalid(f"{option} is given twice for {name!r}")
    return pairs


def _header(name: str, variable: str) -> str:
    """Read a header's value from the environment, since other users can see a command line."""
    if variable.startswith("RESCIND_"):
        raise Invalid(f"{variable} is Rescind's own, and is never sent to a server")
    value = os.environ.get(variable, "").strip()
    if not (value and value.isascii() and value.isprintable()):
        raise Invalid(f"--header {name} must name an environment variable that holds one line of ASCII")
    return value


def _token(variable: str) -> str:
    if variable in ("RESCIND_TOKEN", "RESCIND_ROOT_TOKEN", "RESCIND_PREVIOUS_ROOT_TOKEN"):
        raise Invalid(f"{variable} is Rescind's own, and callers must not have it: use another variable")
    if not re.fullmatch(r"[!-~]{16,}", value := os.environ.get(variable, "").strip()):
        raise Invalid(
            "--listen-token must name an environment variable that holds at least 16 characters of ASCII, "
            "with no spaces"
        )
    return value


def _address(listen: str) -> tuple[str, int]:
    host, _, port = listen.rpartition(":")
    if not re.fullmatch(r"[0-9]{1,5}", port) or int(port) > 65535:
        raise Invalid(f"--listen must look like 8000 or 127.0.0.1:8000, not {listen!r}")
    return host.strip("[]") or "127.0.0.1", int(port)
