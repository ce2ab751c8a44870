"""Gathers what is still open in an intent. Every read is bounded, whatever the size of the intent."""

from collections.abc import Iterable, Mapping

from rescind_fence import scopes
from rescind_fence.model.operations import State
from rescind_fence.model.outstanding import Outstanding, Setback
from rescind_fence.records import cleanups, failed_undos, ledger, operations, ownership, runs
from rescind_fence.records.ledger import CLEANUP_EPOCH, FOR_A_PERSON, Bucket, Record
from rescind_fence.rules import outstanding as rules
from rescind_fence.rules import undo
from rescind_fence.store.store import Store
from rescind_fence.transactions import IntentKeys, each, index, queries, together

_SETBACKS = 50
_OPERATIONS = 20
_READ = 200
_DOUBTFUL = (*FOR_A_PERSON, Bucket.AMBIGUOUS)


async def read(
    store: Store, keys: IntentKeys, epoch: int, tally: Mapping[Bucket, int], landed: Iterable[Record]
) -> Outstanding:
    """`epoch` is the intent's. What was admitted under it and is in flight is no cause for concern."""
    root = scopes.ROOT
    spans = [
        *(index.at(bucket, root) for bucket in _DOUBTFUL),
        index.at(Bucket.IN_FLIGHT, root, before=epoch),
        index.at(Bucket.NOT_FOUND, root),
    ]
    query = together(
        operations.indexed(keys, spans, _READ),
        index.count_as_of(keys.index, Bucket.IN_FLIGHT, root, epoch),
        queries.count(keys.index, ownership.under(ownership.WAITING, ownership.UNDO, 0, 0)),
        runs.tally(keys, root, CLEANUP_EPOCH),
    )
    rows, in_flight, pending_undos, by_state = await store.read(keys.partition, query)
    # One that was retried across epochs is also listed under the states that it used to have.
    found = {stored.record.key: stored.record.deciding for _, stored in rows}
    still_open = [
        ledger.entry(key, attempt)
        for key, attempt in found.items()
        if ledger.bucket(attempt) in (*_DOUBTFUL, Bucket.NOT_FOUND)
        or (attempt.state is State.IN_FLIGHT and attempt.filed_at < epoch)
    ]
    setbacks = await _setbacks(store, keys, landed)
    return Outstanding(
        setbacks=tuple(setbacks[:_SETBACKS]),
        more_setbacks=len(setbacks) > _SETBACKS,
        unsettled=in_flight + sum(tally[bucket] for bucket in _DOUBTFUL),
        needs_person=sum(tally[bucket] for bucket in FOR_A_PERSON),
        not_found=tally[Bucket.NOT_FOUND],
        operations=tuple(still_open[:_OPERATIONS]),
        pending_undos=pending_undos,
        blocked_runs=by_state[runs.RunState.BLOCKED],
        failed=tally[Bucket.FAILED],
    )


async def _setbacks(store: Store, keys: IntentKeys, landed: Iterable[Record]) -> list[Setback]:
    # Undos and clean-ups are filed after every epoch, so these are their attempts that did not commit.
    buckets = (*_DOUBTFUL, Bucket.NOT_FOUND, Bucket.NOT_COMMITTED)
    spans = [index.at(bucket, scopes.ROOT, since=CLEANUP_EPOCH) for bucket in buckets]
    spans.append(index.at("cleanup.failed", scopes.ROOT))
    listing = keys.partition.intents(keys.tenant)
    query = together(
        queries.members(listing, [failed_undos.span(keys.id)], _READ),
        queries.members(keys.index, spans, _READ),
    )
    listed, members = await store.read(keys.partition, query)
    # An undo that the gate refused made no attempt, and release 0.1 did not list those that failed.
    originals = [index.name_in(entry) for entry in listed] + [r.key for r in landed if r.to_be_undone]
    names = dict.fromkeys([*map(undo.key_for, originals), *(index.split(member)[3] for member in members)])
    if not names:
        return []
    stored = await store.read(keys.partition, each([cleanups.cleanup(keys, name) for name in names]))
    jobs = [job.record for job in stored if job]
    about = [
        together(
            operations.operation(keys, job.key), operations.operation(keys, job.authority.mandate.undoes)
        )
        for job in jobs
    ]
    found = (
        rules.setback(job, tried.record if tried else None, original.record if original else None)
        for job, (tried, original) in zip(jobs, await store.read(keys.partition, each(about)), strict=True)
    )
    return sorted(filter(None, found), key=lambda setback: not setback.undo)
