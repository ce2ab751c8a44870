"""Queueing, adopting, starting and reading tasks."""

from collections.abc import Sequence
from functools import partial

from msgspec.structs import replace

from rescind_fence import limits, scopes
from rescind_fence.actions import current_state, paging
from rescind_fence.actions import runs as run_actions
from rescind_fence.actions.registry import serves
from rescind_fence.errors import Forbidden, NotFound
from rescind_fence.model import tasks as model
from rescind_fence.model.budgets import Pot, pot_for
from rescind_fence.records import budgets, fences, groups, intents, ownership, runs
from rescind_fence.records import tasks as records
from rescind_fence.records.tasks import Family
from rescind_fence.requests import Priority, Role
from rescind_fence.rules import task_lifecycle, task_start, task_views
from rescind_fence.rules import tasks as rules
from rescind_fence.rules.task_lifecycle import TaskSnapshot
from rescind_fence.rules.tasks import ScopeSnapshot, SubmitSnapshot
from rescind_fence.store.fair_queue import queue_as
from rescind_fence.store.store import Store
from rescind_fence.transactions import IntentKeys, RequestContext, index, values
from rescind_fence.transactions.txn import Query, build, constant, each, together
from rescind_fence.wire import Page

_PAGE = 200


@serves(model.Submit)
async def submit(store: Store, ctx: RequestContext, request: model.Submit) -> model.Submitted:
    keys = store.intent(ctx.tenant, request.intent)
    if len(request.tasks) > 1:
        queue_as(Priority.BACKGROUND, keys.tenant)
    accounts = request.parent.mandate.accounts if request.parent else ()
    pots = {Pot.EXPLORATION, Pot.EXECUTION, *request.budget}
    query = build(
        SubmitSnapshot,
        _scope_snapshot(keys, ctx, request, request.scope),
        each([together(records.task(keys, id), records.arguments(keys, id)) for id, _ in request.tasks]),
        each(
            [budgets.balance(keys, account, pot) for pot in pots for account in (budgets.INTENT, *accounts)]
        ),
    )
    decide = partial(rules.submit, keys, ctx, request)
    return await current_state.transact(
        store, keys, query, decide, ctx, once=model.Submitted, essential=False
    )


@serves(model.Adopt)
async def adopt(store: Store, ctx: RequestContext, request: model.Adopt) -> model.Submitted:
    keys = store.intent(ctx.tenant, request.intent)
    scope = await _scope_of(store, keys, request.task)
    query = together(
        _scope_snapshot(keys, ctx, request, scope),
        _snapshot(keys, request.task, scope),
        records.arguments(keys, request.task),
    )
    decide = partial(rules.adopt, keys, ctx, request)
    return await current_state.transact(
        store, keys, query, decide, ctx, once=model.Submitted, essential=False
    )


@serves(model.StartTask)
async def start(store: Store, ctx: RequestContext, request: model.StartTask) -> model.Started:
    keys = store.intent(ctx.tenant, request.run.intent)
    query = build(
        task_start.StartSnapshot,
        run_actions.opening(store, keys, ctx, request.run),
        records.task(keys, request.task),
        records.arguments(keys, request.task),
        records.count(keys, ownership.obstacles(ownership.of(request.task), request.run.version)),
        each([budgets.balance(keys, budgets.INTENT, pot_for(speculative)) for speculative in (False, True)]),
    )
    # Once its reservation has lapsed, the slot may have been given to another task.
    ctx = replace(ctx, deadline=min(ctx.deadline, request.slot_until or ctx.deadline))
    decide = partial(task_start.start, keys, ctx, request)
    return await current_state.transact(store, keys, query, decide, ctx, once=model.Started, essential=False)


@serves(model.GetTask)
async def get(store: Store, ctx: RequestContext, request: model.GetTask) -> model.Task:
    keys, id = store.intent(ctx.tenant, request.intent), request.task
    query = together(
        _snapshot(keys, id, await _scope_of(store, keys, id)),
        records.arguments(keys, id),
        values.read(keys, records.result_field(id)),
    )
    joined, (found, arguments, result) = await current_state.read_with_groups(store, keys, query)
    shown = task_views.current(keys.id, _under(found, joined), arguments, store.now())
    return replace(shown, result=task_views.result(shown, found, result))


@serves(model.ListTasks)
async def page(store: Store, ctx: RequestContext, request: model.ListTasks) -> Page[model.Task]:
    """A task that changes state between pages may be listed twice, or not at all."""
    keys = store.intent(ctx.tenant, request.intent)
    versions = (request.version, request.version) if request.version else ()
    spans = records.spans(records.LIVE if request.live else list(Family), request.scope, *versions)
    if request.live or request.version:
        path = await current_state.read(store, keys, fences.along(keys, request.scope))
        unlisted = records.ROOTS if request.version else [Family.ENDED_ROOT]
        spans += records.to_restart(path, request.scope, unlisted, before=request.version)
    spans = index.resume([records.children(request.parent)] if request.parent else spans, request.cursor)
    reach = min(request.limit, _PAGE)
    query = together(intents.existing_head(keys), records.indexed(keys, spans, reach + 1))
    _, rows = await store.read(keys.partition, query)

    async def load(listed: Sequence[tuple[str, str]]) -> list[model.Task | None]:
        details = together(
            task_lifecycle.snapshots(keys, listed), each([records.arguments(keys, id) for id, _ in listed])
        )
        joined, (found, arguments) = await current_state.read_with_groups(store, keys, details)
        return [
            task_views.current(keys.id, _under(snapshot, joined), given, store.now()) if snapshot else None
            for snapshot, given in zip(found, arguments, strict=True)
        ]

    listed = [(stored.record.id, stored.record.scope) for _, stored in rows[:reach]]
    taken = limits.fit(await paging.leading_in_batches(listed, load))
    matching = [task for task in taken if task and _matches(request, task)]
    return Page(matching, index.cursor_after(rows, len(taken)))


@serves(model.CountTasks)
async def count(store: Store, ctx: RequestContext, request: model.CountTasks) -> model.TaskCounts:
    keys, scope = store.intent(ctx.tenant, request.intent), request.scope
    query = together(intents.existing_head(keys), fences.along(keys, scope))
    _, path = await current_state.read(store, keys, query)
    waiting = records.still_wanted(path, scope)
    groups_of_spans = waiting, records.spans([Family.RUNNING], scope), records.spans(list(Family), scope)
    counts = each([records.count(keys, spans) for spans in groups_of_spans])
    queued, running, total = await store.read(keys.partition, counts)
    return model.TaskCounts(queued, running, total - queued - running)


def _scope_snapshot(
    keys: IntentKeys, ctx: RequestContext, request: model.Submit | model.Adopt, scope: str
) -> Query[ScopeSnapshot]:
    parent = request.parent
    if parent is None and ctx.principal.role is Role.WORKER:
        raise Forbidden("a worker queues and adopts tasks through its run, with `run.spawn` and `run.adopt`")
    authorization = runs.authorization(keys, ctx.actor, parent, scope) if parent else constant(None)
    return build(
        ScopeSnapshot, intents.state(keys, scope), authorization, intents.past_version(keys, request.version)
    )


def _snapshot(keys: IntentKeys, id: str, scope: str) -> Query[TaskSnapshot]:
    def required(found: list[TaskSnapshot | None]) -> TaskSnapshot:
        if found[0] is None:
            raise _missing(keys, id)
        return found[0]

    return task_lifecycle.snapshots(keys, [(id, scope)]).map(required)


async def _scope_of(store: Store, keys: IntentKeys, id: str) -> str:
    epoch, stored = await store.read(keys.partition, together(intents.epoch(keys), records.task(keys, id)))
    if stored is None:
        raise intents.missing(keys) if epoch is None else _missing(keys, id)
    return stored.record.scope


def _under(found: TaskSnapshot, joined: Sequence[groups.Membership]) -> TaskSnapshot:
    return replace(found, path=found.path + groups.as_fences(joined))


def _matches(request: model.ListTasks, task: model.Task) -> bool:
    in_place = request.version in (None, task.version) and scopes.covers(request.scope, task.scope)
    return in_place and not (request.live and task.state in model.ENDED)


def _missing(keys: IntentKeys, id: str) -> NotFound:
    return NotFound(f"intent {keys.id!r} has no task {id!r}")
