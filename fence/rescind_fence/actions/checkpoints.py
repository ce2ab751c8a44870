"""Saving and fetching steps, checkpoints and messages. Staleness is judged when one is read."""

from functools import partial

from rescind_fence import limits, subjects
from rescind_fence.actions import artifact_validity, current_state
from rescind_fence.actions.registry import serves
from rescind_fence.model import checkpoints as model
from rescind_fence.model.refusals import Decision
from rescind_fence.records import artifacts, fences, intents, retention, runs
from rescind_fence.records import checkpoints as records
from rescind_fence.rules import checkpoints as rules
from rescind_fence.rules import runs as run_rules
from rescind_fence.store.store import Store
from rescind_fence.transactions import Plan, RequestContext, Txn, build, constant, each, index, together
from rescind_fence.wire import Page

# Few, since each may be large.
_PAGE = 16


@serves(model.Save)
async def save(store: Store, ctx: RequestContext, request: model.Save) -> model.Saved:
    authority = request.authority
    keys = store.intent(ctx.tenant, authority.intent)
    graph = together(
        artifacts.view(keys, authority.version),
        artifacts.latest(keys, records.slot(rules.owner_of(request), request.label)),
    )
    if request.depends_on:
        # Or the step could never be judged, and so never be run again.
        await artifact_validity.named(store, keys, request.depends_on.artifacts)
    query = build(
        rules.Saving,
        runs.run(keys, authority.run),
        runs.lease(keys.partition.lease(keys.tenant, ctx.actor, authority.session)),
        records.latest(keys, rules.owner_of(request), request.label, authority.version),
        graph if request.depends_on else constant(None),
    )
    decide = partial(rules.save, keys, ctx, request)
    return await store.transact(keys.partition, query, decide, ctx, once=model.Saved, essential=False)


@serves(model.Recall)
async def recall(store: Store, ctx: RequestContext, request: model.Recall) -> model.Recalled | None:
    keys = store.intent(ctx.tenant, request.shelf.intent)
    latest = records.latest(keys, request.shelf, request.label, request.version)
    found, path = await current_state.read(
        store, keys, together(latest, fences.along(keys, request.shelf.scope))
    )
    if found is None:
        return None
    item, stale = found.record, fences.stale(path, found.record.version)
    if item.inputs != request.inputs or not item.artifact:
        return item.recalled(
            stale, item.inputs == request.inputs and item.version == request.version and not stale
        )
    view = await store.read(keys.partition, artifacts.view(keys, request.version))
    [verdict] = await artifact_validity.assess(
        store, keys, view, await artifact_validity.named(store, keys, [item.artifact])
    )
    # A run that has been fenced out of the scope is given nothing there.
    return item.recalled(stale, verdict.good and not fences.stale(path, request.version))


@serves(model.ListKept)
async def page(store: Store, ctx: RequestContext, request: model.ListKept) -> Page[model.Stamped]:
    keys = store.intent(ctx.tenant, request.shelf.intent)
    spans = index.resume([records.everything_on(request.shelf)], request.cursor)
    _, rows = await store.read(
        keys.partition, together(intents.existing_head(keys), records.listed(keys, spans, _PAGE + 1))
    )
    items = [stored.record for _, stored in rows[:_PAGE]]
    paths = await current_state.read(store, keys, each([fences.along(keys, item.scope) for item in items]))
    taken = limits.fit(
        item.stamped(fences.stale(path, item.version)) for item, path in zip(items, paths, strict=True)
    )
    return Page(taken, index.cursor_after(rows, len(taken)))


@serves(model.Send)
async def send(store: Store, ctx: RequestContext, request: model.Send) -> Decision | None:
    """The mailbox may be in another partition. A stop that races the send shows when the message is read."""
    actor, authority = ctx.actor, request.authority
    own, other = (store.intent(ctx.tenant, id) for id in (authority.intent, request.intent))

    async def load() -> runs.RunAuthorization:
        if other.id != own.id:
            await store.read(other.partition, intents.existing_head(other))
        return await current_state.read(store, own, runs.authorization(own, actor, authority, request.scope))

    def decide(authorization: runs.RunAuthorization, now: int) -> Plan[Decision | None]:
        if refusal := run_rules.judge(actor, authority, authorization):
            return Plan(refusal)
        message = rules.item(
            authority, request.scope, model.Kind.MESSAGE, request.mailbox, request.value, now
        )
        txn = Txn(writes=records.post(other, message))
        txn.write(*fences.use(own, request.scope) if other.id == own.id else ())
        txn.wakeups.add(subjects.mail(other.tenant, other.id, request.mailbox))
        return Plan(None, txn, remember=True)

    return await store.transact(other.partition, load, decide, ctx, once=Decision | None, essential=False)


@serves(model.Receive)
async def receive(store: Store, ctx: RequestContext, request: model.Receive) -> model.Stamped | None:
    keys = store.intent(ctx.tenant, request.intent)
    message = await store.read(keys.partition, records.message(keys, request.mailbox, request.after))
    if message is None:
        return None
    source = store.intent(keys.tenant, message.intent)
    query = together(fences.along(source, message.scope), retention.tombstone(source))
    path, gone = await current_state.read(store, source, query)
    # An archived sender's fences are gone, so all but its last version is taken for stale.
    stale = message.version < gone.cause.version if gone else fences.stale(path, message.version)
    return message.stamped(stale, request.after + 1)
