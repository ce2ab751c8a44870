"""Adding, listing, testing, rotating and removing webhooks."""

import base64
import secrets

from msgspec.structs import asdict, replace

from rescind_fence import timestamps
from rescind_fence.actions import feed
from rescind_fence.actions.registry import serves
from rescind_fence.errors import Conflict, NotFound
from rescind_fence.model import webhooks as model
from rescind_fence.records import webhooks as records
from rescind_fence.records.webhooks import Endpoint
from rescind_fence.store.store import Store
from rescind_fence.transactions import Plan, RequestContext, Stored, Txn, each, together
from rescind_fence.wire import Page

Endpoints = Stored[list[Endpoint]] | None

_WAITING_TESTS = 4


@serves(model.AddWebhook)
async def add(store: Store, ctx: RequestContext, request: model.AddWebhook) -> model.WebhookWithSecret:
    assert store.vet_webhook is not None
    tenant, console = ctx.tenant, await store.vet_webhook(request.url)

    async def load() -> tuple[Endpoints, str]:
        return await store.read(store.home, records.endpoints(tenant)), (
            await feed.scan(store, tenant)
        ).cursor

    def decide(found: tuple[Endpoints, str], now: int) -> Plan[model.WebhookWithSecret]:
        stored, cursor = found
        others = stored.record if stored else []
        if len(others) >= model.MOST_WEBHOOKS:
            raise Conflict(f"the tenant has {len(others)} webhooks, which is the limit; remove one first")
        events = tuple(dict.fromkeys(request.events))
        id, wanted = f"wh_{secrets.token_hex(6)}", (request.name, request.url, request.format, events)
        made = Endpoint(id, *wanted, now, ctx.actor, _secret(), console)
        txn = Txn([records.unchanged(tenant, stored)], records.save(tenant, [*others, made]))
        if not others:
            start = records.Progress(cursor, now)
            txn.write(*(records.save_progress(tenant, lane, start) for lane in records.FEED_LANES))
        return Plan(
            model.WebhookWithSecret(**asdict(made.shown(now)), secret=made.secret), txn, remember=True
        )

    return await store.transact(store.home, load, decide, ctx, once=model.WebhookWithSecret, essential=False)


@serves(model.ListWebhooks)
async def page(store: Store, ctx: RequestContext, request: model.ListWebhooks) -> Page[model.Webhook]:
    stored = await store.read(store.home, records.endpoints(ctx.tenant))
    views = [records.view(ctx.tenant, endpoint, store.now()) for endpoint in stored.record] if stored else []
    return Page(await store.read(store.home, each(views)))


@serves(model.GetWebhook)
async def get(store: Store, ctx: RequestContext, request: model.GetWebhook) -> model.Webhook:
    return (await _load(store, ctx.tenant, request.webhook))[1]


@serves(model.QueueTestMessage)
async def test(store: Store, ctx: RequestContext, request: model.QueueTestMessage) -> str:
    tenant, queue = ctx.tenant, records.Queue(ctx.tenant, request.webhook, records.TEST)

    def decide(found: tuple[Endpoints, int], now: int) -> Plan[str]:
        stored, waiting = found
        _, endpoint = _named(stored, request.webhook)
        if waiting >= _WAITING_TESTS:
            raise Conflict(f"{waiting} test messages are already waiting to be sent to this webhook")
        notice = records.Notice(records.TEST, now)
        txn = Txn([records.unchanged(tenant, stored)], queue.add(records.Queued(notice), now))
        return Plan(records.message_id(endpoint.id, notice), txn, remember=True)

    query = together(records.endpoints(tenant), queue.length())
    return await store.transact(store.home, query, decide, ctx, once=str, essential=False)


@serves(model.RotateWebhook)
async def rotate(store: Store, ctx: RequestContext, request: model.RotateWebhook) -> model.WebhookWithSecret:
    tenant = ctx.tenant

    def decide(found: tuple[Endpoints, model.Webhook], now: int) -> Plan[model.WebhookWithSecret]:
        stored, view = found
        endpoints, old = _named(stored, request.webhook)
        until = now + timestamps.from_seconds(request.grace) if request.grace else 0
        new = replace(old, secret=_secret(), old_secret=old.secret if until else "", old_secret_until=until)
        after = [new if endpoint is old else endpoint for endpoint in endpoints]
        view = replace(view, old_secret_until=new.shown(now).old_secret_until)
        txn = Txn([records.unchanged(tenant, stored)], records.save(tenant, after))
        return Plan(model.WebhookWithSecret(**asdict(view), secret=new.secret), txn, remember=True)

    return await store.transact(
        store.home, lambda: _load(store, tenant, request.webhook), decide, ctx, once=model.WebhookWithSecret
    )


@serves(model.RemoveWebhook)
async def remove(store: Store, ctx: RequestContext, request: model.RemoveWebhook) -> model.Webhook:
    tenant, id = ctx.tenant, request.webhook

    async def load() -> tuple[Endpoints, model.Webhook | None]:
        try:
            return await _load(store, tenant, id)
        except NotFound:
            # Raised again by the rule, where a resend is recognised.
            return None, None

    def decide(found: tuple[Endpoints, model.Webhook | None], now: int) -> Plan[model.Webhook]:
        stored, view = found
        endpoints, gone = _named(stored, id)
        assert view is not None
        rest = [endpoint for endpoint in endpoints if endpoint is not gone]
        writes = [*records.save(tenant, rest), *records.discard(tenant, id)]
        return Plan(view, Txn([records.unchanged(tenant, stored)], writes), remember=True)

    return await store.transact(store.home, load, decide, ctx, once=model.Webhook)


async def _load(store: Store, tenant: str, id: str) -> tuple[Endpoints, model.Webhook]:
    stored = await store.read(store.home, records.endpoints(tenant))
    return stored, await store.read(store.home, records.view(tenant, _named(stored, id)[1], store.now()))


def _named(stored: Endpoints, id: str) -> tuple[list[Endpoint], Endpoint]:
    for endpoint in (endpoints := stored.record if stored else []):
        if endpoint.id == id:
            return endpoints, endpoint
    # Without what was given, which may be the webhook's URL or its secret by mistake.
    raise NotFound("there is no webhook with that id; `rescind webhook list` shows the ids")


def _secret() -> str:
    return "whsec_" + base64.b64encode(secrets.token_bytes(32)).decode()
