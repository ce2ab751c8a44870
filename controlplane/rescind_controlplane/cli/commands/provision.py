"""`rescind provision`, which registers a deployment's tokens and policy, and is safe to repeat."""

import os
from typing import Annotated

import msgspec
import typer
import yaml

from rescind import Client, Conflict, Grant, Invalid, Role, Unavailable, connect
from rescind_controlplane.cli.commands.policy import read_policy
from rescind_controlplane.cli.commands.processes import run_loop
from rescind_controlplane.cli.connecting import ConnectWithin, retrying
from rescind_controlplane.cli.inputs.yaml_files import read_text
from rescind_controlplane.cli.options import Json
from rescind_controlplane.cli.render.output import facts, show
from rescind_fence.model import tokens as model

app = typer.Typer()

_SHORTEST, _LONGEST = 24, 512


class _Grant(msgspec.Struct, forbid_unknown_fields=True):
    """Stricter than `Grant`, where a misspelt or empty field would grant everything."""

    effect: str | msgspec.UnsetType = msgspec.UNSET
    target: str | msgspec.UnsetType = msgspec.UNSET
    remote: bool = False


class _Entry(msgspec.Struct, forbid_unknown_fields=True):
    env: str
    actor: str
    role: Role
    tenant: str | None = None
    grants: tuple[_Grant, ...] = ()
    worker_class: str | None = msgspec.field(default=None, name="class")
    turns: bool = False
    observe_only: bool = False
    grace: Annotated[float, msgspec.Meta(ge=0, le=model.LONGEST_GRACE_SECONDS)] = 0


class _Token(msgspec.Struct):
    actor: str
    id: str
    state: str


class _Report(msgspec.Struct):
    policy: int | None
    tokens: list[_Token]


@app.command(rich_help_panel="Running Rescind")
def provision(
    file: Annotated[str, typer.Argument(help="A YAML list of tokens, each naming the variable it is in.")],
    policy: Annotated[
        str | None, typer.Option(metavar="FILE", help="A policy to put in force first.")
    ] = None,
    name: Annotated[
        str | None,
        typer.Option("--set", metavar="NAME", help="Name this set, and end its tokens that the file omits."),
    ] = None,
    connect_within: ConnectWithin = 0,
    as_json: Json = False,
) -> None:
    """Register tokens from the environment. It is safe to repeat, and a revoked token stays revoked."""
    wanted, rules = _read(file), read_policy(policy) if policy else None
    members = tuple(model.SetMember(token.digest[: model.TOKEN_ID_LENGTH], grace) for token, grace in wanted)
    if whole := None if name is None else model.DeclareTokenSet(name, members):
        whole.check()

    async def attempt() -> _Report:
        async with connect() as client:
            # First, so that no worker is let in before the rules that are meant to bind it.
            applied = None if rules is None else await client.apply_policy(rules, reason="provisioned")
            report = _Report(applied.version if applied else None, [])
            if whole:
                # If this run ends half way, a later one must still know what it registered.
                await _declare(client, msgspec.structs.replace(whole, ahead=True))
            for token, _ in wanted:
                try:
                    found = await client._call(model.DeclareToken(token))
                except Conflict as error:
                    raise Conflict(f"{token.actor}: {error}") from None
                state = "revoked" if found is None else "rotated" if found.ends_at else "registered"
                report.tokens.append(_Token(token.actor, token.digest[: model.TOKEN_ID_LENGTH], state))
            if whole:
                _note(report, await _declare(client, whole))
            return report

    report = run_loop(retrying(attempt, connect_within))
    rows = [("policy", f"version {report.policy}")] if report.policy else []
    rows += [(token.actor, f"{token.id} {token.state}") for token in report.tokens]
    show(report, lambda _: facts(rows), as_json=as_json)


async def _declare(client: Client, request: model.DeclareTokenSet) -> model.SetChanges:
    try:
        return await client._call(request)
    except Invalid as error:
        # The request was checked here, so this is a replica that an upgrade has yet to replace.
        raise Unavailable(f"a control plane of an earlier release answered: {error}") from None


def _note(report: _Report, changes: model.SetChanges) -> None:
    working = {token.id for token in changes.restored if token.ends_at is None}
    for token in report.tokens:
        if token.id in working:
            token.state = "registered"
    report.tokens += (_Token(token.actor, token.id, "withdrawn") for token in changes.withdrawn)


def _read(file: str) -> list[tuple[model.CreateToken, float]]:
    """Read the tokens to register, each with its grace period."""
    entries = _entries(file)
    own, found = os.environ.get("RESCIND_TOKEN", "").strip(), dict[str, model.CreateToken]()
    for entry in entries:
        token = os.environ.get(entry.env, "").strip()
        if not (token.isascii() and _SHORTEST <= len(token) <= _LONGEST):
            raise Invalid(f"{entry.env} must hold {_SHORTEST} to {_LONGEST} random ASCII characters")
        if token == own or token in found:
            raise Invalid(f"{entry.env} holds a token that is someone else's too; each needs its own")
        grants = tuple(msgspec.convert(msgspec.to_builtins(grant), Grant) for grant in entry.grants)
        found[token] = model.CreateToken(
            model.digest(token),
            entry.actor,
            entry.role,
            entry.tenant,
            grants,
            entry.worker_class,
            entry.turns,
            entry.observe_only,
        )
        found[token].check()
    return [(token, entry.grace) for token, entry in zip(found.values(), entries, strict=True)]


def _entries(file: str) -> list[_Entry]:
    source = read_text(file)
    try:
        entries = msgspec.yaml.decode(source, type=list[_Entry])
    except (msgspec.DecodeError, RecursionError) as error:
        hint = "; it has non-breaking spaces" if "\xa0" in source else ""
        raise Invalid(f"{file} is not a list of tokens: {error}{hint}") from None
    _require_single_keys(file, yaml.compose(source, yaml.SafeLoader))
    return entries


def _require_single_keys(file: str, node: yaml.Node | None) -> None:
    """YAML keeps the last, so an entry whose dash was forgotten would take the place of the one above."""
    if isinstance(node, yaml.SequenceNode):
        for item in node.value:
            _require_single_keys(file, item)
    elif isinstance(node, yaml.MappingNode):
        seen = set()
        for key, value in node.value:
            if key.value in seen:
                line = key.start_mark.line + 1
                raise Invalid(f"{file}: line {line}: `{key.value}` is given twice; is a dash missing?")
            seen.add(key.value)
            _require_single_keys(file, value)
