"""Beginning an erasure, and saying how far it has got. The reconciler does the rest, with `erasing`."""

import asyncio
import logging
import time
from functools import partial

from rescind_fence import timestamps
from rescind_fence.actions import current_state
from rescind_fence.actions.registry import serves
from rescind_fence.errors import Unavailable
from rescind_fence.model.erasure import Erase, Erasure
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
        chain = await _conversation(store, store.intent(ctx.tenant, request.intent))
        # Only the last can be refused, and then nothing must have been erased.
        for keys in reversed(chain):
            decide = partial(_decide, keys, ctx, request)
            if await current_state.transact(store, keys, rules.snapshot(keys), decide, ctx, essential=False):
                log.info("%r of %r is erasing intent %r", ctx.actor, ctx.tenant, keys.id)
        give_up = time.monotonic() + _WAIT_SECONDS
        while True:
            if (found := await _progress(store, chain)).done or time.monotonic() > give_up:
                return found
            await asyncio.sleep(_POLL_SECONDS)


async def entry(store: Store, keys: IntentKeys) -> records.Entry:
    stored = await store.read(keys.partition, records.tombstone(keys))
    if stored is None or stored.record.erased is None:
        raise Unavailable("Redis has lost the erasure; ask for it again", result_unknown=True)
    return records.Entry(keys.tenant, keys.id, stored.record)


def _decide(
    keys: IntentKeys, ctx: RequestContext, request: Erase, found: rules.ErasureSnapshot, now: int
) -> Plan[bool]:
    erased = tombstones.Erased(timestamps.to_date(now), ctx.actor, request.reason)
    txn = rules.erase(keys, ctx, erased, found, now)
    return Plan(txn is not None, txn)


async def _conversation(store: Store, keys: IntentKeys) -> list[IntentKeys]:
    """The intent, and those in which its conversation went on after it was archived or erased."""
    chain: list[IntentKeys] = []
    while True:
        gone, epoch = await store.read(keys.partition, together(records.tombstone(keys), intents.epoch(keys)))
        if gone or epoch or not chain:
            chain.append(keys)
        if not (gone and gone.record.cause.idle):
            return chain
        keys = store.intent(keys.tenant, successor(keys.id))


async def _progress(store: Store, chain: list[IntentKeys]) -> Erasure:
    found = [(await entry(store, keys)).tombstone for keys in chain]
    each = [tombstone.erased for tombstone in found if tombstone.erased]
    times = [erased.finished_at for erased in each if erased.finished_at]
    finished = max(times) if len(times) == len(each) else None
    files = tuple(t.file for t, erased in zip(found, each, strict=True) if t.file and not erased.in_archive)
    first, later = each[0], tuple(keys.id for keys in chain[1:])
    done = finished is not None and not files
    return Erasure(chain[0].id, first.at, first.actor, first.reason, done, finished, files, later)
