"""Opening, checking, keeping alive and closing runs."""

import asyncio
from collections import defaultdict
from collections.abc import Sequence
from functools import partial

from rescind_fence import limits, timestamps
from rescind_fence.actions import current_state, intent_cache
from rescind_fence.actions.registry import serves
from rescind_fence.errors import NotFound, Unavailable
from rescind_fence.model import runs as model
from rescind_fence.model.intents import Revocation
from rescind_fence.model.refusals import Decision
from rescind_fence.records import groups, intent_marks, intents, turns
from rescind_fence.records import runs as records
from rescind_fence.requests import Priority
from rescind_fence.rules import run_endings, task_lifecycle
from rescind_fence.rules import runs as rules
from rescind_fence.store.fair_queue import queue_as
from rescind_fence.store.store import Store
from rescind_fence.transactions import IntentKeys, PartitionKeys, RequestContext
from rescind_fence.transactions.steps import Equals, Keep
from rescind_fence.transactions.txn import Query, Txn, build, each, together

_MISSED_PER_PARTITION = 200
# How long a copy of a group's fence may have taken from being dated to being written.
_SLOW_COPY = 10_000
# More news than this at once is a mass stop, which must not crowd out anyone's ordinary work.
_FEW = 4
_AT_A_TIME = 8


@serves(model.OpenRun)
async def open_run(store: Store, ctx: RequestContext, request: model.OpenRun) -> model.Opened:
    keys = store.intent(ctx.tenant, request.intent)
    query = opening(store, keys, ctx, request)
    decide = partial(rules.open_run, keys, ctx, request)
    return await current_state.transact(store, keys, query, decide, ctx, once=model.Opened, essential=False)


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
        turns.conversation(keys).map(bool),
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


@serves(model.Heartbeat)
async def heartbeat(store: Store, ctx: RequestContext, request: model.Heartbeat) -> model.HeartbeatReply:
    watched: dict[PartitionKeys, list[tuple[IntentKeys, model.Watch]]] = defaultdict(list)
    for watch in request.watches:
        keys = store.intent(ctx.tenant, watch.intent)
        watched[keys.partition].append((keys, watch))

    async def beat(
        partition: PartitionKeys, watches: list[tuple[IntentKeys, model.Watch]]
    ) -> model.HeartbeatReply:
        try:
            return await _beat(store, ctx, request, partition, watches)
        except Unavailable:
            if len(watched) == 1:
                raise
            return model.HeartbeatReply([], [], False, tuple({watch.lease for _, watch in watches}))

    replies = await asyncio.gather(*(beat(*group) for group in watched.items()))
    missed = [item for reply in replies for item in reply.missed]
    carried = limits.fit(missed)
    return model.HeartbeatReply(
        [lease for reply in replies for lease in reply.lost_leases],
        carried,
        more=len(carried) < len(missed) or any(reply.more for reply in replies),
        unheard=tuple(lease for reply in replies for lease in reply.unheard),
    )


async def _beat(
    store: Store,
    ctx: RequestContext,
    request: model.Heartbeat,
    partition: PartitionKeys,
    watches: list[tuple[IntentKeys, model.Watch]],
) -> model.HeartbeatReply:
    key = partition.lease(ctx.tenant, ctx.actor, request.session)
    lifetime = timestamps.from_seconds(request.lease_seconds)
    leases = list({watch.lease for _, watch in watches})
    renewals = [
        Txn([Equals(key, None, lease)], [Keep(key, lease, lifetime)], unlogged=True) for lease in leases
    ]
    renewed, epochs, groups_changed_at = await asyncio.gather(
        asyncio.gather(*(store.commit(partition, txn, deadline=ctx.deadline) for txn in renewals)),
        store.read(partition, each([intents.epoch(keys) for keys, _ in watches])),
        store.read(partition, groups.changed_at(partition, ctx.tenant)),
    )
    wanted: list[tuple[IntentKeys, int]] = []
    for (keys, watch), epoch in zip(watches, epochs, strict=True):
        unseen = range(watch.epoch + 1, (epoch or 0) + 1)
        wanted += ((keys, at) for at in unseen[: _MISSED_PER_PARTITION - len(wanted)])
    found = await store.read(partition, each([intents.revocation(*w) for w in wanted])) if wanted else []
    missed = [
        (keys.id, revocation) for (keys, _), revocation in zip(wanted, found, strict=True) if revocation
    ]
    # A run that has heard no answer since an older change has lost its lease, and stopped for that.
    if store.now() - groups_changed_at < 2 * lifetime + _SLOW_COPY:
        # Told as they are. Applying them here would hold up the renewal behind a write for each intent.
        joined = await store.read(partition, each([groups.memberships(keys) for keys, _ in watches]))
        for (keys, _), memberships in zip(watches, joined, strict=True):
            missed += ((keys.id, stop) for membership in memberships for stop in membership.pending)
    return model.HeartbeatReply(
        [lease for lease, kept in zip(leases, renewed, strict=True) if not kept],
        missed,
        more=len(wanted) == _MISSED_PER_PARTITION,
    )
