"""Webhooks: the endpoints that are told when a person is needed, and how delivery to each is going."""

import re
from datetime import datetime
from enum import StrEnum
from typing import TypeVar
from urllib.parse import urlsplit

from msgspec import Struct

from rescind_fence import limits
from rescind_fence.errors import Invalid
from rescind_fence.requests import ADMINS, Http, Request
from rescind_fence.wire import Page

T = TypeVar("T")

MOST_WEBHOOKS = 10
URL_LENGTH = 2000
GRACE_SECONDS = 86400
LONGEST_GRACE_SECONDS = 30 * 86400
FORMATS = ("json", "slack")


class WebhookEvent(StrEnum):
    """What a webhook can be told of. Each is also the `type` of its message."""

    APPROVAL = "approval.requested"
    QUESTION = "question.asked"
    PROPOSAL = "proposal.made"
    DOUBT = "operation.in_doubt"
    UNDO_FAILED = "undo.failed"
    CLEANUP_FAILED = "cleanup.failed"
    WAITING = "receipt.waiting"
    SETTLED = "receipt.settled"
    CORRECTED = "receipt.corrected"


class Delivery(Struct, frozen=True):
    """One attempt to send a message to a webhook."""

    # The `webhook-id` and the `type` of the message.
    message: str
    type: str
    at: datetime
    # The HTTP status, if an answer came.
    status: int | None
    # Why it failed; empty if it was delivered.
    error: str


class Webhook(Struct, frozen=True, kw_only=True):
    """An endpoint, and how delivery to it is going."""

    id: str
    name: str
    # The URL's scheme, host and port. The rest is never shown, since it is often a credential.
    origin: str
    format: str
    # Empty for every kind, including those that a later release adds.
    events: tuple[str, ...]
    created_at: datetime
    created_by: str
    # After a rotation: until when messages are signed with the old secret too.
    old_secret_until: datetime | None = None
    # It answered 410 Gone. Nothing is sent to it until a test succeeds.
    disabled: bool = False
    # Counts of messages. `waiting` includes retries.
    waiting: int = 0
    delivered: int = 0
    # Given up on, or never queued because the queue was full or the webhook disabled.
    dropped: int = 0
    failed_attempts: int = 0
    last_delivered: Delivery | None = None
    last_failed: Delivery | None = None
    last_test: Delivery | None = None


class WebhookWithSecret(Webhook, frozen=True, kw_only=True):
    """A webhook that has just been added or rotated. No other answer has its secret."""

    secret: str


def origin(url: str) -> str:
    """Check a URL and give the part that may be shown. No error quotes the URL."""
    limits.count("characters in the URL", len(url), URL_LENGTH)
    if not re.fullmatch("[!-~]*", url) or "\\" in url:
        raise Invalid("the URL has a space, a backslash or a character outside ASCII; encode it")
    try:
        parts = urlsplit(url)
        host, port = parts.hostname, parts.port
    except ValueError:
        raise Invalid("the URL's host or port is malformed") from None
    if parts.scheme not in ("http", "https") or not host:
        raise Invalid("the URL must start with https:// or http://, and name a host")
    if "@" in parts.netloc:
        raise Invalid("the URL has a user or a password; a receiver checks the signature instead")
    if port == 0 or not re.fullmatch(r"([\w-]{1,63}\.)*[\w-]{1,63}\.?|[0-9a-f.]*:[0-9a-f:.]+", host):
        raise Invalid("the URL's host or port is malformed")
    return f"{parts.scheme}://{parts.netloc.lower()}"


class AddWebhook(Request[WebhookWithSecret], frozen=True):
    """Register an endpoint. The answer has its secret, which cannot be read again.

    `events` are the kinds that it is sent; by default, all of them. `format` is `json` or `slack`.
    """

    method = "webhook.add"
    changes = True
    roles = ADMINS
    http = Http("POST /webhooks", "add_webhook", "webhooks")

    url: str
    events: tuple[WebhookEvent, ...] = ()
    format: str = "json"
    name: str = ""

    def check(self) -> None:
        origin(self.url)
        limits.count("events", len(self.events), limits.LISTED)
        limits.name("the name", self.name or "none")
        if self.format not in FORMATS:
            raise Invalid(f"format must be one of {', '.join(FORMATS)}, not {self.format[:40]!r}")


class ListWebhooks(Request[Page[Webhook]], frozen=True):
    """The tenant's webhooks, oldest first, with how delivery to each is going."""

    method = "webhook.list"
    roles = ADMINS
    http = Http("GET /webhooks", "list_webhooks", "webhooks")


class _About(Request[T], frozen=True):
    roles = ADMINS

    webhook: str

    def check(self) -> None:
        limits.name("the webhook's id", self.webhook)


class GetWebhook(_About[Webhook], frozen=True):
    """One webhook, with its last delivery and its last failure."""

    method = "webhook.get"
    http = Http("GET /webhooks/{webhook}", "webhook", "webhooks")


class QueueTestMessage(_About[str], frozen=True):
    """Answers with the message's id. It is sent as any other is, so the test is of the real path."""

    method = "webhook.test"
    changes = True


class RotateWebhook(_About[WebhookWithSecret], frozen=True):
    """Make a new secret. For `grace` seconds, messages are signed with the old one too."""

    method = "webhook.rotate"
    changes = True
    restricts = True
    http = Http("POST /webhooks/{webhook}/rotate", "rotate_webhook", "webhooks")

    grace: float = GRACE_SECONDS

    def check(self) -> None:
        super().check()
        limits.seconds("grace", self.grace, 0, LONGEST_GRACE_SECONDS)


class RemoveWebhook(_About[Webhook], frozen=True):
    """Remove a webhook, with the messages that were waiting for it."""

    method = "webhook.remove"
    changes = True
    restricts = True
    http = Http("POST /webhooks/{webhook}/remove", "remove_webhook", "webhooks")
