"""Queueing tasks, and what a child may be given: less than its parent has, and never more."""

from collections.abc import Sequence
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from rescind_fence import encoding, limits, timestamps
from rescind_fence.errors import Conflict, Forbidden, Invalid
from rescind_fence.model.budgets import pot_for
from rescind_fence.model.history import EventKind
from rescind_fence.model.intents import SUSPENSIONS, StopKind, Version
from rescind_fence.model.refusals import Decision
from rescind_fence.model.runs import Authority, TaskCall
from rescind_fence.model.tasks import Adopt, Submit, Submitted, TaskState, Terms
from rescind_fence.records import budgets, fences, group_summaries, groups, history, intents, runs
from rescind_fence.records import tasks as records
from rescind_fence.records.budgets import PotBalance
from rescind_fence.records.tasks import Arguments, Record
from rescind_fence.rules import budgets as budget_rules
from rescind_fence.rules import runs as run_rules
from rescind_fence.rules import task_lifecycle, task_views
from rescind_fence.rules.task_lifecycle import TaskSnapshot
from rescind_fence.transactions import IntentKeys, Plan, RequestContext, Stored, Txn
from rescind_fence.transactions.steps import Guard, Put


class ScopeSnapshot(Struct, frozen=True):
    """What decides whether work may be queued in a scope: the intent, and the parent's authorization."""

    state: intents.State
    parent: runs.RunAuthorization | None
    # The version asked for, unless that is the latest.
    past: Version | None


class SubmitSnapshot(Struct, frozen=True):
    in_scope: ScopeSnapshot
    # For each task of the batch, what is there already under its id.
    existing: list[tuple[Stored[Record] | None, Arguments]]
    # Every pot of the intent, and of each task above that has a budget.
    balances: list[PotBalance]


def submit(
    keys: IntentKeys, ctx: RequestContext, request: Submit, found: SubmitSnapshot, now: int
) -> Plan[Submitted]:
    parent, terms = request.parent, _delegated(request.terms, request.parent)
    head, refusal, guards = _judge(keys, ctx, request, request.scope, found.in_scope)
    where, pot = history.Where(request.version, head.epoch, request.scope), pot_for(terms.speculative)
    there = [_as_it_stands(stored, request.scope, found.in_scope, now) for stored, _ in found.existing]
    fresh = [
        (id, call)
        for (id, call), task, (_, arguments) in zip(request.tasks, there, found.existing, strict=True)
        if refusal or _is_new(request, id, call, task, arguments)
    ]
    # The parent's own pot too, or a parent with nothing left could go on through a speculative child.
    pots = {pot, pot_for(parent.mandate.speculative) if parent else pot}
    if fresh and (refusal := refusal or budget_rules.shortfall([p for p in found.balances if p.pot in pots])):
        event = history.append(
            keys, ctx, now, EventKind.REFUSED, where, tasks=len(fresh), **refusal.details()
        )
        return Plan(Submitted(refusal=refusal), Txn(writes=[event]), remember=True)

    above = parent.mandate.accounts if parent else ()
    blank = Record("", "", request.version, request.scope, terms, _name(parent), above)
    needs = (found.in_scope.past or head.current).needs
    blank = replace(blank, due=now + timestamps.from_seconds(request.delay), needs=needs)
    txn = Txn(
        [*guards, *(guard for each in pots for guard in budgets.affords(keys, above, each))],
        fences.use(keys, request.scope),
    )
    txn.include(group_summaries.remove(keys, found.in_scope.state.summaries))
    if fresh and request.budget:
        _require_within_means(request, above, found.balances)
    made = {}
    for id, call in fresh:
        made[id] = replace(blank, id=id, name=call.name, accounts=(*above, id) if request.budget else above)
        txn.include(records.save(keys, None, made[id]))
        arguments_text = limits.document("the arguments", call.arguments, limits.ARGUMENTS_BYTES)
        txn.write(Put(keys.values, records.arguments_field(id), arguments_text))
        txn.write(*budgets.allow(keys, id, request.budget))

    first = there[0] or made[request.tasks[0][0]]
    given = found.existing[0][1].of(first) if there[0] else request.tasks[0][1].arguments
    answer = Submitted(task_views.plain(keys.id, first, given))
    if not fresh:
        return Plan(answer)
    details: dict[str, Any] = {
        "task": fresh[0][0],
        "name": fresh[0][1].name,
        "count": len(fresh),
        "parent": blank.parent,
    }
    txn.write(
        history.append(keys, ctx, now, EventKind.SUBMITTED, where, **{k: v for k, v in details.items() if v})
    )
    return Plan(answer, txn, remember=True)


def adopt(
    keys: IntentKeys,
    ctx: RequestContext,
    request: Adopt,
    found: tuple[ScopeSnapshot, TaskSnapshot, Arguments],
    now: int,
) -> Plan[Submitted]:
    in_scope, snapshot, arguments = found
    task, parent = snapshot.task, request.parent
    if parent:
        parent.check(task.scope)
    head, refusal, guards = _judge(keys, ctx, request, task.scope, in_scope)
    if refusal:
        return Plan(Submitted(refusal=refusal))
    if snapshot.fate is None or (snapshot.fate is StopKind.SUPERSEDED and task.terms.restart):
        return Plan(Submitted(task_views.current(keys.id, snapshot, arguments, now)))
    if snapshot.fate is StopKind.CANCELLED or task.state is TaskState.FAILED:
        how = "failed" if task.state is TaskState.FAILED else "was stopped for good"
        raise Conflict(
            f"task {task.id!r} {how}, so it cannot be adopted; queue a new one", head.current.version
        )

    version = in_scope.past or head.current
    adopted = (
        replace(task, version=request.version) if task.state is TaskState.SUCCEEDED else task.under(version)
    )
    if parent:
        own = (task.id,) if task.id in task.accounts else ()
        terms = _narrowed(task.terms, parent)
        adopted = replace(
            adopted, terms=terms, parent=_name(parent), accounts=(*parent.mandate.accounts, *own)
        )
        limits.count("budgets above the task", len(adopted.accounts), limits.TASK_DEPTH)
    if task.state is TaskState.CANCELLATION_BLOCKED:
        adopted = task_lifecycle.abandoned(adopted, now)
    if not adopted.run and task.state is not TaskState.SUCCEEDED:
        adopted = task_lifecycle.renewed(adopted, version, now)

    txn = records.save(keys, snapshot.stored, adopted)
    txn.require(*guards)
    where = history.Where(request.version, head.epoch, task.scope)
    details: dict[str, Any] = {"task": task.id, "was_version": task.version, "parent": adopted.parent}
    txn.write(history.append(keys, ctx, now, EventKind.ADOPTED, where, **details))
    return Plan(Submitted(task_views.plain(keys.id, adopted, arguments.of(adopted))), txn, remember=True)


def _judge(
    keys: IntentKeys, ctx: RequestContext, request: Submit | Adopt, scope: str, in_scope: ScopeSnapshot
) -> tuple[intents.Head, Decision | None, list[Guard]]:
    state, actor = in_scope.state, ctx.actor
    if (head := state.head) is None:
        raise intents.missing(keys)
    run_rules.require_made(keys, head, request.version)
    if request.parent and in_scope.parent:
        guards = runs.still_authorized(keys, actor, request.parent, scope)
        return head, run_rules.judge(actor, request.parent, in_scope.parent), guards
    # An owner may queue work during a pause. It waits there.
    path = [replace(f, hold=None) if f.hold and f.hold.kind in SUSPENSIONS else f for f in state.fences]
    guards = [intents.unchanged(keys, head), intents.in_time(keys)]
    guards += groups.not_stopped_since(keys, groups.generations(state.groups))
    return head, run_rules.closed(request.version, head.epoch, path), guards


def _as_it_stands(
    stored: Stored[Record] | None, scope: str, in_scope: ScopeSnapshot, now: int
) -> Record | None:
    """A root that a supersede has started again may not have been rewritten yet."""
    if stored is None or stored.record.scope != scope or in_scope.state.head is None:
        return stored.record if stored else None
    return task_lifecycle.settled(
        TaskSnapshot(stored, in_scope.state.fences, in_scope.state.head.current), stored.record, now
    )


def _is_new(request: Submit, id: str, call: TaskCall, task: Record | None, arguments: Arguments) -> bool:
    if task is None:
        return True
    same_call = (task.submitted_as or task.name) == call.name and any(
        _same_arguments(submitted, call.arguments) for submitted in arguments.submitted or ()
    )
    if not same_call or (task.version, task.scope) != (request.version, request.scope):
        raise Conflict(
            f"the task id {id!r} is taken by {task.name!r} of version {task.version}, "
            "with another call, scope or version"
        )
    return False


def _delegated(asked: Terms, parent: Authority | None) -> Terms:
    if parent is None:
        return asked
    allowed = parent.mandate.effects
    if allowed is not None and (more := [name for name in asked.effects or () if name not in allowed]):
        raise Forbidden(f"a child cannot be given the effect {more[0]!r}, which its parent does not have")
    if asked.ceiling and asked.ceiling.exceeds(parent.ceiling):
        raise Forbidden(f"a child cannot be given {asked.ceiling} authority; its parent has {parent.ceiling}")
    return _narrowed(asked, parent)


def _narrowed(terms: Terms, parent: Authority) -> Terms:
    effects, allowed = terms.effects, parent.mandate.effects
    if allowed is not None:
        effects = allowed if effects is None else tuple(name for name in effects if name in allowed)
    speculative = terms.speculative or parent.mandate.speculative
    ceiling = parent.ceiling.lesser(terms.ceiling)
    return replace(terms, effects=effects, ceiling=ceiling, speculative=speculative, restart=False)


def _require_within_means(request: Submit, above: Sequence[str], balances: Sequence[PotBalance]) -> None:
    if len(above) >= limits.TASK_DEPTH:
        raise Invalid(f"budgets can be nested {limits.TASK_DEPTH} deep")
    for pot, amount in request.budget.items():
        within = [balance for balance in balances if balance.pot is pot]
        if amount and (short := budget_rules.shortfall(within, budgets.scaled(amount))):
            raise Forbidden(f"a task cannot be given {amount:g}: {short.message}")


def _name(parent: Authority | None) -> str:
    return (parent.mandate.task or parent.run) if parent else ""


def _same_arguments(one: dict[str, Any], other: dict[str, Any]) -> bool:
    """Also if a deploy has added a parameter, and it is at its default."""
    shown = encoding.visible_arguments(one), encoding.visible_arguments(other)
    identities = {
        encoding.identity(stored) or limits.digest(given)
        for stored, given in zip((one, other), shown, strict=True)
    }
    optional = {*encoding.defaults(one), *encoding.defaults(other)} - (shown[0].keys() & shown[1].keys())
    first, second = ({name: part for name, part in each.items() if name not in optional} for each in shown)
    return first == second or len(identities) == 1
