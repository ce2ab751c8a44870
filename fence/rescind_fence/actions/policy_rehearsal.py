"""What a policy would have said to the operations that were admitted lately. It changes nothing."""

import asyncio

from rescind_fence.actions import operation_search
from rescind_fence.actions.registry import serves
from rescind_fence.model.operation_search import SearchOperations
from rescind_fence.model.operations import FoundOperation
from rescind_fence.model.policy import Objection, Rehearsal, RehearsePolicy
from rescind_fence.model.refusals import ReasonCode
from rescind_fence.policy import file
from rescind_fence.policy import rulebook as rules
from rescind_fence.records import intents, operations
from rescind_fence.store.store import Store
from rescind_fence.transactions import RequestContext, together, values
from rescind_fence.transactions.tombstones import unless_archived


@serves(RehearsePolicy)
async def rehearse(store: Store, ctx: RequestContext, request: RehearsePolicy) -> Rehearsal:
    book = await asyncio.to_thread(file.parse, request.text)
    page = await operation_search.search(
        store, ctx, SearchOperations(since=request.since, cursor=request.cursor)
    )
    tenant = ctx.tenant
    found = await asyncio.gather(
        *(unless_archived(store.intent(tenant, e.intent), _try(store, tenant, book, e)) for e in page)
    )
    return Rehearsal(len(page), [objection for objection in found if objection], page.cursor)


async def _try(store: Store, tenant: str, book: rules.Rulebook, entry: FoundOperation) -> Objection | None:
    keys = store.intent(tenant, entry.intent)
    query = together(operations.operation(keys, entry.key), intents.numbered(keys, entry.version))
    stored, (_, version) = await store.read(keys.partition, query)
    assert stored is not None  # An operation goes only with its whole intent.
    attempt = stored.record.attempts[entry.attempt - 1]
    arguments = await store.read(
        keys.partition, values.read(keys, operations.arguments_field(entry.key, attempt))
    )
    given = arguments[0] if arguments else {}
    facts = rules.facts(attempt.effect, given, attempt.scope, keys.id, version, attempt.state_bound)
    ruling, unfit = rules.rule(book, facts), rules.uncertified(book, facts, attempt.worker_class)
    unchecked = [] if attempt.cleanup else [check for check in ruling.checks if check not in attempt.checks]
    objections = (
        (ReasonCode.BLOCKED_BY_POLICY, ruling.denial),
        (unfit.reason_code, unfit.message) if unfit else ("", ""),
        (ReasonCode.VERIFICATION_REQUIRED, f"it needs the check {unchecked[0]!r}" if unchecked else ""),
        (ReasonCode.APPROVAL_REQUIRED, "" if attempt.approval else ruling.approval),
    )
    return next((Objection(keys.id, entry.key, entry.effect, *said) for said in objections if said[1]), None)
