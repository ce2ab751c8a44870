"""Ending an intent, on an owner's word or on a root run's evidence."""

from typing import NamedTuple

from rescind_fence import scopes
from rescind_fence.actions import artifact_validity, current_state
from rescind_fence.actions import policy as policy_actions
from rescind_fence.actions.registry import serves
from rescind_fence.errors import Conflict
from rescind_fence.model.endings import End
from rescind_fence.model.intents import ACHIEVEMENTS, Intent, Level, StopKind
from rescind_fence.model.runs import Authority
from rescind_fence.records import artifacts, intents, operations, tasks
from rescind_fence.records import policy as policy_records
from rescind_fence.records.ledger import CLEANUP_EPOCH, UNSETTLED
from rescind_fence.rules import authors, inbox
from rescind_fence.rules import endings as rules
from rescind_fence.rules.intent_edit import Edit
from rescind_fence.store.store import Store
from rescind_fence.transactions import IntentKeys, Plan, Query, RequestContext, Txn, together
from rescind_fence.transactions.steps import Guard


class _Case(NamedTuple):
    state: intents.State
    reporter: authors.Author
    unsettled: int
    # For a run's report: what its postcondition lacks, and whether an owner has to confirm it.
    unverified: str = ""
    confirm: bool = False
    guards: tuple[Guard, ...] = ()


def unsettled(keys: IntentKeys) -> Query[int]:
    counts = operations.tally(keys, scopes.ROOT, CLEANUP_EPOCH)
    return counts.map(lambda found: sum(found[bucket] for bucket in UNSETTLED))


@serves(End)
async def end(store: Store, ctx: RequestContext, request: End) -> Intent:
    keys = store.intent(ctx.tenant, request.change.intent)
    authority, scope, kind = request.authority, request.change.scope, request.kind
    if authority:
        await _require_root(store, keys, authority)

    async def load() -> _Case:
        query = together(intents.state(keys, scope), authors.of(keys, ctx, authority, scope), unsettled(keys))
        case = _Case(*await current_state.read(store, keys, query))
        if authority is None or case.reporter.refusal or kind is StopKind.BLOCKED:
            return case
        view = await store.read(keys.partition, artifacts.view(keys, authority.version))
        checks = view.version.done_when if kind is StopKind.COMPLETED else ()
        unverified = await artifact_validity.unverified(store, keys, view, "", checks)
        book = await policy_actions.rulebook(store, keys.tenant, view.policy)
        guards = *artifacts.as_seen(keys, view), policy_records.still(keys, case.state.policy)
        return case._replace(unverified=unverified, confirm=book.confirm_endings, guards=guards)

    def decide(case: _Case, now: int) -> Plan[Intent]:
        edit = Edit(keys, ctx, request.change, case.state, now)
        if refusal := case.reporter.refusal:
            raise edit.conflict(f"cannot be ended by this run: {refusal.message}")
        behind = authority is not None and authority.version != edit.head.current.version
        # A task beside an amended scope cannot take up the new version, so its report goes to an owner.
        if authority and behind and not authority.mandate.task:
            raise edit.conflict(
                f"has changed since version {authority.version}, which is all that this run knows"
            )
        if case.unverified:
            raise edit.conflict(
                f"is not shown to be complete: {case.unverified}. Record it with `run.verify`"
            )
        confirm = case.confirm or (behind and kind is not StopKind.BLOCKED)
        if authority and confirm and not (kind in ACHIEVEMENTS and case.unsettled):
            fields = inbox.asked(ctx, authority, scope, request.change.reason, now)
            made = inbox.proposal(fields, edit.head.current, None, kind, request.remainder)
            plan = Plan(edit.view(), inbox.file(keys, ctx, made, edit.head.epoch, now), remember=True)
        else:
            plan = rules.end(
                edit, kind, request.remainder, authority.run if authority else None, case.unsettled
            )
        if plan.txn:
            case.reporter.guarded(plan.txn).require(*case.guards)
        # Even one that changed nothing is remembered, or its resend could end what was reopened since.
        return Plan(plan.answer, plan.txn or Txn(), remember=True)

    return await store.transact(keys.partition, load, decide, ctx, once=Intent)


async def _require_root(store: Store, keys: IntentKeys, authority: Authority) -> None:
    task = await store.read(keys.partition, tasks.task(keys, authority.mandate.task))
    if authority.mandate.speculative or (
        task and task.record.terms.ceiling in (Level.OBSERVE, Level.PROPOSE)
    ):
        raise Conflict("work that is speculative, or may only propose, cannot end or block the intent")
    if authority.scope or (task and task.record.parent):
        which = f"a run in scope {authority.scope!r}" if authority.scope else "a child task"
        raise Conflict(f"{which} cannot end or block the whole intent; only a root run can")
