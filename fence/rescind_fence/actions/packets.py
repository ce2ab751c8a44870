"""Gathering progress and packets. Every read is bounded, whatever the size of the intent."""

from collections.abc import Sequence
from typing import Any

from msgspec.structs import replace

from rescind_fence import limits, scopes, timestamps
from rescind_fence.actions import artifact_validity, artifacts, inbox, intent_status, outstanding
from rescind_fence.actions import notes as note_actions
from rescind_fence.actions import policy as policy_actions
from rescind_fence.actions import tasks as task_actions
from rescind_fence.actions.registry import serves
from rescind_fence.model import differences
from rescind_fence.model.artifacts import Artifact, ArtifactKind, ListArtifacts
from rescind_fence.model.inbox import ListInbox, RequestState
from rescind_fence.model.intents import StopKind
from rescind_fence.model.notes import Ledger, PlanStep
from rescind_fence.model.operations import State
from rescind_fence.model.packets import GetPacket, GetProgress, Packet, Progress
from rescind_fence.model.tasks import ListTasks
from rescind_fence.records import artifacts as artifact_records
from rescind_fence.records import (
    fences,
    history,
    intents,
    notes,
    operations,
    recovery,
    tasks,
    unfenced,
    unfenced_placeholders,
)
from rescind_fence.records.ledger import Bucket, Record
from rescind_fence.rules import notes as note_rules
from rescind_fence.rules import packets as rules
from rescind_fence.rules import progress as progress_rules
from rescind_fence.store.store import Store
from rescind_fence.transactions import IntentKeys, RequestContext, each, index, queries, together, values
from rescind_fence.transactions.steps import Span

_ENOUGH = rules.ITEMS + 1
_RECENT = 100
_JUDGED = 1000


@serves(GetProgress)
async def progress(store: Store, ctx: RequestContext, request: GetProgress) -> Progress:
    return progress_rules.progress(await _snapshot(store, ctx, store.intent(ctx.tenant, request.intent)))


@serves(GetPacket)
async def packet(store: Store, ctx: RequestContext, request: GetPacket) -> Packet:
    keys, now = store.intent(ctx.tenant, request.intent), store.now()
    skips, length = await store.read(keys.partition, together(history.skips(keys), history.length(keys)))
    sequence = skips.sequence(length)
    snapshot = await _snapshot(store, ctx, keys)
    intent = snapshot.intent
    cleanup_spans = [index.at(f"cleanup.{how}", scopes.ROOT) for how in ("pending", "failed")]
    query = together(
        artifact_records.view(keys, intent.version),
        intents.past_version(keys, intent.version - 1),
        each([queries.count(keys.index, span) for span in cleanup_spans]),
        each([operations.call_values(keys, record.key, record.deciding) for record in snapshot.landed]),
    )
    view, before, cleanups, given = await store.read(keys.partition, query)
    constraints = await note_actions.versioned(store, keys, intent, 0, _ENOUGH)
    work = ListArtifacts(
        keys.id, [ArtifactKind.CANDIDATE, ArtifactKind.PLAN, ArtifactKind.RESULT], limit=_RECENT
    )
    live = await task_actions.page(store, ctx, ListTasks(keys.id, live=True))
    found = rules.PacketInputs(
        snapshot=snapshot,
        change=differences.between(before, intent) if before else None,
        unmet=[
            await artifact_validity.unverified(store, keys, view, "", [check]) for check in intent.done_when
        ],
        policy=view.policy,
        rules=await policy_actions.rulebook(store, keys.tenant, view.policy),
        constraints=constraints + await _notes(store, keys, notes.unexpired(now), 2 * limits.CONSTRAINTS),
        resources=await _notes(store, keys, notes.listing(Ledger.STATE), _ENOUGH),
        values=[(arguments and arguments[0], result and result[0]) for arguments, result in given],
        recent_requests=(await inbox.page(store, ctx, ListInbox(keys.id, list(RequestState), _RECENT))).items,
        checks=await _checks(store, ctx, keys),
        waiting_tasks=[task for task in live if task.waiting_for],
        cleanups_pending=cleanups[0],
        cleanups_failed=cleanups[1],
        choices=await _notes(store, keys, notes.listing(Ledger.DECISIONS), _ENOUGH),
        work=(await artifacts.page(store, ctx, work)).items,
    )
    return rules.packet(found, timestamps.to_date(now), sequence)


async def _snapshot(store: Store, ctx: RequestContext, keys: IntentKeys) -> progress_rules.ProgressSnapshot:
    intent = await intent_status.intent(store, keys)
    query = together(operations.tally(keys, scopes.ROOT, index.EVER), fences.along(keys, scopes.ROOT))
    tally, path = await store.read(keys.partition, query)
    failed = await store.read(
        keys.partition, tasks.indexed(keys, [tasks.failed(fences.min_version(path))], _ENOUGH)
    )
    landed = await _operations(store, keys, progress_rules.LANDED)
    in_doubt = await _operations(store, keys, progress_rules.IN_DOUBT)
    doubt, outside = await store.read(
        keys.partition, together(recovery.doubt(keys), unfenced.names(keys, scopes.ROOT, index.EVER))
    )
    still_open = await outstanding.read(store, keys, intent.epoch, tally, landed)
    return progress_rules.ProgressSnapshot(
        intent,
        *await _steps(store, keys, [*landed, *in_doubt]),
        landed=landed[:_ENOUGH],
        in_doubt=in_doubt[:_ENOUGH],
        landed_count=sum(count for bucket, count in tally.items() if bucket.state in progress_rules.LANDED),
        in_doubt_count=sum(
            count for bucket, count in tally.items() if bucket.state in progress_rules.IN_DOUBT
        )
        - tally[Bucket.FAILED],
        open_requests=(await inbox.page(store, ctx, ListInbox(keys.id))).items,
        waits=await _notes(store, keys, notes.OPEN_WAITS, _ENOUGH),
        failed_tasks=[stored.record for _, stored in failed],
        incomplete=doubt is not None,
        failed_count=tally[Bucket.FAILED],
        unfenced=outside,
        outstanding=replace(still_open, incomplete=doubt is not None, unfenced=outside),
    )


async def _steps(store: Store, keys: IntentKeys, writes: list[Record]) -> tuple[list[PlanStep], bool, bool]:
    """With whether a plan is out of date, and whether there are more plans."""
    recent = await _notes(store, keys, notes.listing(Ledger.PLANS), _RECENT + 1)
    root = await store.read(keys.partition, notes.note(keys, Ledger.PLANS, note_rules.plan_id(scopes.ROOT)))
    by_scope = {plan.scope: plan for plan in (*recent[:_RECENT], *([root.record] if root else []))}
    plans = [by_scope[scope] for scope in sorted(by_scope)]
    query = together(
        artifact_records.view(keys, None), each([fences.along(keys, plan.scope) for plan in plans])
    )
    view, paths = await store.read(keys.partition, query)
    ids = [step.artifact for plan in plans for step in plan.steps if step.artifact][:_JUDGED]
    nodes = await store.read(keys.partition, each([artifact_records.node(keys, id) for id in ids]))
    known = [node for node in nodes if node]
    assessed = await artifact_validity.assess(store, keys, view, known)
    verdicts = {node.id: verdict for node, verdict in zip(known, assessed, strict=True)}
    performed = {node.id: node.depends_on.operations for node in known}
    unread = sorted({key for named in performed.values() for key in named} - {w.key for w in writes})
    more = await store.read(keys.partition, each([operations.operation(keys, k) for k in unread[:_JUDGED]]))
    writes = [*writes, *(stored.record for stored in more if stored)]
    steps, outdated = list[PlanStep](), False
    for plan, path in zip(plans, paths, strict=True):
        fate = fences.fate(path, plan.version)
        outdated |= fate is StopKind.SUPERSEDED
        # Beside an amended scope, a plan's own version is still what its steps answer to.
        current = progress_rules.steps_of(
            plan, path, verdicts if fate or plan.version == view.version.version else {}
        )
        steps += progress_rules.with_writes(plan, current, performed, writes)
    return steps, outdated, len(recent) > _RECENT


async def _operations(store: Store, keys: IntentKeys, states: Sequence[State]) -> list[Record]:
    spans = [index.at(bucket, scopes.ROOT) for bucket in operations.LISTED if bucket.state in states]
    # One that was retried across epochs is also listed under the states that it used to have.
    rows = await store.read(keys.partition, operations.indexed(keys, spans, _RECENT))
    found = {stored.record.key: stored.record for _, stored in rows}.values()
    listed = (r for r in found if not (r.deciding.failed or unfenced_placeholders.is_one(r)))
    return [record for record in listed if record.deciding.state in states]


async def _checks(store: Store, ctx: RequestContext, keys: IntentKeys) -> list[Artifact]:
    request = ListArtifacts(keys.id, [ArtifactKind.VERIFICATION, ArtifactKind.EVIDENCE], limit=5 * _RECENT)
    found = (await artifacts.page(store, ctx, request)).items[:_ENOUGH]
    bodies = await store.read(
        keys.partition, each([values.read(keys, artifact_records.value_field(a.id)) for a in found])
    )
    return [replace(item, value=body[0] if body else None) for item, body in zip(found, bodies, strict=True)]


async def _notes(store: Store, keys: IntentKeys, span: Span, most: int) -> list[Any]:
    return [note for _, note in await store.read(keys.partition, notes.listed(keys, [span], most))]
