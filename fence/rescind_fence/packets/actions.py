"""Gathering progress and packets. Every read is bounded, whatever the size of the intent."""

from collections.abc import Sequence
from typing import Any

from msgspec.structs import replace

from rescind_fence import moments, scopes
from rescind_fence.artifacts import actions as artifacts
from rescind_fence.artifacts import records as artifact_records
from rescind_fence.artifacts.model import Artifact, ArtifactKind, ListArtifacts
from rescind_fence.history import records as history
from rescind_fence.inbox import actions as inbox
from rescind_fence.inbox.model import ListInbox, MatterState
from rescind_fence.intents import fences, reading
from rescind_fence.notes import actions as note_actions
from rescind_fence.notes import records as notes
from rescind_fence.notes.model import Ledger, PlanStep
from rescind_fence.operations import ledger
from rescind_fence.operations import records as operations
from rescind_fence.operations.ledger import Bucket
from rescind_fence.operations.model import OperationEntry, State
from rescind_fence.packets import rules
from rescind_fence.packets.model import GetPacket, GetProgress, Packet, Progress
from rescind_fence.store import index, values
from rescind_fence.store.keys import IntentKeys
from rescind_fence.store.origin import Origin
from rescind_fence.store.store import Store
from rescind_fence.store.txn import Span, each

_ENOUGH = rules.ITEMS + 1
# How far back a packet looks for what is still open among what is not.
_RECENT = 100


async def progress(store: Store, origin: Origin, request: GetProgress) -> Progress:
    keys = store.intent(origin.principal.tenant, request.intent)
    intent = await reading.intent(store, keys)
    tally = await store.read(keys.partition, operations.tally(keys, scopes.ROOT, index.EVER))
    landed, in_doubt = (
        sum(n for b, n in tally.items() if b.state in kind) for kind in (rules.LANDED, rules.IN_DOUBT)
    )
    writes = await _operations(store, keys, rules.LANDED) + await _operations(store, keys, rules.IN_DOUBT)
    return rules.progress(intent, await _steps(store, keys), writes, landed, in_doubt)


async def packet(store: Store, origin: Origin, request: GetPacket) -> Packet:
    keys, now = store.intent(origin.principal.tenant, request.intent), store.now()
    sequence = await store.read(keys.partition, history.length(keys))
    intent = await reading.intent(store, keys)
    constraints = await note_actions.versioned(store, keys, intent, 0, _ENOUGH)
    wanted = (ArtifactKind.CANDIDATE, ArtifactKind.PLAN, ArtifactKind.RESULT)
    found = rules.Dossier(
        intent=intent,
        steps=await _steps(store, keys),
        landed=await _operations(store, keys, rules.LANDED),
        in_doubt=await _operations(store, keys, rules.IN_DOUBT),
        constraints=constraints + await _notes(store, keys, notes.unexpired(now), 2 * _RECENT),
        resources=await _notes(store, keys, notes.listing(Ledger.STATE), _ENOUGH),
        choices=await _notes(store, keys, notes.listing(Ledger.DECISIONS), _ENOUGH),
        waits=await _notes(store, keys, notes.listing(Ledger.WAITS), _RECENT),
        matters=(await inbox.page(store, origin, ListInbox(keys.id, list(MatterState), _RECENT))).items,
        checks=await _checks(store, origin, keys),
        work=(await artifacts.page(store, origin, ListArtifacts(keys.id, list(wanted), limit=_RECENT))).items,
        policy=(await store.read(keys.partition, artifact_records.view(keys, intent.version))).policy,
    )
    return rules.packet(found, moments.to_date(now), sequence)


async def _steps(store: Store, keys: IntentKeys) -> list[PlanStep]:
    plans = sorted(
        await _notes(store, keys, notes.listing(Ledger.PLANS), _RECENT), key=lambda plan: plan.scope
    )
    paths = await store.read(keys.partition, each([fences.along(keys, plan.scope) for plan in plans]))
    return [step for plan, path in zip(plans, paths, strict=True) for step in rules.steps_of(plan, path)]


async def _operations(store: Store, keys: IntentKeys, states: Sequence[State]) -> list[OperationEntry]:
    spans = [index.at(bucket, scopes.ROOT) for bucket in Bucket if bucket.state in states]
    # One that was retried across epochs is also listed under the states that it used to have.
    rows = await store.read(keys.partition, operations.indexed(keys, spans, _RECENT))
    found = {stored.record.key: stored.record.deciding for _, stored in rows}
    return [ledger.entry(key, attempt) for key, attempt in found.items() if attempt.state in states][:_ENOUGH]


async def _checks(store: Store, origin: Origin, keys: IntentKeys) -> list[Artifact]:
    request = ListArtifacts(keys.id, [ArtifactKind.VERIFICATION, ArtifactKind.EVIDENCE], limit=5 * _RECENT)
    found = (await artifacts.page(store, origin, request)).items[:_ENOUGH]
    bodies = await store.read(
        keys.partition, each([values.read(keys, artifact_records.value_field(a.id)) for a in found])
    )
    return [replace(item, value=body[0] if body else None) for item, body in zip(found, bodies, strict=True)]


async def _notes(store: Store, keys: IntentKeys, span: Span, most: int) -> list[Any]:
    return [note for _, note in await store.read(keys.partition, notes.listed(keys, [span], most))]
