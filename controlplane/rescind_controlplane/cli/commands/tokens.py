"""Commands that manage tokens."""

import json
from typing import Annotated

import typer

from rescind import Grant, Invalid, Page, Role
from rescind.blocking import connect
from rescind_controlplane.cli.options import Cursor, Json
from rescind_controlplane.cli.render import intents
from rescind_controlplane.cli.render.output import show
from rescind_controlplane.transports.nats import permissions
from rescind_fence import limits
from rescind_fence.model.tokens import GRACE_SECONDS

app = typer.Typer(help="Make, list, rotate and revoke tokens.", no_args_is_help=True)

Id = Annotated[str, typer.Argument(help="The token's id, from `rescind token list`.")]
Tenant = Annotated[str | None, typer.Option(help="Another tenant than your own; needs the root token.")]


@app.command()
def create(
    actor: Annotated[str, typer.Argument(help="The name that the history will show.")],
    role: Annotated[Role, typer.Option(help="The role, which decides what the token may do.")],
    effect: Annotated[
        list[str] | None, typer.Option(help="Grant a worker this effect; may be repeated.")
    ] = None,
    target: Annotated[list[str] | None, typer.Option(help="Limit grants to this target; repeatable.")] = None,
    all_effects: Annotated[bool, typer.Option("--all-effects", help="Grant a worker every effect.")] = False,
    remote: Annotated[bool, typer.Option("--remote", help="Allow the effects only via a gateway.")] = False,
    worker_class: Annotated[
        str | None, typer.Option("--class", help="The worker class by which a policy can refer to it.")
    ] = None,
    turns: Annotated[
        bool, typer.Option("--turns", help="Let a worker start and stop a chat's turns.")
    ] = False,
    observe_only: Annotated[
        bool, typer.Option("--observe-only", help="Let it make work that is recorded and not fenced.")
    ] = False,
    tenant: Tenant = None,
    as_json: Json = False,
) -> None:
    """Make a token and print it. It cannot be shown again."""
    if (effect and all_effects) or (target and not (effect or all_effects)):
        raise Invalid("say which effects to grant with either --effect or --all-effects")
    if remote and not (effect or all_effects):
        raise Invalid("--remote is about the effects that are granted, and none are")
    effects: list[str | None] = [None] if all_effects else [*(effect or ())]
    targets: list[str | None] = [*target] if target else [None]
    with connect() as client:
        token, principal = client.create_token(
            actor,
            role,
            grants=[Grant(name, where, remote) for name in effects for where in targets],
            worker_class=worker_class,
            turns=turns,
            observe_only=observe_only,
            tenant=tenant,
        )
    show({"token": token, "principal": principal}, lambda _: token, as_json=as_json)


@app.command("list")
def list_tokens(tenant: Tenant = None, cursor: Cursor = None, as_json: Json = False) -> None:
    """List a tenant's tokens by id."""
    with connect() as client:
        show(client.list_tokens(tenant=tenant, cursor=cursor), intents.principals, as_json=as_json)


@app.command()
def rotate(
    id: Id,
    grace: Annotated[float, typer.Option(help="Seconds that the old token still works.")] = GRACE_SECONDS,
    as_json: Json = False,
) -> None:
    """Print a new token for the same actor, role and grants, and set the old one to end."""
    with connect() as client:
        token, principal = client.rotate_token(id, grace=grace)
    show({"token": token, "principal": principal}, lambda _: token, as_json=as_json)


@app.command()
def revoke(id: Id, as_json: Json = False) -> None:
    """Revoke a token. Every replica stops taking it within a second."""
    with connect() as client:
        show(client.revoke_token(id), lambda revoked: intents.principals(Page([revoked])), as_json=as_json)


@app.command("permissions")
def nats_permissions(
    user: Annotated[
        str | None,
        typer.Option(help="The NATS user: the one in the client's URL, else its JWT's name or NKey."),
    ] = None,
    tenant: Annotated[
        list[str] | None, typer.Option(help="A tenant whose events it gets; repeatable.")
    ] = None,
    all_tenants: Annotated[bool, typer.Option("--all-tenants", help="It gets all tenants' events.")] = False,
    control_plane: Annotated[
        bool,
        typer.Option("--control-plane", help="Print those of the user that `rescind serve` connects as."),
    ] = False,
    as_json: Json = False,
) -> None:
    """Print a NATS user's `permissions`, for the NATS server's configuration. Needs no connection."""
    if control_plane and not (user or tenant or all_tenants):
        block = permissions.CONTROL_PLANE
    elif user is not None and not control_plane and bool(tenant) != all_tenants:
        limits.name("user", user)
        for name in tenant or ():
            limits.name("tenant", name)
        block = permissions.of_client(user, tenant or None)
    else:
        raise Invalid("give --user with either --tenant or --all-tenants, or else --control-plane alone")
    print(json.dumps(block, indent=None if as_json else 2))
