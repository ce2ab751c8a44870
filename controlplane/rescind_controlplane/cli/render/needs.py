"""How what needs a person looks in a terminal."""

import shlex
from collections.abc import Iterable, Sequence

from rich.console import Group, RenderableType

from rescind import InboxRequest, Page
from rescind_controlplane.cli.render import inbox as inbox_views
from rescind_controlplane.cli.render.intents import more
from rescind_controlplane.cli.render.output import table, text
from rescind_fence.model.intent_reads import ListedIntent, Need, NeedKind


def listing(page: Page[ListedIntent], *, narrowed: bool) -> RenderableType:
    if page.items:
        return Group(_table(page), *more(page.cursor))
    return text("No such intent needs a person." if narrowed or page.damaged else "No intent needs a person.")


def inbox(
    page: Page[InboxRequest], others: Sequence[Page[ListedIntent]], *, continued: bool
) -> RenderableType:
    """`others` need a person, though they have made no request."""
    waiting = [intent for listed in others for intent in listed]
    partial = any(listed.cursor or listed.damaged for listed in others)
    if not (waiting or partial):
        return inbox_views.inbox(page) if page.items or not continued else text("No more requests.")
    requests = inbox_views.inbox(page) if page.items else text("No approval, question or proposal is open.")
    rest = [text("More: rescind list --needs-person", "dim")] if partial else []
    return Group(requests, "", text("These need a person:", "bold"), _table(waiting), *rest)


def _table(intents: Iterable[ListedIntent]) -> RenderableType:
    rows = (
        (intent.id, need.kind.replace("_", " "), text(need.about, most=60), _command(intent.id, need))
        for intent in intents
        for need in intent.needs_person or ()
    )
    return table(["intent", "needs", "about", "see"], rows)


def _command(id: str, need: Need) -> str:
    """The command that shows it in full."""
    if need.kind is NeedKind.BLOCKED:
        verb, names = "get", [id]
    elif need.request:
        verb, names = "request", [id, need.request]
    else:
        verb, names = "explain", [id, need.key or ""]
    dashes = ["--"] if any(name.startswith("-") for name in names) else []
    return shlex.join(["rescind", verb, *dashes, *names])
