"""Finishing erasures: in Redis as a job, and in the archive by each replica that has a folder."""

import asyncio
import contextlib
import logging
from collections import defaultdict
from pathlib import Path
from urllib.parse import quote

from rescind_fence import timestamps
from rescind_fence.actions import erasing
from rescind_fence.errors import Invalid, Unavailable
from rescind_fence.records import erasure as records
from rescind_fence.records import recovery
from rescind_fence.requests import Priority
from rescind_fence.store.fair_queue import queue_as
from rescind_fence.store.store import Store
from rescind_fence.transactions import IntentKeys, PartitionKeys, Txn, positions, together
from rescind_fence.transactions.jobs import BAND
from rescind_reconciler.claims import Claim, until_tick
from rescind_reconciler.jobs import archive
from rescind_reconciler.pacing import Pacing

log = logging.getLogger("rescind.erasure")

# In milliseconds: how long a claim lasts once it is renewed, and how often the archive is looked after.
_CLAIM, _POLL = 10_000, 1000
_BATCH = 1000


async def finish(store: Store, pacing: Pacing, claim: Claim) -> int | None:
    """It keeps its claim for as long as it works. Whoever takes over passes quickly over what is done."""
    keys = store.intent(claim.job.tenant, claim.job.owner)
    partition, renew_at = keys.partition, 0

    async def commit(where: PartitionKeys, txn: Txn) -> bool:
        nonlocal claim, renew_at
        if (now := store.now()) >= renew_at:
            if not await store.commit(partition, claim.again(now + _CLAIM)):
                raise Unavailable("another replica has taken the erasure over")
            claim, renew_at = (
                claim._replace(score=claim.score // BAND * BAND + now + _CLAIM),
                now + _CLAIM // 4,
            )
        return not txn.writes or await store.commit(where, txn)

    async def is_erased(tenant: str, id: str) -> bool:
        return (tenant, id) == (keys.tenant, keys.id)

    stored = await store.read(partition, records.tombstone(keys))
    if not (stored and stored.record.erased) or stored.record.erased.finished_at:
        return None
    began, cause = await store.read_all(recovery.continuity), stored.record.cause
    eraser = erasing.Eraser(store, commit)
    copies = erasing.Copies(is_erased, keys, cause.trace_id if cause.group is None else "")
    await erasing.own_records(eraser, keys)
    await erasing.sweep(eraser, store.partitions, _of_tenant(keys), copies)
    await erasing.sweep_outbox(eraser, partition, copies)
    # Redis's own log has the content until the journal does.
    while not _journalled(began, await store.read_all(recovery.continuity)):
        await commit(partition, Txn())
        await asyncio.sleep(0.05)
    while stored := await store.read(partition, records.tombstone(keys)):
        txn = records.note(keys, stored, finished_at=timestamps.to_date(store.now()))
        txn.write(claim.job.finish(claim.queue))
        txn.require(recovery.in_generation(partition, began[partition.number].position))
        if await commit(partition, txn):
            break
    return None


def _of_tenant(keys: IntentKeys) -> str:
    """A pattern for its keys in every partition. A name is quoted, so none of it is a wildcard."""
    return f"rescind:*:{quote(keys.tenant, safe='')}:*"


def _journalled(began: list[recovery.Continuity], now: list[recovery.Continuity]) -> bool:
    pairs = list(zip(began, now, strict=True))
    if any(positions.generation(old.position) != positions.generation(new.position) for old, new in pairs):
        raise Unavailable("Redis changed its primary during an erasure, which may have missed something")
    return all(new.journalled >= old.position for old, new in pairs)


class ArchiveEraser:
    """Erases files in this replica's folder, which may be its own. It goes through every erasure at start."""

    def __init__(self, store: Store, folder: Path) -> None:
        self._store, self._folder = store, folder
        # By partition: its generation, and how much of its list has been dealt with.
        self._reached: dict[PartitionKeys, tuple[int, int]] = {}
        # Those whose files nobody has found. One may yet be put back in the folder.
        self._missing: dict[str, tuple[str, str]] = {}

    async def run(self) -> None:
        queue_as(Priority.BACKGROUND, "")
        complaint = ""
        while True:
            try:
                for partition in self._store.partitions:
                    with contextlib.suppress(Unavailable):
                        await self._catch_up(partition)
                with contextlib.suppress(Unavailable):
                    await self._erase_those_put_back()
                complaint = ""
            except Exception as error:
                if complaint != (complaint := str(error)):
                    log.exception("erasures could not be applied to the archive")
            await asyncio.sleep(until_tick(_POLL))

    async def _catch_up(self, partition: PartitionKeys) -> None:
        while True:
            generation, start = self._reached.get(partition, (0, 0))
            query = together(recovery.continuity(partition), records.listed(partition, start, _BATCH))
            state, batch = await self._store.read(partition, query)
            if generation != positions.generation(state.position):
                # A restored list may be in another order.
                self._reached[partition] = positions.generation(state.position), 0
                continue
            await self._erase(batch)
            self._reached[partition] = generation, start + len(batch)
            if len(batch) < _BATCH:
                return

    async def _erase_those_put_back(self) -> None:
        files = await asyncio.to_thread(lambda: [f for f in self._missing if (self._folder / f).exists()])
        await self._erase([self._missing[file] for file in files])
        for file in files:
            del self._missing[file]

    async def _erase(self, batch: list[tuple[str, str]]) -> None:
        by_tenant = defaultdict(list)
        for tenant, id in batch:
            by_tenant[tenant].append(id)
        for tenant, ids in by_tenant.items():
            files = await asyncio.to_thread(archive.files_of, self._folder, tenant, ids)
            for id in ids:
                keys = self._store.intent(tenant, id)
                if left := await erase_files(self._store, self._folder, keys, files[id]):
                    self._missing[left] = tenant, id


async def erase_files(store: Store, folder: Path, keys: IntentKeys, paths: list[Path]) -> str:
    """Returns the name of the intent's file if that is not in this folder, and nobody has erased it."""
    stored = await store.read(keys.partition, records.tombstone(keys))
    if not (stored and (erased := stored.record.erased)):
        return ""
    file, found = stored.record.file, False
    for path in paths:
        try:
            found |= await asyncio.to_thread(archive.erase, path, erased) and path == folder / file
        except (OSError, Invalid) as error:
            log.error("%s holds erased content, and could not be rewritten: %s", path, error)
    if erased.in_archive:
        return ""
    while (
        found
        and stored
        and not await store.commit(keys.partition, records.note(keys, stored, in_archive=True))
    ):
        stored = await store.read(keys.partition, records.tombstone(keys))
    return "" if folder / file in paths else file
