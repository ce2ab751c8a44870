"""Who may save a step or a checkpoint, and whose word stands."""

from typing import Any, NamedTuple

from msgspec.structs import replace

from rescind_fence.errors import Forbidden
from rescind_fence.history import records as history
from rescind_fence.history.model import EventKind
from rescind_fence.kept import records
from rescind_fence.kept.model import Kind, Save, Saved, Shelf
from rescind_fence.kept.records import Item
from rescind_fence.refusals import ReasonCode, refuse
from rescind_fence.runs import records as runs
from rescind_fence.runs import rules as run_rules
from rescind_fence.runs.model import Authority
from rescind_fence.runs.records import Mark, Run, RunState
from rescind_fence.store.codec import Stored
from rescind_fence.store.keys import IntentKeys
from rescind_fence.store.origin import Origin
from rescind_fence.store.txn import Equals, Plan


class Saving(NamedTuple):
    run: Stored[Run] | None
    lease: str | None
    latest: Stored[Item] | None


def shelf_of(request: Save) -> Shelf:
    return Shelf(request.authority.intent, request.authority.mandate.task, request.scope)


def item(authority: Authority, scope: str, kind: Kind, name: str, value: Any, now: int) -> Item:
    sender = authority.mandate.task or authority.run
    return Item(value, kind, name, authority.intent, authority.version, authority.epoch, scope, sender, now)


def save(keys: IntentKeys, origin: Origin, request: Save, found: Saving, now: int) -> Plan[Saved]:
    """A revoked run may save until its work passes to another: what it saves grants nothing."""
    authority = request.authority
    if (
        found.run is None
        or (run := run_rules.held_by(origin, found.run.record)).state is not RunState.RUNNING
    ):
        return Plan(Saved(refuse(ReasonCode.RUN_ENDED, f"run {authority.run} has ended")))
    if run.authority != authority:
        raise Forbidden(f"run {authority.run} was not issued with this authority")
    if found.lease != authority.lease:
        return Plan(Saved(refuse(ReasonCode.LEASE_LOST, "the run's lease has expired")))
    before = found.latest if found.latest and found.latest.record.version == authority.version else None
    if before and request.label.step:
        return Plan(Saved(earlier=before.record.recalled(stale=False)))
    if before and before.record.epoch > authority.epoch:
        return Plan(Saved(refuse(ReasonCode.RUN_ENDED, "a later run has saved this checkpoint since")))

    kind, name = request.label.kind, request.label.name
    made = replace(item(authority, request.scope, kind, name, request.value, now), read=request.read)
    txn = records.save(keys, shelf_of(request), request.label, before, made)
    txn.include(runs.save(keys, found.run, replace(run, mark=Mark(name, now))))
    txn.require(
        Equals(keys.partition.lease(keys.tenant, run.actor, authority.session), None, authority.lease)
    )
    details: dict[str, Any] = run_rules.named(authority) | {kind.value: name}
    txn.write(history.append(keys, origin, now, EventKind.CHECKPOINTED, made, **details))
    return Plan(Saved(), txn, remember=True)
