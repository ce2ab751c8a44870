"""Archiving intents that ended long enough ago. Any number of replicas may do so at once."""

import asyncio
import contextlib
import logging
import random
from pathlib import Path
from typing import NamedTuple

from rescind_fence import timestamps
from rescind_fence.actions import retention as actions
from rescind_fence.errors import Archived, Unavailable
from rescind_fence.requests import Priority
from rescind_fence.rules import retention as rules
from rescind_fence.store.fair_queue import queue_as
from rescind_fence.store.store import Store
from rescind_fence.transactions import IntentKeys, PartitionKeys, tombstones
from rescind_reconciler.claims import Claim
from rescind_reconciler.jobs import archive, erasure
from rescind_reconciler.pacing import Pacing

log = logging.getLogger("rescind.retention")

# So that whoever resolves or undoes something in an old intent can still see how that went.
_QUIET = 3_600_000
_SHORTEST_REST, _LONGEST_REST = 200, 600_000


class Retention(NamedTuple):
    # Milliseconds since the ending.
    after: int
    # None keeps no copy.
    folder: Path | None


async def retain(store: Store, retention: Retention) -> None:
    """Runs until cancelled."""
    async with asyncio.TaskGroup() as loops:
        if retention.folder:
            loops.create_task(erasure.ArchiveEraser(store, retention.folder).run())
        await _archive_old_intents(store, retention)


async def _archive_old_intents(store: Store, retention: Retention) -> None:
    queue_as(Priority.BACKGROUND, "")
    while True:
        # In an order of its own, so that replicas seldom export the same intent.
        for partition in random.sample(store.partitions, len(store.partitions)):
            try:
                await _look_through(store, partition, retention)
            except Unavailable:
                pass
            except Exception:
                log.exception("partition %d could not be looked through for old intents", partition.number)
        await asyncio.sleep(max(_SHORTEST_REST, min(retention.after // 10, _LONGEST_REST)) / 1000)


async def retire(store: Store, keys: IntentKeys, retention: Retention) -> bool:
    """Archive one intent and remove it, if it is old enough and settled. Says whether this call did."""
    now, file = store.now(), ""
    # Raised if another replica gets there first.
    with contextlib.suppress(Archived):
        with tombstones.checking(keys):
            quiet_since = now - min(retention.after, _QUIET)
            if (verdict := await actions.judge(store, keys, now - retention.after, quiet_since)) is None:
                return False
            if retention.folder:
                file = archive.file_for(keys.tenant, keys.id, verdict.sequence)
                await archive.write(retention.folder / file, actions.exported(store, keys, verdict))
        marker = tombstones.Marker(timestamps.to_date(store.now()), file)
        if await store.commit(keys.partition, rules.archive_intent(keys, verdict, marker)):
            log.info("in the tenant %r, %s", keys.tenant, marker.describe(keys.id))
            return True
        if retention.folder and await actions.outdated(store, keys, verdict, file):
            await asyncio.to_thread((retention.folder / file).unlink, missing_ok=True)
        elif retention.folder:
            # Another replica has archived it, and it may have been erased before this copy was written.
            await erasure.erase_files(store, retention.folder, keys, [retention.folder / file])
    return False


async def remove(store: Store, pacing: Pacing, claim: Claim) -> int | None:
    """A job, so that it is finished even if retention has been turned off since."""
    more = await actions.clear_away(store, store.intent(claim.job.tenant, claim.job.owner))
    return store.now() if more else None


async def _look_through(store: Store, partition: PartitionKeys, retention: Retention) -> None:
    unwritten, why = 0, ""
    async for keys in actions.ended(store, partition, store.now() - retention.after):
        try:
            await retire(store, keys, retention)
        except Unavailable:
            raise
        except OSError as error:
            unwritten, why = unwritten + 1, str(error)
        except Exception:
            log.exception(
                "intent %r of the tenant %r could not be archived, and is kept", keys.id, keys.tenant
            )
    if unwritten:
        log.error("the archive could not be written, so %d old intents are kept: %s", unwritten, why)
