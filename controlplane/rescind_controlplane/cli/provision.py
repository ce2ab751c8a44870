"""Registering tokens that were made elsewhere, and a policy, as often as a deployment likes."""

import os
from typing import Annotated

import msgspec
import typer

from rescind import Conflict, Grant, Invalid, Role, connect
from rescind_controlplane.cli.options import Json, read_file
from rescind_controlplane.cli.output import facts, show
from rescind_controlplane.cli.patience import ConnectWithin, patiently
from rescind_controlplane.cli.policy import read_policy
from rescind_controlplane.cli.processes import run_loop
from rescind_fence.tokens.model import TOKEN_ID_LENGTH, CreateToken, DeclareToken, digest

app = typer.Typer()

_SHORTEST, _LONGEST = 24, 512


class _Grant(msgspec.Struct, forbid_unknown_fields=True):
    """Stricter than `Grant`, where a misspelt field would grant everything."""

    effect: str | None = None
    target: str | None = None
    remote: bool = False


class _Entry(msgspec.Struct, forbid_unknown_fields=True):
    env: str
    actor: str
    role: Role
    tenant: str | None = None
    grants: tuple[_Grant, ...] = ()
    worker_class: str | None = msgspec.field(default=None, name="class")


class _Token(msgspec.Struct):
    actor: str
    id: str
    state: str


class _Report(msgspec.Struct):
    policy: int | None
    tokens: list[_Token]


@app.command(rich_help_panel="Running Rescind")
def provision(
    file: Annotated[str, typer.Argument(help="A YAML list of tokens, each naming its variable.")],
    policy: Annotated[
        str | None, typer.Option(metavar="FILE", help="A policy to put in force first.")
    ] = None,
    connect_within: ConnectWithin = 0,
    as_json: Json = False,
) -> None:
    """Register tokens from the environment. It is safe to repeat, and a revoked token stays revoked."""
    wanted, rules = _read(file), read_policy(policy) if policy else None

    async def attempt() -> _Report:
        async with connect() as client:
            # First, so that no worker is let in before the rules that are meant to bind it.
            applied = None if rules is None else await client.apply_policy(rules, reason="provisioned")
            report = _Report(applied.version if applied else None, [])
            for token in wanted:
                try:
                    found = await client._call(DeclareToken(token))
                except Conflict as error:
                    raise Conflict(f"{token.actor}: {error}") from None
                state = "revoked" if found is None else "rotated" if found.ends_at else "registered"
                report.tokens.append(_Token(token.actor, token.digest[:TOKEN_ID_LENGTH], state))
            return report

    report = run_loop(patiently(attempt, connect_within))
    rows = [("policy", f"version {report.policy}")] if report.policy else []
    rows += [(token.actor, f"{token.id} {token.state}") for token in report.tokens]
    show(report, lambda _: facts(rows), as_json=as_json)


def _read(file: str) -> list[CreateToken]:
    try:
        entries = msgspec.yaml.decode(read_file(file), type=list[_Entry])
    except (msgspec.DecodeError, RecursionError) as error:
        raise Invalid(f"{file} is not a list of tokens: {error}") from None
    own, found = os.environ.get("RESCIND_TOKEN", "").strip(), dict[str, CreateToken]()
    for entry in entries:
        token = os.environ.get(entry.env, "").strip()
        if not (token.isascii() and _SHORTEST <= len(token) <= _LONGEST):
            raise Invalid(f"{entry.env} must hold {_SHORTEST} to {_LONGEST} random ASCII characters")
        if token == own or token in found:
            raise Invalid(f"{entry.env} holds a token that is someone else's too; each needs its own")
        grants = tuple(Grant(grant.effect, grant.target, grant.remote) for grant in entry.grants)
        found[token] = CreateToken(
            digest(token), entry.actor, entry.role, entry.tenant, grants, entry.worker_class
        )
        found[token].check()
    return list(found.values())
