"""What follows a task or a run: its clean-ups one at a time, and letting a blocked task try again."""

from msgspec.structs import replace

from rescind_fence import wire
from rescind_fence.actions import undo
from rescind_fence.model import effect_checks
from rescind_fence.model.findings import Unknown
from rescind_fence.model.operations import Admit
from rescind_fence.model.tasks import ENDED, TaskState
from rescind_fence.records import cleanups as records
from rescind_fence.records import intents, operations, ownership, runs, tasks
from rescind_fence.rules import cleanups as rules
from rescind_fence.rules import undo as undo_rules
from rescind_fence.store.store import Store
from rescind_fence.transactions import IntentKeys, system, together, values
from rescind_fence.transactions.jobs import NEVER
from rescind_reconciler.checks.check import Ask
from rescind_reconciler.claims import Claim
from rescind_reconciler.pacing import Pacing

_OPERATIONS_SEEN = 64


async def review(store: Store, pacing: Pacing, claim: Claim) -> int | None:
    """Needs no guard on what it merely reads: any change to that wakes the job again."""
    keys, owner = store.intent(claim.job.tenant, claim.job.owner), claim.job.name
    cleanup = await store.read(keys.partition, records.next_of(keys, owner))
    registered = cleanup is not None and cleanup.record.progress is records.Progress.REGISTERED
    if cleanup and registered and await _may_begin(store, keys, cleanup.record):
        applied = await store.commit(keys.partition, rules.bring_due(keys, cleanup, store.now()))
        return NEVER if applied else store.now()

    kind, _, id = owner.partition(":")
    stored = await store.read(keys.partition, tasks.task(keys, id)) if kind == "task" else None
    if stored and stored.record.state is TaskState.BLOCKED:
        obstacles = ownership.obstacles(owner, stored.record.version)
        if await store.read(keys.partition, tasks.count(keys, obstacles)):
            return NEVER
        queued = replace(stored.record, state=TaskState.QUEUED, due=store.now())
        await store.commit(keys.partition, tasks.save(keys, stored, queued))
    return NEVER if cleanup else None


async def clean_up(store: Store, ask: Ask, pacing: Pacing, claim: Claim) -> bool | None:
    """Have one clean-up performed. Says whether its target gave an answer; None if it was not asked."""
    keys, key = store.intent(claim.job.tenant, claim.job.owner), claim.job.name
    query = together(
        records.cleanup(keys, key),
        operations.operation(keys, key),
        values.read(keys, records.arguments_field(key)),
        intents.head(keys),
    )
    stored, operation, arguments, head = await store.read(keys.partition, query)
    if stored is None or (cleanup := stored.record).progress is not records.Progress.DUE:
        await store.commit(keys.partition, claim.done())
        return None

    reply, progress = None, rules.verdict(cleanup, operation.record if operation else None)
    if progress is records.Progress.DUE and (undoes := cleanup.authority.mandate.undoes):
        progress = undo_rules.verdict(await store.read(keys.partition, operations.operation(keys, undoes)))
    if progress is records.Progress.DUE and head and head.erased_at:
        # A restore has brought the job back. Whether it was done is lost, so a person has to look.
        progress = records.Progress.FAILED
    if progress is records.Progress.DUE:
        effect, authority = cleanup.effect, cleanup.authority
        original, given, about = None, arguments[0] if arguments else {}, None
        if undoes := authority.mandate.undoes:
            original, given, about = await undo.original(store, keys, undoes)
        admit = Admit(authority, authority.scope, key, effect, given)
        asked = effect_checks.CleanupRequest(admit, pacing.answer_within / 1000, original)
        reply = await ask(
            keys.tenant,
            effect_checks.Question(wire.FORMAT, effect.name, effect.target, cleanup=asked, about=about),
        )
        operation = await store.read(keys.partition, operations.operation(keys, key))
        progress = rules.verdict(cleanup, operation.record if operation else None)

    txn, now = claim.done(), store.now()
    again = now + pacing.backoff(now - cleanup.due_since)
    if progress in (records.Progress.DONE, records.Progress.FAILED):
        txn.include(rules.end(keys, system(keys.tenant), stored, progress, now))
    else:
        txn.write(*records.schedule(keys, key, cleanup.effect.name, cleanup.effect.target, again))
    await store.commit(keys.partition, txn)
    return None if reply is None else not isinstance(reply.finding, Unknown)


async def _may_begin(store: Store, keys: IntentKeys, cleanup: records.CleanupJob) -> bool:
    """Its owner is over, and nothing that the owner started is still being looked into."""
    authority, version = cleanup.authority, cleanup.authority.version
    if authority.mandate.undoes:
        return True
    unsettled = [
        ownership.under(f, cleanup.owner, version, version) for f in (ownership.PENDING, ownership.UNSETTLED)
    ]
    query = together(
        tasks.task(keys, authority.mandate.task),
        runs.run(keys, authority.run),
        operations.indexed(keys, unsettled, _OPERATIONS_SEEN),
    )
    task, run, left = await store.read(keys.partition, query)
    if any(a.being_checked for _, stored in left for a in stored.record.attempts):
        return False
    if task is None:
        return run is None or not run.record.live
    moved_on = task.record.version > version and not task.record.run
    return moved_on or task.record.state in ENDED
