"""Telling a model how its tool calls ended. Each request reads a few records, however long the history."""

from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from rescind_fence import limits, scopes
from rescind_fence.actions import current_state
from rescind_fence.actions.registry import serves
from rescind_fence.model import call_outcomes as model
from rescind_fence.model.call_outcomes import Description, Outcome, Status
from rescind_fence.model.refusals import ReasonCode
from rescind_fence.model.runs import Authority, Ending
from rescind_fence.model.unfenced import OBSERVE_ONLY
from rescind_fence.records import call_links, operations, runs, unfenced
from rescind_fence.records.call_links import Links
from rescind_fence.records.ledger import Record
from rescind_fence.rules import call_outcomes as rules
from rescind_fence.rules import runs as run_rules
from rescind_fence.rules.briefings import Account, about_to_settle
from rescind_fence.store.store import Store
from rescind_fence.transactions import IntentKeys, Plan, RequestContext, Stored, each, index, together

_Operation = Stored[Record] | None


@serves(model.LinkCall)
async def link(store: Store, ctx: RequestContext, request: model.LinkCall) -> None:
    held = request.authority
    keys = store.intent(ctx.tenant, held.intent)

    def decide(found: tuple[runs.RunAuthorization, Stored[Links] | None, _Operation], now: int) -> Plan[None]:
        authorization, stored, operation = found
        if run_rules.judge(ctx.actor, held, authorization) and authorization.binding is None:
            # The gate will say why not, and put that in the history.
            return Plan(None)
        after = rules.linked(
            stored.record if stored else None, request, operation.record if operation else None
        )
        if stored and after == stored.record:
            return Plan(None)
        txn = call_links.save(keys, request.call, stored, after)
        txn.require(runs.bound(keys, ctx.actor, held))
        return Plan(None, txn)

    query = together(
        runs.authorization(keys, ctx.actor, held, request.scope),
        call_links.links(keys, request.call),
        operations.operation(keys, request.key),
    )
    await current_state.transact(store, keys, query, decide, ctx, essential=False)


@serves(model.ReadOutcomes)
async def outcomes(store: Store, ctx: RequestContext, request: model.ReadOutcomes) -> list[Outcome]:
    keys = await _own_intent(store, ctx, request.authority)
    outside = await store.read(keys.partition, unfenced.names(keys, scopes.ROOT, index.EVER))
    found, size = list[Outcome](), 0
    for call in request.calls:
        outcome = await _outcome(store, keys, ctx, request.authority, call, OBSERVE_ONLY in outside)
        if call.tool in outside or (len(outside) == limits.LISTED and not outcome.operations):
            # What its tool did, or handed on to be done, is not all in the ledger.
            outcome = replace(outcome, complete=False)
        size += len(limits.canonical([(made.text, made.result) for made in outcome.operations]))
        if found and size > limits.RESULT_BYTES:
            break
        found.append(outcome)
    return found


@serves(model.DescribeOperations)
async def describe(store: Store, ctx: RequestContext, request: model.DescribeOperations) -> list[Description]:
    keys = await _own_intent(store, ctx, request.authority)
    found = await store.read(keys.partition, each([operations.operation(keys, key) for key in request.keys]))
    accounts = await read_accounts(store, keys, ctx, [stored.record for stored in found if stored])
    return [rules.describe(account) for account in accounts]


@serves(model.MarkTold)
async def told(store: Store, ctx: RequestContext, request: model.MarkTold) -> None:
    held = request.authority
    keys = store.intent(ctx.tenant, held.intent)

    def decide(found: tuple[runs.RunAuthorization, list[_Operation]], now: int) -> Plan[None]:
        # What a stopped run's model has read says nothing of the model that takes over.
        if run_rules.judge(ctx.actor, held, found[0]):
            return Plan(None)
        txn = rules.told(keys, ctx, request, found[1], now)
        txn.require(*runs.still_authorized(keys, ctx.actor, held, request.scope))
        return Plan(None, txn if txn.writes else None)

    query = together(
        runs.authorization(keys, ctx.actor, held, request.scope),
        each([operations.operation(keys, told.key) for told in request.operations]),
    )
    await current_state.transact(store, keys, query, decide, ctx, essential=False)


async def _own_intent(store: Store, ctx: RequestContext, held: Authority) -> IntentKeys:
    keys = store.intent(ctx.tenant, held.intent)
    run_rules.require_issued(ctx.actor, held, await store.read(keys.partition, runs.run(keys, held.run)))
    return keys


async def _outcome(
    store: Store, keys: IntentKeys, ctx: RequestContext, held: Authority, call: model.Dangling, observed: bool
) -> Outcome:
    query = call_links.links(keys, call.call)
    stored = await store.read(keys.partition, query)
    known = stored.record if stored else Links()
    others = {call.run, *(link.run for link in known.links)} - {"", held.run}
    # First, since the ledger shows all that a run was admitted to do only once it can do no more.
    ends = await _ends(store, keys, others)
    linked = each([operations.operation(keys, link.key) for link in known.links])
    again, found, unlinked = await store.read(
        keys.partition, together(query, linked, call_links.links(keys, model.unlinked(call.tool)))
    )
    # A call of this tool that has no link may be this one, also in a later run that resumed it.
    untraced = unlinked is not None and any(link.version >= call.version for link in unlinked.record.links)
    pairs = zip(known.links, found, strict=True)
    met = {
        link.key: (link, record)
        for link, operation in pairs
        if (record := rules.as_met(link, operation.record if operation else None))
    }
    # Observe-only work runs under a new key where its own is taken.
    rekeyed = observed and any(link.earlier for link in known.links)
    records, described = [record for _, record in met.values()], []
    for (link, record), account in zip(
        met.values(), await read_accounts(store, keys, ctx, records), strict=True
    ):
        same = record.deciding.fingerprint == link.fingerprint and link.version >= call.version
        made = rules.describe(account, same=same and not rekeyed)
        whole = made.same and made.status is Status.DONE and len(met) == 1
        described.append(replace(made, result=account.result) if whole else made)
    running = again != stored or None in ends
    # A store that loses data revokes every lease, and it may have lost the link of a call that did run.
    accounted_for = bool(known.links) or (bool(call.run) and Ending.LEASE_LOST not in ends)
    return Outcome(
        tuple(described),
        complete=accounted_for and not (running or known.more or rekeyed or untraced),
        open=running or any(record.unresolved() or record.deciding.open for record in records),
        settling=again != stored or any(map(about_to_settle, records)),
    )


async def _ends(store: Store, keys: IntentKeys, ids: Iterable[str]) -> list[Ending | None]:
    """How each run came to be admitted to nothing more. None for one that still may be."""
    ends = list[Ending | None]()
    for stored in await store.read(keys.partition, each([runs.run(keys, id) for id in ids])):
        if stored is None or stored.record.state is runs.RunState.LOST:
            ends.append(Ending.LEASE_LOST)
        elif not (run := stored.record).live:
            ends.append(run.ending or Ending.STOPPED)
        else:
            query = runs.authorization(keys, run.actor, run.authority, run.authority.scope)
            refusal = run_rules.judge(run.actor, run.authority, await current_state.read(store, keys, query))
            lost = refusal and refusal.reason_code == ReasonCode.LEASE_LOST
            ends.append(Ending.LEASE_LOST if lost else Ending.STOPPED if refusal else None)
    return ends


async def read_accounts(
    store: Store, keys: IntentKeys, ctx: RequestContext, records: Sequence[Record]
) -> list[Account]:
    if not records:
        return []
    query = each([operations.call_values(keys, record.key, record.deciding) for record in records])
    reader, accounts = ctx.principal, []
    for record, values in zip(records, await store.read(keys.partition, query), strict=True):
        readable = reader.may_use(record.deciding.effect.name, record.deciding.effect.target)
        accounts.append(Account(record, *values) if readable else Account(record))
    return accounts
