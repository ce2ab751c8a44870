"""Opening, checking and closing runs."""

import asyncio
from collections import defaultdict
from collections.abc import Sequence
from functools import partial

from rescind_fence.actions import current_state, intent_cache
from rescind_fence.actions.registry import serves
from rescind_fence.errors import NotFound
from rescind_fence.model import runs as model
from rescind_fence.model.intents import Revocation
from rescind_fence.model.refusals import Decision
from rescind_fence.records import intent_marks, intents, turns
from rescind_fence.records import runs as records
from rescind_fence.requests import Priority
from rescind_fence.rules import run_endings, task_lifecycle
from rescind_fence.rules import runs as rules
from rescind_fence.store.fair_queue import queue_as
from rescind_fence.store.store import Store
from rescind_fence.transactions import IntentKeys, RequestContext
from rescind_fence.transactions.txn import Query, build, each, together

# More news than this at once is a mass stop, which must not crowd out anyone's ordinary work.
_FEW = 4
_AT_A_TIME = 16


@serves(model.OpenRun)
async def open_run(store: Store, ctx: RequestContext, request: model.OpenRun) -> model.Opened:
    keys = store.intent(ctx.tenant, request.intent)
    query = opening(store, keys, ctx, request)
    decide = partial(rules.open_run, keys, ctx, request)

    async def load() -> rules.OpenSnapshot:
        found = await current_state.read(store, keys, query)
        if not (found.state.head and found.state.head.current.observe_only):
            return found
        # A first turn also moves the intent's revision, so the guard on that covers this later read.
        conversation = await store.read(keys.partition, turns.conversation(keys))
        return found._replace(must_ask_to_observe=conversation is not None)

    return await store.transact(keys.partition, load, decide, ctx, once=model.Opened, essential=False)


def opening(
    store: Store, keys: IntentKeys, ctx: RequestContext, request: model.OpenRun
) -> Query[rules.OpenSnapshot]:
    return build(
        rules.OpenSnapshot,
        intents.state(keys, request.scope).map(partial(intent_cache.keep, store, keys)),
        intents.past_version(keys, request.version),
        records.lease(keys.partition.lease(keys.tenant, ctx.actor, request.session)),
        records.run(keys, ctx.request),
        intent_marks.uptake(keys, request.version),
    )


@serves(model.GetRun)
async def get(store: Store, ctx: RequestContext, request: model.GetRun) -> model.Authority:
    keys = store.intent(ctx.tenant, request.intent)
    if (stored := await store.read(keys.partition, records.run(keys, request.run))) is None:
        raise NotFound(f"intent {keys.id!r} has no run {request.run}")
    return rules.held_by(ctx, stored.record).authority


@serves(model.CheckRun)
async def check(store: Store, ctx: RequestContext, request: model.CheckRun) -> Decision | None:
    actor, authority = ctx.actor, request.authority
    keys = store.intent(ctx.tenant, authority.intent)
    authorization = await current_state.read(
        store, keys, records.authorization(keys, actor, authority, request.scope)
    )
    return rules.judge(actor, authority, authorization)


@serves(model.TellRuns)
async def tell(store: Store, ctx: RequestContext, request: model.TellRuns) -> list[Revocation | None]:
    if len(request.news) > _FEW:
        queue_as(Priority.BACKGROUND, ctx.tenant)

    async def record(news: list[model.RunNews]) -> list[Revocation | None]:
        keys = store.intent(ctx.tenant, news[0].name.intent)
        load = partial(read_snapshots, store, keys, [item.name.run for item in news])
        return await store.transact(keys.partition, load, partial(run_endings.tell, keys, ctx, news), ctx)

    causes: dict[model.RunName, Revocation | None] = {}
    for start in range(0, len(request.news), _AT_A_TIME):
        by_intent: dict[str, list[model.RunNews]] = defaultdict(list)
        for item in request.news[start : start + _AT_A_TIME]:
            by_intent[item.name.intent].append(item)
        answers = await asyncio.gather(*map(record, by_intent.values()))
        for news, found in zip(by_intent.values(), answers, strict=True):
            causes.update(zip((item.name for item in news), found, strict=True))
    return [causes[item.name] for item in request.news]


async def read_snapshot(store: Store, keys: IntentKeys, run: str) -> run_endings.RunSnapshot:
    return (await read_snapshots(store, keys, [run]))[0]


async def read_snapshots(store: Store, keys: IntentKeys, ids: Sequence[str]) -> list[run_endings.RunSnapshot]:
    query = together(each([records.run(keys, id) for id in ids]), intents.epoch(keys))
    found, epoch = await current_state.read(store, keys, query)
    if epoch is None:
        return [run_endings.RunSnapshot(None) for _ in ids]
    issued = [stored.record.authority for stored in found if stored]
    behind = list({(a.scope, a.epoch) for a in issued if a.epoch < epoch})
    held = list({(a.mandate.task, a.scope) for a in issued if a.mandate.task})
    if not behind and not held:
        return [run_endings.RunSnapshot(stored, epoch) for stored in found]

    since = each([intents.revocations_after(keys, *where) for where in behind])
    # Judged at the epoch first read. If that has moved meanwhile, the transaction's guard will say so.
    revocations, snapshots = await store.read(
        keys.partition, together(since, task_lifecycle.snapshots(keys, held))
    )
    causes = {where: later[0] for where, later in zip(behind, revocations, strict=True) if later}
    by_run = {snapshot.task.run: snapshot for snapshot in snapshots if snapshot}
    return [
        run_endings.RunSnapshot(stored, epoch, causes.get((a.scope, a.epoch)), by_run.get(a.run))
        if stored and (a := stored.record.authority)
        else run_endings.RunSnapshot(None)
        for stored in found
    ]
