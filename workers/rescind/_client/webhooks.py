"""The client's calls that manage webhooks."""

import asyncio
import time
from collections.abc import Sequence

from rescind._connection.connected import Call, Connected
from rescind._shared.backoff import backoff
from rescind._values import choice, sequence
from rescind_fence import limits
from rescind_fence.errors import Invalid, Unavailable
from rescind_fence.model import webhooks as model
from rescind_fence.model.webhooks import Delivery, Webhook, WebhookEvent, WebhookWithSecret
from rescind_fence.wire import Page

# Longer than an attempt may take.
TEST_SECONDS = 30


class WebhookCalls(Connected):
    async def add_webhook(
        self, url: str, *, events: Sequence[WebhookEvent | str] = (), format: str = "json", name: str = ""
    ) -> WebhookWithSecret:
        """Register an endpoint, to be told of what happens from now on. Save its `secret`.

        `events` are the kinds that it is sent; by default, all of them. With a `format` of `slack`, the body
        is one that Slack's incoming webhooks take. `name` is for telling it from others in a listing.
        """
        if not isinstance(url, str):
            raise Invalid(f"the URL must be text, not {type(url).__name__}")
        kinds = tuple(choice(WebhookEvent, "an event", kind) for kind in sequence("events", events))
        return await self._call(model.AddWebhook(url, kinds, format, name))

    async def list_webhooks(self) -> Page[Webhook]:
        """List the tenant's webhooks, with how delivery to each is going."""
        return await self._call(model.ListWebhooks())

    async def webhook(self, id: str) -> Webhook:
        """Read one webhook, with its last delivery and its last failure."""
        return await self._call(model.GetWebhook(id))

    async def test_webhook(self, id: str, *, wait: float = TEST_SECONDS) -> Delivery:
        """Have one message of the type `test` sent, with no retry, and return how that went.

        If it is delivered, a webhook that was disabled is enabled again. Raises `Unavailable` if there is no
        result within `wait` seconds.
        """
        return await send_test(self._call, id, wait)

    async def rotate_webhook(self, id: str, *, grace: float = model.GRACE_SECONDS) -> WebhookWithSecret:
        """Make a new `secret`. For `grace` seconds, messages are signed with the one before it too."""
        return await self._call(model.RotateWebhook(id, grace))

    async def remove_webhook(self, id: str) -> Webhook:
        """Remove a webhook, with the messages that were waiting for it."""
        return await self._call(model.RemoveWebhook(id))


async def send_test(call: Call, id: str, wait: float) -> Delivery:
    limits.seconds("wait", wait)
    give_up, pauses = time.monotonic() + wait, backoff(0.05, 0.25)
    message = await call(model.QueueTestMessage(id))
    while True:
        # The ids of tests rise with time, and the result of a later one answers as well.
        if (last := (await call(model.GetWebhook(id))).last_test) and last.message >= message:
            return last
        if time.monotonic() >= give_up:
            raise Unavailable(
                f"the test message is queued, and had no result within {wait:g} s. "
                "It is sent by a replica whose role is `reconciler` or `all`"
            )
        await asyncio.sleep(next(pauses))
