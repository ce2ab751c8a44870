"""Commands that manage webhooks."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Annotated, Literal, TypeVar

import typer
from rich.console import Group, RenderableType
from rich.segment import Segment, Segments

from rescind import Client, connect
from rescind._client.webhooks import TEST_SECONDS
from rescind_controlplane.cli.options import Json
from rescind_controlplane.cli.render.output import Exit, facts, show, table, text
from rescind_fence.model.webhooks import GRACE_SECONDS, Delivery, Webhook, WebhookEvent, WebhookWithSecret
from rescind_fence.wire import Page

T = TypeVar("T")

app = typer.Typer(help="Be told when a person is needed, or a stop has settled.", no_args_is_help=True)

Id = Annotated[str, typer.Argument(help="The webhook's id, from `rescind webhook list`.")]


@app.command()
def add(
    url: Annotated[str, typer.Argument(help="Where to POST the messages.")],
    event: Annotated[
        list[str] | None,
        typer.Option(metavar="KIND", help=f"Send only this kind; repeatable: {', '.join(WebhookEvent)}."),
    ] = None,
    format: Annotated[
        Literal["json", "slack"], typer.Option(help="`slack` is for Slack's incoming webhooks.")
    ] = "json",
    name: Annotated[str, typer.Option(help="A name to show in the list.")] = "",
    as_json: Json = False,
) -> None:
    """Register an endpoint, and print the secret that signs its messages. It cannot be shown again."""
    made = _ask(lambda client: client.add_webhook(url, events=event or (), format=format, name=name))
    show(made, _with_secret, as_json=as_json)


@app.command("list")
def list_webhooks(as_json: Json = False) -> None:
    """List the webhooks, with how delivery to each is going."""
    show(_ask(lambda client: client.list_webhooks()), _listing, as_json=as_json)


@app.command()
def get(id: Id, as_json: Json = False) -> None:
    """Show one webhook, with its last delivery and its last failure."""
    show(_ask(lambda client: client.webhook(id)), _details, as_json=as_json)


@app.command("test")
def send_test(
    id: Id,
    wait: Annotated[float, typer.Option(help="Seconds to wait for the result.")] = TEST_SECONDS,
    as_json: Json = False,
) -> None:
    """Send a test message, and exit with 1 if it fails. If it succeeds, a disabled webhook is enabled."""
    sent = _ask(lambda client: client.test_webhook(id, wait=wait))
    words = f"Not delivered: {sent.error}." if sent.error else f"Delivered: it answered {sent.status}."
    show(sent, lambda _: text(words), as_json=as_json)
    raise typer.Exit(Exit.FAILED if sent.error else Exit.OK)


@app.command()
def rotate(
    id: Id,
    grace: Annotated[float, typer.Option(help="Seconds that the old secret signs too.")] = GRACE_SECONDS,
    as_json: Json = False,
) -> None:
    """Print a new secret. For a while, messages are signed with the old one too."""
    show(_ask(lambda client: client.rotate_webhook(id, grace=grace)), _with_secret, as_json=as_json)


@app.command()
def remove(id: Id, as_json: Json = False) -> None:
    """Remove a webhook, with the messages that were waiting for it."""
    show(
        _ask(lambda client: client.remove_webhook(id)),
        lambda w: text(f"Removed {w.id}, to {w.origin}."),
        as_json=as_json,
    )


def _ask(call: Callable[[Client], Awaitable[T]]) -> T:
    async def connected() -> T:
        async with connect() as client:
            return await call(client)

    return asyncio.run(connected())


def _state(webhook: Webhook) -> str:
    good, bad = webhook.last_delivered, webhook.last_failed
    if webhook.disabled:
        return "disabled: it answered 410; a test that succeeds enables it"
    if bad and (good is None or bad.at > good.at):
        return f"failing: {bad.error}"
    return "working" if good else "nothing sent yet"


def _listing(page: Page[Webhook]) -> RenderableType:
    if not page.items:
        return text("There are no webhooks. Add one with `rescind webhook add URL`.")
    return table(
        ["id", "name", "to", "events", "delivered", "waiting", "dropped", "state"],
        [(w.id, w.name, w.origin, _events(w), w.delivered, w.waiting, w.dropped, _state(w)) for w in page],
    )


def _events(webhook: Webhook) -> str:
    return ", ".join(webhook.events) or "all"


def _settings(webhook: Webhook) -> list[tuple[str, object]]:
    until = webhook.old_secret_until
    return [
        ("id", webhook.id),
        ("name", webhook.name),
        ("to", webhook.origin),
        ("format", webhook.format),
        ("events", _events(webhook)),
        ("old secret", until and f"signs too, until {until:%Y-%m-%d %H:%M:%S} UTC"),
    ]


def _details(webhook: Webhook) -> RenderableType:
    return facts(
        [
            *_settings(webhook),
            ("state", _state(webhook)),
            ("delivered", webhook.delivered),
            ("waiting", webhook.waiting),
            ("dropped", webhook.dropped),
            ("failed attempts", webhook.failed_attempts),
            ("last delivery", _attempt(webhook.last_delivered)),
            ("last failure", _attempt(webhook.last_failed)),
        ]
    )


def _attempt(sent: Delivery | None) -> str:
    if sent is None:
        return ""
    why = f": {sent.error}" if sent.error else ""
    return f"{sent.type} {sent.message}, at {sent.at:%Y-%m-%d %H:%M:%S} UTC{why}"


def _with_secret(made: WebhookWithSecret) -> RenderableType:
    return Group(
        facts(_settings(made)),
        text("Its secret, which cannot be shown again:"),
        # Never folded, so that it can be copied.
        Segments([Segment(made.secret), Segment.line()]),
    )
