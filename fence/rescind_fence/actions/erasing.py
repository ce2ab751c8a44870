"""Takes an erased intent's content out of Redis, in bounded steps that can all be done again."""

import asyncio
from collections import defaultdict
from collections.abc import Awaitable, Callable, Sequence
from typing import NamedTuple, TypeVar
from urllib.parse import unquote

from msgspec.structs import replace

from rescind_fence import scopes
from rescind_fence.actions import retention
from rescind_fence.model.intents import Change
from rescind_fence.model.tokens import Principal
from rescind_fence.records import answers, checkpoints, history, intents, recovery, redaction
from rescind_fence.records import erasure as records
from rescind_fence.requests import Role
from rescind_fence.rules import erasure as rules
from rescind_fence.rules import intents as intent_rules
from rescind_fence.rules import retention as retention_rules
from rescind_fence.rules.intent_edit import Edit
from rescind_fence.store import scanning
from rescind_fence.store.script import When
from rescind_fence.store.store import Store
from rescind_fence.transactions import (
    IntentKeys,
    PartitionKeys,
    Query,
    RequestContext,
    Txn,
    codec,
    each,
    one,
    queries,
    system,
    together,
)
from rescind_fence.transactions.steps import (
    Acknowledge,
    Append,
    Clear,
    Delete,
    Drop,
    Equals,
    Keep,
    Length,
    Lifetime,
    Move,
    Put,
    Sized,
    Slice,
    Write,
)
from rescind_fence.transactions.tombstones import Erased

T = TypeVar("T")

_EVENTS, _RECORDS = 128, 32
# The keys of an intent that are redacted, or that hold names alone. Any other is deleted.
_STAY = ("state", "runs", "operations", "values", "index", "history", "line")


class Eraser(NamedTuple):
    store: Store
    # It is called for each step, with or without writes, and says whether the guards held.
    commit: Callable[[PartitionKeys, Txn], Awaitable[bool]]
    when: When = "verified"

    async def read(self, partition: PartitionKeys, query: Query[T]) -> T:
        return await self.store.read(partition, query, self.when)


async def own_records(eraser: Eraser, keys: IntentKeys) -> None:
    """Whatever is written to the intent meanwhile is redacted as it is written."""
    while any(batch := await eraser.read(keys.partition, retention.leftovers(keys))):
        await eraser.commit(keys.partition, retention_rules.clear_away(keys, batch))
    last = retention_rules.clear_away(keys, batch)
    last.write(Clear(keys.index, checkpoints.MAILBOXES))
    await eraser.commit(keys.partition, last)
    async with scanning.scanner(eraser.store.router.topology, keys.partition) as scanner:
        for key in redaction.hashes(keys):
            async for names in scanner.fields(key):
                while not await eraser.commit(keys.partition, await _fields(eraser, keys, key, names)):
                    pass
    while not await _copy_history(eraser, keys):
        pass


async def _fields(eraser: Eraser, keys: IntentKeys, key: str, names: list[str]) -> Txn:
    found = await eraser.read(keys.partition, each([queries.text(key, name) for name in names]))
    txn = Txn(redacted=True)
    for name, stored in zip(names, found, strict=True):
        if stored is not None and (left := redaction.field(key, name, stored)) != stored:
            txn.require(Equals(key, name, stored))
            txn.write(Drop(key, name) if left is None else Put(key, name, left))
    return txn


async def _copy_history(eraser: Eraser, keys: IntentKeys) -> bool:
    """One step. A list cannot be changed in place, so a copy replaces it. Says whether that has been done."""
    draft = records.draft_history(keys)
    copied = await eraser.read(keys.partition, one(Length(draft), int))
    rows: list[str] = await eraser.read(keys.partition, one(Slice(keys.history, copied, _EVENTS), list))
    txn = Txn([Sized(draft, copied)], [Append(draft, redaction.event(row)) for row in rows], redacted=True)
    if last := len(rows) < _EVENTS:
        txn.require(Sized(keys.history, copied + len(rows)))
        # The skips are journalled with the copy, since a replay across a gap may have changed Redis's.
        skips = await eraser.read(keys.partition, history.readable_skips(keys))
        txn.write(Delete(keys.history), Move(draft, keys.history))
        txn.write(*history.save_skips(keys, skips) if skips else ())
    return await eraser.commit(keys.partition, txn) and last


class Copies(NamedTuple):
    """Tells which of the keys outside intents' own records may repeat erased content."""

    # Given a tenant and an id.
    is_erased: Callable[[str, str], Awaitable[bool]]
    # The intent whose runs' tool calls are forgotten; with None, those of every run are.
    runs_of: IntentKeys | None = None
    # Release 0.1 kept a cancel's answer with no sign of its intent but the trace id.
    trace_id: str = ""


async def sweep(eraser: Eraser, partitions: Sequence[PartitionKeys], pattern: str, copies: Copies) -> None:
    """Look through the keys that match, since no index lists them: one would cost each stop a write."""
    topology = eraser.store.router.topology
    for node in await scanning.one_on_each_node(topology, partitions):
        async with scanning.scanner(topology, node) as scanner:
            async for found in scanner.keys(pattern):
                await eraser.commit(node, Txn())
                by_partition = defaultdict(list)
                for key in filter(_may_repeat, found):
                    by_partition[eraser.store.partitions[int(key.split(":")[1][1:-1])]].append(key)
                for partition, some in by_partition.items():
                    for start in range(0, len(some), _RECORDS):
                        steps = (_forget(eraser, partition, key, copies) for key in some[start:][:_RECORDS])
                        writes = [write for write in await asyncio.gather(*steps) if write]
                        await eraser.commit(partition, Txn(writes=writes))


def _may_repeat(key: str) -> bool:
    _, _, kind, *names = key.split(":")
    if kind == "intent":
        return names[2] not in _STAY
    return kind in ("answer", "idempotency", "early-stop", "calls")


async def _forget(eraser: Eraser, partition: PartitionKeys, key: str, copies: Copies) -> Write | None:
    _, _, kind, tenant, name, *_ = map(unquote, key.split(":"))
    if kind == "calls":
        if (keys := copies.runs_of) is None:
            return Delete(key)
        run = (
            await eraser.read(partition, queries.text(keys.runs, name))
            if keys.partition is partition
            else None
        )
        return Delete(key) if run else None
    if kind == "intent":
        return Delete(key) if await copies.is_erased(tenant, name) else None
    stored, lifetime = await eraser.read(partition, together(queries.text(key), one(Lifetime(key), int)))
    if stored is None or lifetime <= 0:
        return None
    if kind == "early-stop":
        if not await copies.is_erased(tenant, name):
            return None
        # The message that it stops may still be on its way.
        return Keep(key, left, lifetime) if (left := redaction.early_stop(stored)) else Delete(key)
    about = answers.intents_of_answer(stored) if kind == "answer" else answers.intents_of_binding(stored)
    traced = not about and copies.trace_id and f'"trace_id":"{copies.trace_id}"' in stored
    # The key stays, or a resend of its request would be taken for a new one.
    erased = traced or any([await copies.is_erased(tenant, id) for id in about])
    return Keep(key, codec.ERASED_ANSWER, lifetime) if erased else None


async def sweep_outbox(eraser: Eraser, partition: PartitionKeys, copies: Copies) -> None:
    async with scanning.scanner(eraser.store.router.topology, partition) as scanner:
        async for found in scanner.topics(partition.outbox):
            # That of a group's stop is just the tenant.
            topics = {topic for _, topic in found if "\0" in topic}
            erased = {topic for topic in topics if await copies.is_erased(*topic.split("\0", 1))}
            writes = [Acknowledge(partition.outbox, id) for id, topic in found if topic in erased]
            await eraser.commit(partition, Txn(writes=writes, unlogged=True))


async def again(eraser: Eraser, entry: records.Entry, *, doubted: bool) -> bool:
    """Repeat an erasure in a partition that is being restored, and say whether Redis lacked any of it.

    With `doubted`, Redis may have the end of the erasure and not the rest.
    """
    store, known = eraser.store, entry.tombstone.erased
    keys = store.intent(entry.tenant, entry.intent)
    assert known is not None
    stored = await eraser.read(keys.partition, records.tombstone(keys))
    if stored and stored.record.erased:
        if stored.record.erased.finished_at and not doubted:
            return False
    else:
        erased = Erased(known.at, known.actor, known.reason, request=known.request)
        if stored:
            txn = rules.of_archived(keys, stored, erased, store.now())
        elif not await eraser.read(keys.partition, intents.head(keys)):
            txn = rules.of_lost(keys, entry.tombstone, erased, store.now())
        else:
            admin = Principal("", keys.tenant, known.actor, Role.ADMIN)
            ctx = RequestContext(admin, "", 0, system(keys.tenant).trace_id)
            txn = rules.of_kept(keys, ctx, erased, await _ended(eraser, keys), store.now())
        await eraser.commit(keys.partition, txn)
    await eraser.commit(keys.partition, Txn(writes=[Delete(records.draft_history(keys))]))
    await own_records(eraser, keys)
    return True


async def _ended(eraser: Eraser, keys: IntentKeys) -> rules.ErasureSnapshot:
    """It had ended, so if a loss has taken its ending, it is cancelled, with a receipt that is in doubt."""
    found = await eraser.read(keys.partition, rules.snapshot(keys))
    if found.ending:
        return found
    # What the cancel writes goes to the journal.
    head, path = found.state.head, list(map(redaction.record, found.state.fences))
    state = replace(found.state, head=head and redaction.record(head), fences=path)
    edit = Edit(keys, system(keys.tenant), Change(keys.id, scopes.ROOT), state, eraser.store.now())
    txn = intent_rules.cancel(edit, leave_fence=False).txn or Txn()
    txn.write(recovery.set_doubt(keys, 0))
    await eraser.commit(keys.partition, txn)
    return await eraser.read(keys.partition, rules.snapshot(keys))
