"""Beginning an erasure, and saying how far it has got. The reconciler does the rest, with `erasing`."""

import asyncio
import itertools
import logging
import time
from functools import partial

from rescind_fence import timestamps
from rescind_fence.actions import current_state, failed_undos, intent_needs, successors
from rescind_fence.actions.registry import serves
from rescind_fence.errors import NotFound, Unavailable
from rescind_fence.model.erasure import Erase, Erasure, GetErasure
from rescind_fence.model.turns import successor
from rescind_fence.records import erasure as records
from rescind_fence.records import intents
from rescind_fence.rules import erasure as rules
from rescind_fence.store.store import Store
from rescind_fence.transactions import IntentKeys, Plan, RequestContext, together, tombstones

log = logging.getLogger("rescind.erasure")

# How long a request waits for the erasure to be done, and how often it looks.
_WAIT_SECONDS, _POLL_SECONDS = 1.5, 0.03


@serves(Erase)
async def erase(store: Store, ctx: RequestContext, request: Erase) -> Erasure:
    """Its `journal_until` is when the content left Redis. The journal adds the time that it keeps pages."""
    with tombstones.checking(None):
        found = await _conversation(store, store.intent(ctx.tenant, request.intent))
        # A resend must leave alone the messages that have come since its first copy.
        own = [n for n, (_, erased) in enumerate(found, 1) if erased and erased.request == ctx.request]
        chain = [keys for keys, _ in found[: max(own, default=None)]]
        # Only the last can be refused, and then nothing must have been erased.
        for keys in reversed(chain):
            load, decide = partial(_snapshot, store, keys, request), partial(_decide, keys, ctx, request)
            if await store.transact(keys.partition, load, decide, ctx, essential=False):
                log.info("%r of %r is erasing intent %r", ctx.actor, ctx.tenant, keys.id)
        give_up = time.monotonic() + _WAIT_SECONDS
        while True:
            if (progress := await _progress(store, chain)).done or time.monotonic() > give_up:
                return progress
            await asyncio.sleep(_POLL_SECONDS)


@serves(GetErasure)
async def get(store: Store, ctx: RequestContext, request: GetErasure) -> Erasure:
    with tombstones.checking(None):
        found = await _conversation(store, store.intent(ctx.tenant, request.intent))
        if not (chain := [keys for keys, _ in itertools.takewhile(lambda link: link[1], found)]):
            raise NotFound(f"no intent {request.intent!r} has been erased")
        return await _progress(store, chain)


async def entry(store: Store, keys: IntentKeys) -> records.Entry:
    stored = await store.read(keys.partition, records.tombstone(keys))
    if stored is None or stored.record.erased is None:
        raise Unavailable("Redis has lost the erasure; ask for it again", result_unknown=True)
    return records.Entry(keys.tenant, keys.id, stored.record)


async def _snapshot(store: Store, keys: IntentKeys, request: Erase) -> rules.ErasureSnapshot:
    found = await current_state.read(store, keys, rules.snapshot(keys))
    if found.tombstone or request.despite_failures:
        return found._replace(failed_cleanups=0)
    while not await failed_undos.catch_up(store, keys.partition, keys.tenant):
        pass
    return found._replace(failed_undos=len(await intent_needs.undos_that_failed(store, keys)))


def _decide(
    keys: IntentKeys, ctx: RequestContext, request: Erase, found: rules.ErasureSnapshot, now: int
) -> Plan[bool]:
    erased = tombstones.Erased(timestamps.to_date(now), ctx.actor, request.reason, request=ctx.request)
    txn = rules.erase(keys, ctx, erased, found, now)
    return Plan(txn is not None, txn)


async def _conversation(store: Store, keys: IntentKeys) -> list[tuple[IntentKeys, tombstones.Erased | None]]:
    """The intent, and those in which its conversation went on after it was archived or erased."""
    chain: list[tuple[IntentKeys, tombstones.Erased | None]] = []
    while True:
        gone, epoch = await store.read(keys.partition, together(records.tombstone(keys), intents.epoch(keys)))
        if gone or epoch or not chain:
            chain.append((keys, gone.record.erased if gone else None))
        if not (gone and await successors.goes_on(store, keys, gone.record)):
            return chain
        keys = store.intent(keys.tenant, successor(keys.id))


async def _progress(store: Store, chain: list[IntentKeys]) -> Erasure:
    found = [(await entry(store, keys)).tombstone for keys in chain]
    each = [tombstone.erased for tombstone in found if tombstone.erased]
    times = [erased.finished_at for erased in each if erased.finished_at]
    finished = max(times) if len(times) == len(each) else None
    files = tuple(t.file for t, erased in zip(found, each, strict=True) if t.file and not erased.in_archive)
    last, later = max(each, key=lambda erased: erased.at), tuple(keys.id for keys in chain[1:])
    done = finished is not None and not files
    return Erasure(chain[0].id, last.at, last.actor, last.reason, done, finished, files, later)
