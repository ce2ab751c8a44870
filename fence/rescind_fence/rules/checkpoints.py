"""Who may save a step or a checkpoint, and whose result counts when two runs do."""

from typing import Any, NamedTuple

from msgspec.structs import replace

from rescind_fence import limits
from rescind_fence.errors import Forbidden
from rescind_fence.model.artifacts import ArtifactKind
from rescind_fence.model.checkpoints import CheckpointOwner, Kind, Save, Saved
from rescind_fence.model.history import EventKind
from rescind_fence.model.refusals import ReasonCode, refuse
from rescind_fence.model.runs import Authority
from rescind_fence.records import artifacts, history, runs
from rescind_fence.records import checkpoints as records
from rescind_fence.records.checkpoints import Item
from rescind_fence.records.runs import Mark, Run, RunState
from rescind_fence.rules import artifacts as artifact_rules
from rescind_fence.rules import runs as run_rules
from rescind_fence.transactions import IntentKeys, Plan, RequestContext, Stored, Txn
from rescind_fence.transactions.steps import Equals


class Saving(NamedTuple):
    run: Stored[Run] | None
    lease: str | None
    latest: Stored[Item] | None
    # For a step that declared what it depends on.
    graph: tuple[artifacts.View, Stored[artifacts.Node] | None] | None


def owner_of(request: Save) -> CheckpointOwner:
    return CheckpointOwner(request.authority.intent, request.authority.mandate.task, request.scope)


def item(authority: Authority, scope: str, kind: Kind, name: str, value: Any, now: int) -> Item:
    sender = authority.mandate.task or authority.run
    return Item(value, kind, name, authority.intent, authority.version, authority.epoch, scope, sender, now)


def save(keys: IntentKeys, ctx: RequestContext, request: Save, found: Saving, now: int) -> Plan[Saved]:
    """A revoked run may save until its work passes to another: what it saves grants nothing."""
    authority = request.authority
    if found.run is None or (run := run_rules.held_by(ctx, found.run.record)).state is not RunState.RUNNING:
        return Plan(Saved(refuse(ReasonCode.RUN_ENDED, f"run {authority.run} has ended")))
    if run.authority != authority:
        raise Forbidden(f"run {authority.run} was not issued with this authority")
    if found.lease != authority.lease:
        return Plan(Saved(refuse(ReasonCode.LEASE_LOST, "the run's lease has expired")))
    before = found.latest if found.latest and found.latest.record.version == authority.version else None
    if before and request.label.step and _stands(before.record, request):
        return Plan(Saved(earlier=before.record.recalled(stale=False, reusable=True)))
    if before and before.record.epoch > authority.epoch:
        return Plan(Saved(refuse(ReasonCode.RUN_ENDED, "a later run has saved this checkpoint since")))

    kind, name = request.label.kind, request.label.name
    made = replace(item(authority, request.scope, kind, name, request.value, now), read=request.read)
    txn, owner = Txn(), owner_of(request)
    if found.graph and request.depends_on:
        view, earlier = found.graph
        names = limits.digest(run.actor, ctx.request)[:16], records.slot(owner, request.label), name
        digest = limits.digest(request.value)
        node = artifact_rules.new(
            view, authority, request.scope, names, ArtifactKind.STEP, digest, request.depends_on, now
        )
        txn = artifacts.save(keys, earlier, replace(node, depth=limits.ARTIFACT_DEPTH))
        made = replace(made, depends_on=request.depends_on, inputs=request.inputs, artifact=node.id)
    txn.include(records.save(keys, owner, request.label, before, made))
    txn.include(runs.save(keys, found.run, replace(run, mark=Mark(name, now))))
    txn.require(
        Equals(keys.partition.lease(keys.tenant, run.actor, authority.session), None, authority.lease)
    )
    details: dict[str, Any] = run_rules.named(authority) | {kind.value: name}
    txn.write(history.append(keys, ctx, now, EventKind.CHECKPOINTED, made, **details))
    return Plan(Saved(artifact=made.artifact), txn, remember=True)


def _stands(earlier: Item, request: Save) -> bool:
    """Another run has finished the same step, and its result is not the one that this run found invalid."""
    return earlier.inputs == request.inputs and not (
        request.replaces and earlier.artifact == request.replaces
    )
