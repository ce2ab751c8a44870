"""Testing a webhook. The other endpoints of this section follow from their requests."""

from rescind._client.webhooks import TEST_SECONDS, send_test
from rescind_controlplane.transports.http.context import HttpContext
from rescind_controlplane.transports.http.endpoints import Section, Wait
from rescind_fence.model.webhooks import Delivery, QueueTestMessage

section = Section("webhooks")


@section("POST /webhooks/{webhook}/test", QueueTestMessage, name="test_webhook")
async def try_webhook(ctx: HttpContext, webhook: str, *, wait: Wait = TEST_SECONDS) -> Delivery:
    """Have one test message sent, and answer with how that went. Its `error` is empty if it was delivered."""
    return await send_test(ctx, webhook, wait)
