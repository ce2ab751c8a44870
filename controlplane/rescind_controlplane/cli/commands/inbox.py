"""Commands for the inbox: the approvals, questions and proposals that wait for a person."""

import sys
from datetime import UTC, datetime
from functools import partial
from typing import Annotated

import typer

from rescind import Approval, Conflict, InboxRequest, Page, RequestState
from rescind.blocking import Client, connect
from rescind_controlplane.cli.options import Cursor, Id, Json, Limit, Reason, fetch_pages, parse_time
from rescind_controlplane.cli.render import inbox as inbox_views
from rescind_controlplane.cli.render import needs as need_views
from rescind_controlplane.cli.render.output import show
from rescind_fence.model import late_decisions
from rescind_fence.model.intent_reads import ListedIntent, NeedKind

app = typer.Typer()
command = app.command(rich_help_panel="Deciding")

_NOT_REQUESTS = NeedKind.FAILED_UNDO, NeedKind.DOUBT, NeedKind.BLOCKED
_OTHERS = 5

Request = Annotated[str, typer.Argument(metavar="REQUEST", help="The request's id, from `rescind inbox`.")]


@command
def inbox(
    id: Annotated[str | None, typer.Argument(metavar="[ID]", help="Only this intent's requests.")] = None,
    every: Annotated[bool, typer.Option("--all", help="With ID, list closed requests too.")] = False,
    limit: Limit = 50,
    cursor: Cursor = None,
    as_json: Json = False,
) -> None:
    """List the approvals, questions and proposals that are open, and whatever else needs a person."""
    states = list(RequestState) if every else [RequestState.OPEN]
    with connect() as client:
        found = fetch_pages(partial(client.inbox, id, states=states), limit, cursor)
        others = [] if as_json or cursor else [_others(client, id, kind) for kind in _NOT_REQUESTS]
    show(found, lambda page: need_views.inbox(page, others, continued=bool(cursor)), as_json=as_json)


def _others(client: Client, id: str | None, kind: NeedKind) -> Page[ListedIntent]:
    listing = partial(client.list, need=kind, text=id)
    if id is None:
        return fetch_pages(listing, _OTHERS, None)
    # The text finds other intents too.
    return Page([intent for intent in fetch_pages(listing, sys.maxsize, None) if intent.id == id])


@command
def request(id: Id, request: Request, as_json: Json = False) -> None:
    """Show an approval, a question or a proposal in full."""
    with connect() as client:
        show(client.request(id, request), inbox_views.request, as_json=as_json)


@command
def approve(
    id: Id,
    request: Request,
    valid_for: Annotated[
        str | None, typer.Option(help="How long it lasts, such as 10m, within policy.")
    ] = None,
    reason: Reason = "",
    as_json: Json = False,
) -> None:
    """Allow one operation, exactly as it was asked for."""
    until = parse_time("--valid-for", valid_for)
    seconds = (until - datetime.now(UTC)).total_seconds() if until else None
    with connect() as client:
        found = client.approve(id, request, reason=reason, valid_for=seconds)
    _decided(found, RequestState.APPROVED, as_json)
    if seconds and isinstance(found, Approval) and seconds > found.lasts:
        typer.echo(f"--valid-for was cut to {found.lasts:.10g} s, the most that policy allows.", err=True)


@command
def reject(id: Id, request: Request, reason: Reason = "", as_json: Json = False) -> None:
    """Refuse an operation, or take back an approval. A scope that the request holds is cancelled."""
    with connect() as client:
        _decided(client.reject(id, request, reason=reason), RequestState.REJECTED, as_json)


@command
def answer(
    id: Id,
    request: Request,
    answer: Annotated[str, typer.Argument(help="Your answer: one of the question's options, if it has any.")],
    as_json: Json = False,
) -> None:
    """Answer a task's question."""
    with connect() as client:
        found = client.answer(id, request, answer)
    _decided(found, RequestState.ANSWERED if getattr(found, "answer", None) == answer else None, as_json)


@command
def accept(id: Id, request: Request, reason: Reason = "", as_json: Json = False) -> None:
    """Make the change that was proposed."""
    with connect() as client:
        _decided(client.accept(id, request, reason=reason), RequestState.ACCEPTED, as_json)


@command
def decline(id: Id, request: Request, reason: Reason = "", as_json: Json = False) -> None:
    """Turn a proposal down."""
    with connect() as client:
        _decided(client.decline(id, request, reason=reason), RequestState.DECLINED, as_json)


def _decided(found: InboxRequest, meant: RequestState | None, as_json: bool) -> None:
    unstopped = meant is RequestState.REJECTED and isinstance(found, Approval) and found.may_have_run
    if found.state is not meant or unstopped:
        raise Conflict(late_decisions.explain(found))
    show(found, inbox_views.request, as_json=as_json)
