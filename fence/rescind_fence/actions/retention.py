"""Finding intents that are done with, exporting them and removing them. Every read and write is bounded."""

from collections.abc import AsyncIterator, Sequence

from msgspec.structs import replace

from rescind_fence import scopes, timestamps
from rescind_fence.actions import current_state
from rescind_fence.errors import RescindError, Unavailable
from rescind_fence.forensics import export
from rescind_fence.records import (
    checkpoints,
    erasure,
    fences,
    history,
    intents,
    operations,
    receipts,
    recovery,
    tasks,
)
from rescind_fence.records import retention as records
from rescind_fence.rules import retention as rules
from rescind_fence.rules.groups import Account
from rescind_fence.store.store import Store
from rescind_fence.transactions import IntentKeys, PartitionKeys, Query, build, each, index, queries, together
from rescind_fence.transactions.jobs import Job, Kind
from rescind_fence.transactions.steps import Span

_BATCH = 64
_EVENTS = 256
# Few, since each may be large.
_VERSIONS = 8
_AFTER_A_REVOCATION: tuple[Kind, ...] = ("revocation", "quiet", "restart", "collect")


async def ended(store: Store, partition: PartitionKeys, before: int) -> AsyncIterator[IntentKeys]:
    """Intents that may have ended before a time. It goes by the listing, so an ending has nothing to add."""
    old_enough = Span(f"[{intents.listing('', timestamps.to_date(before))}", intents.LISTED.high)
    async for tenants in _batches(store, partition, partition.tenants, [Span("-", "+")]):
        for tenant in tenants:
            async for entries in _batches(store, partition, partition.intents(tenant), [old_enough]):
                batch = [IntentKeys(partition, tenant, index.name_in(entry)) for entry in entries]
                for keys in await _candidates(store, partition, batch, before):
                    yield keys


async def judge(store: Store, keys: IntentKeys, ended_before: int, quiet_since: int) -> rules.Verdict | None:
    # What a closed partition holds may not be the whole truth, and a removal cannot be taken back.
    if (await store.read(keys.partition, recovery.continuity(keys.partition))).closed:
        return None
    found = await current_state.read(store, keys, records.snapshot(keys))
    if not (ending := rules.ending(found.state.fences, ended_before)) or not rules.settled(found):
        return None
    assert found.state.head is not None
    # The next message would start afresh, without what an owner had set.
    if ending.idle and (
        rules.limited(found.state.head.current) or await store.read(keys.partition, records.limits_set(keys))
    ):
        return None
    tombstone = (
        await store.read(keys.partition, erasure.tombstone(keys)) if found.state.head.erased_at else None
    )
    if (erased := tombstone.record.erased if tombstone else None) and not erased.finished_at:
        return None
    joined = found.state.groups
    query = together(
        history.events(keys, found.events - 1, 1),
        receipts.tally(keys, ending),
        each([intents.revocation(keys, membership.epoch) for membership in joined]),
    )
    [last], tally, causes = await store.read(keys.partition, query)
    if timestamps.from_date(last.at) >= quiet_since or await _has_jobs(store, keys):
        return None
    eventful = Account(keys.id, ending, tally, found.state.fences).eventful
    stopped = zip(joined, causes, strict=True)
    counted_in = {m.group for m, cause in stopped if cause and (cause.group == m.group or eventful)}
    return rules.Verdict(found, ending, tally, counted_in, eventful, erased)


async def exported(store: Store, keys: IntentKeys, verdict: rules.Verdict) -> AsyncIterator[str]:
    """The intent as it was judged, as `rescind export` prints it, some lines at a time."""
    found = verdict.snapshot
    assert found.state.head is not None
    latest = found.state.head.current.version
    yield export.line(export.Header(export.FORMAT, keys.tenant, keys.id))
    for first in range(1, latest + 1, _VERSIONS):
        numbers = range(first, min(first + _VERSIONS, latest + 1))
        versions = await store.read(keys.partition, each([intents.numbered(keys, n) for n in numbers]))
        yield "".join(export.line(version) for _, version in versions)
    for after in range(0, found.events, _EVENTS):
        events = await store.read(
            keys.partition, history.events(keys, after, min(_EVENTS, found.events - after))
        )
        yield "".join(export.line(replace(e, sequence=found.skips.sequence(e.sequence))) for e in events)
    yield export.line(export.End(latest, found.events))


async def outdated(store: Store, keys: IntentKeys, verdict: rules.Verdict, file: str) -> bool:
    """No tombstone names this file, and none ever will, whichever replica is at work on the intent."""
    gone, events = await store.read(keys.partition, together(records.tombstone(keys), history.length(keys)))
    return gone.file != file if gone and not gone.kept else events > verdict.snapshot.events


async def clear_away(store: Store, keys: IntentKeys) -> bool:
    """One step of what follows `rules.archive_intent`. Says whether there is more to do."""
    batch = await store.read(keys.partition, leftovers(keys))
    await store.commit(keys.partition, rules.clear_away(keys, batch))
    return any(batch)


def leftovers(keys: IntentKeys) -> Query[rules.Leftovers]:
    left = records.leftovers(keys)
    return build(
        rules.Leftovers,
        operations.indexed(left, records.OPERATIONS, _BATCH),
        tasks.indexed(left, records.TASKS, _BATCH),
        *(
            queries.members(left.index, [span], _BATCH)
            for span in (intents.REVOCATIONS, checkpoints.MAILBOXES)
        ),
    )


async def _candidates(
    store: Store, partition: PartitionKeys, batch: list[IntentKeys], before: int
) -> list[IntentKeys]:
    try:
        paths = await store.read(partition, each([fences.along(keys, scopes.ROOT) for keys in batch]))
    except Unavailable:
        raise
    except RescindError:
        # One of them is damaged. Judged singly, it is named and holds up no other.
        return batch
    return [keys for keys, path in zip(batch, paths, strict=True) if rules.ending(path, before)]


async def _has_jobs(store: Store, keys: IntentKeys) -> bool:
    """Of the kinds that may yet write to it. The rest find it gone, and end."""
    partition = keys.partition
    async for entries in _batches(store, partition, keys.index, [intents.REVOCATIONS]):
        jobs = [Job.of(kind, keys, index.split(e)[3]) for e in entries for kind in _AFTER_A_REVOCATION]
        if await store.read(partition, records.any_scheduled(keys, jobs)):
            return True
    async for entries in _batches(store, partition, keys.index, records.OPERATIONS):
        found = await store.read(
            partition, each([operations.operation(keys, index.split(e)[3]) for e in entries])
        )
        ledger = [stored.record for stored in found if stored]
        jobs = [Job.of("undone", keys, record.key) for record in ledger if record.deciding.undoes]
        if any(map(operations.next_look, ledger)):
            return True
        if await store.read(partition, records.any_scheduled(keys, jobs)):
            return True
    return False


async def _batches(
    store: Store, partition: PartitionKeys, key: str, spans: Sequence[Span]
) -> AsyncIterator[list[str]]:
    while found := await store.read(partition, queries.members(key, spans, _BATCH)):
        yield found
        if len(found) < _BATCH:
            return
        at = next((n for n, span in enumerate(spans[:-1]) if index.within(span, found[-1])), len(spans) - 1)
        spans = [Span(f"({found[-1]}", spans[at].high), *spans[at + 1 :]]
