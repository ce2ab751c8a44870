"""Which operation a tool call stands for, and what follows from a model's having been told of one."""

from collections.abc import Sequence
from typing import Any

from msgspec.structs import replace

from rescind_fence import scopes
from rescind_fence.model.briefings import Told
from rescind_fence.model.call_outcomes import Description, LinkCall, MarkTold, Status
from rescind_fence.model.history import EventKind
from rescind_fence.model.operations import Admission, Admit, State
from rescind_fence.records import call_links, history, ledger, operations, runs
from rescind_fence.records.call_links import Link, Links
from rescind_fence.records.ledger import Record
from rescind_fence.rules import briefings
from rescind_fence.rules import runs as run_rules
from rescind_fence.transactions import IntentKeys, Plan, RequestContext, Stored, Txn

_LINKS = 8
_STATUSES = {
    State.COMMITTED: Status.DONE,
    State.COMPENSATED: Status.UNDONE,
    State.NOT_COMMITTED: Status.NO_EFFECT,
}


def linked(before: Links | None, request: LinkCall, record: Record | None) -> Links:
    known = before if before and before.response == request.response else Links(response=request.response)
    held, earlier = request.authority, len(record.attempts) if record else 0
    new = Link(request.key, request.fingerprint, held.run, held.version, earlier)
    if any(replace(link, earlier=new.earlier) == new for link in known.links):
        return known
    links = (*known.links, new)
    return replace(known, links=links[-_LINKS:], more=known.more or len(links) > _LINKS)


def with_link(
    keys: IntentKeys,
    actor: str,
    request: Admit,
    fingerprint: str,
    before: Stored[Links] | None,
    record: Record | None,
    plan: Plan[Admission],
) -> Plan[Admission]:
    """Add a request's link to what the gate decided on it."""
    held, link, known = request.authority, request.link, before.record if before else None
    assert link is not None
    asked = LinkCall(held, request.scope, link.call, request.key, fingerprint, link.response)
    txn = plan.txn
    if (after := linked(known, asked, record)) != known:
        txn = txn or Txn()
        txn.include(call_links.save(keys, link.call, before, after))
        if (bound := runs.bound(keys, actor, held)) not in txn.guards:
            txn.require(bound)
    return Plan(replace(plan.answer, linked=True), txn, plan.remember)


def as_met(link: Link, record: Record | None) -> Record | None:
    """The operation, if the call made, replayed or retried it. A later call may have had its unused key."""
    if record is None:
        return None
    own = [attempt for attempt in record.attempts[link.earlier :] if attempt.run == link.run]
    earlier = [a for a in record.attempts[: link.earlier] if a.state is not State.NOT_COMMITTED]
    if not (own or earlier):
        return None
    if ledger.deciding([*earlier, *own]).state is State.NOT_COMMITTED:
        return replace(record, attempts=tuple(own))
    return record


def describe(account: briefings.Account, *, same: bool = True) -> Description:
    attempt = account.record.deciding
    status = Status.ERROR if attempt.failed else _STATUSES.get(attempt.state, Status.UNKNOWN)
    return Description(Told(account.record.key, attempt.state), status, briefings.line(account), same)


def told(
    keys: IntentKeys, ctx: RequestContext, request: MarkTold, found: Sequence[Stored[Record] | None], now: int
) -> Txn:
    txn, held = Txn(), request.authority
    states = {each.key: each.state for each in request.operations}
    for stored in {stored.record.key: stored for stored in found if stored}.values():
        record = stored.record
        if record.deciding.state is not states[record.key] or record.unresolved():
            continue
        # Work in a narrower scope speaks only for itself, so its siblings are still told.
        if not all(scopes.covers(request.scope, attempt.scope) for attempt in record.attempts):
            continue
        late = bool(record.unacknowledged())
        after = replace(record, unheard=False, acknowledged=record.acknowledged or late)
        if after != record:
            txn.include(operations.save(keys, stored, after))
        if late:
            where = history.Where(held.version, held.epoch, request.scope)
            details: dict[str, Any] = {"key": f"run {held.run}", "predecessor": record.key}
            details |= run_rules.named(held)
            txn.write(history.append(keys, ctx, now, EventKind.ACKNOWLEDGED, where, **details))
    return txn
