"""Compares a partition with the journal, restores what it lacks, and starts its next generation.

All of it happens while the partition is unverified, so nothing else writes to it. Each step can be
interrupted, and done again by another replica.
"""

import asyncio
import logging
import secrets
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from contextlib import aclosing, suppress
from functools import partial
from typing import TypeVar

from rescind_controlplane.journal import pages
from rescind_controlplane.journal.erasures import ErasureList
from rescind_controlplane.journal.lease import Lease
from rescind_controlplane.journal.register import UNKNOWN, Register
from rescind_controlplane.journal.stream import Page, Stream, Tip
from rescind_fence import measures, scopes
from rescind_fence.actions import erasing
from rescind_fence.errors import RescindError, Unavailable
from rescind_fence.model.recovery import Ruling
from rescind_fence.records import erasure, fences, history, intents, redaction
from rescind_fence.records import recovery as records
from rescind_fence.records.recovery import Continuity
from rescind_fence.rules import recovery as rules
from rescind_fence.rules.renumbering import Renumbering
from rescind_fence.store.connection import REPLACED
from rescind_fence.store.store import Store
from rescind_fence.transactions import IntentKeys, PartitionKeys, index, positions, system
from rescind_fence.transactions.jobs import Job
from rescind_fence.transactions.pointers import Origin
from rescind_fence.transactions.steps import Delete, Equals, Keep, Logged, Members, Ranked, Span, Write
from rescind_fence.transactions.txn import Query, Txn, build, each, one, together

T = TypeVar("T")

log = logging.getLogger("rescind.journal")

_LOCKED_FOR = 3000
_BATCH = 128
# A replaced primary may claim a partition back once its successor has not been reached for so many seconds.
_ABANDONED = 10.0
_REMEMBERED = 3


class Takeover:
    """A new primary claims a partition in the register, and waits until no lease on an old one is left."""

    def __init__(self, lease: Lease, partition: int) -> None:
        self._lease, self._partition = lease, partition

    def replaced(self, state: Continuity) -> bool:
        """Whether this primary was replaced.

        It was not if its data was last verified on its successor, as when a Cluster's slot moves back.
        """
        entry = self._lease.register.of(self._partition)
        return state.identity in entry.replaced and state.verified_on != entry.primary

    def abandoned(self) -> bool:
        return self._lease.unreached_for(self._partition) > _ABANDONED

    async def run(self, state: Continuity, *, unused: bool) -> rules.ReplicaReports:
        """A partition that is `unused` cannot have had a lease under a register that was lost."""
        lease = self._lease
        await lease.renew(partial(self._claim, state))
        claimed_at = lease.register.revision
        self._require_claim(state)
        await lease.request_renewals()
        while not all(lease.expired(id) or (unused and id == UNKNOWN) for id in self._silent(claimed_at)):
            await lease.refresh()
        await lease.renew(partial(self._confirm, state))
        self._require_claim(state)
        entry, members = lease.register.of(self._partition), lease.register.members.values()
        silent = any(id != UNKNOWN for id in self._silent(claimed_at))
        reports = rules.ReplicaReports(
            entry.position, entry.stamped, entry.stop, silent, any(m.left for m in members)
        )
        await lease.request_renewals()
        return reports

    def _silent(self, claimed_at: int) -> list[str]:
        members = self._lease.register.members.items()
        return [id for id, member in members if member.renewed < claimed_at and not member.left]

    def _require_claim(self, state: Continuity) -> None:
        if self._lease.primary(self._partition) != state.identity:
            raise Unavailable(REPLACED)

    def _claim(self, state: Continuity, found: Register) -> None:
        entry = found.of(self._partition)
        if entry.primary != state.identity and (self.abandoned() or not self.replaced(state)):
            earlier = (id for id in (entry.primary, *entry.replaced) if id not in ("", state.identity))
            entry.primary, entry.replaced, entry.alone = state.identity, tuple(earlier)[:_REMEMBERED], False
            entry.reached = found.revision

    def _confirm(self, state: Continuity, found: Register) -> None:
        entry = found.of(self._partition)
        entry.alone |= entry.primary == state.identity


class Restoration:
    def __init__(
        self, store: Store, stream: Stream, lease: Lease, partition: PartitionKeys, *, trusting: bool
    ) -> None:
        self._lease, self._erasures = lease, ErasureList(store, stream.bus)
        self._store, self._stream, self._partition, self._trusting = store, stream, partition, trusting
        self._lock, self._id = partition.key("restoring"), secrets.token_hex(12)
        self._held, self._extend = Equals(self._lock, None, self._id), Keep(self._lock, self._id, _LOCKED_FOR)
        self._position = 0

    async def run(self) -> None:
        """Returns with the partition verified, or waiting for an admin, or in another replica's hands."""
        partition = self._partition
        take = Txn([Equals(self._lock, None, None)], [self._extend], unlogged=True)
        takeover = Takeover(self._lease, partition.number)
        state = await self._read(records.continuity(partition))
        if takeover.replaced(state) and not takeover.abandoned():
            raise Unavailable(REPLACED)
        # Without the journal there is no point in taking the lock.
        tip = await self._stream.tip(partition.number)
        if not await self._store.commit(partition, take, when="unverified"):
            return None
        holding = asyncio.create_task(self._hold())
        try:
            state = await self._read(records.continuity(partition))
            self._position = state.position
            # Taking over would displace a primary that can be opened, in favour of one that cannot.
            if takeover.replaced(state) and not (state.ruling or await self._journal_continues(state)):
                return await self._close(state, records.GAP)
            reports = await takeover.run(state, unused=not (tip.position or state.position))
            state = await self._note_reports(reports)
            await self._restore(state, await self._stream.tip(partition.number), reports)
        finally:
            holding.cancel()
            release = Txn([self._held], [Delete(self._lock)], unlogged=True)
            await self._store.commit(partition, release, when="either")

    async def _hold(self) -> None:
        """Keep renewing the lock, which would otherwise expire during a search of a long journal."""
        renew = Txn([self._held], [self._extend], unlogged=True)
        while True:
            await asyncio.sleep(_LOCKED_FOR / 4000)
            with suppress(RescindError):
                await self._store.commit(self._partition, renew, when="unverified")

    async def _note_reports(self, reports: rules.ReplicaReports) -> Continuity:
        partition = self._partition
        state = await self._read(records.continuity(partition))
        if reports.position > max(state.position, state.witness):
            witness = records.note(partition, witness=reports.position)
            await self._write(Txn(records.still(partition, witness=state.witness), witness, unlogged=True))
        return state

    async def _close(self, state: Continuity, why: str) -> None:
        """Close the partition. A ruling that did not suffice is cleared; a newer one is kept."""
        closed = records.note(self._partition, closed=why, ruling="")
        await self._write(Txn(records.still(self._partition, ruling=state.ruling), closed, unlogged=True))

    async def _restore(self, state: Continuity, tip: Tip, reports: rules.ReplicaReports) -> None:
        partition = self._partition
        if state.ruling != Ruling.ACCEPT_LOSS and await self._diverged(state, tip):
            return await self._close(state, records.DIVERGED)
        if tip.position <= state.position:
            tip = await self._copy_to_journal(tip, state)
        elif not await self._replay(state, tip, across_gaps=state.ruling == Ruling.ACCEPT_LOSS):
            return await self._close(state, records.GAP)
        restored, stamp = await self._read(
            together(records.continuity(partition), records.last_stamp(partition))
        )
        intact = rules.as_it_was(reports, state, stamp)
        if (reports.silent or reports.absent) and not (intact or self._trusting or restored.ruling):
            # A reason from before stays, unless the replay has just dealt with it.
            stays = restored.needs_admin and restored.closed not in (records.GAP, records.DIVERGED)
            return await self._close(restored, restored.closed if stays else records.UNHEARD)
        if restored.position != tip.position:
            raise Unavailable("the journal moved while it was being read")
        accounted = records.ending(partition, positions.generation(restored.witness), "accounted")
        # A silent replica may have gone on admitting for as long as its lease lasted.
        unseen = reports.silent and (bool(stamp.replicas) or not intact)
        renewal = rules.renew(
            partition, restored, await self._read(accounted), reports, unseen=unseen, trusting=self._trusting
        )

        # In the journal first. That shuts out the old primary, should it still be writing.
        start = positions.start(renewal.generation)
        tip = await self._stream.append(partition.number, tip, tip.position, start, [(start, renewal.writes)])
        marks = records.note(partition, journalled=start, page=tip.seq, finding="")
        used_up = records.note(partition, ruling="") if restored.ruling else []
        reset = Delete(partition.log), records.forget_replicas(partition)
        await self._advance(start, [*renewal.writes, *reset, *marks, *used_up])

        # A ruling that has come meanwhile needs another pass, which a verified partition would not get.
        opening = Txn(records.still(partition, witness=restored.witness, ruling=""), unlogged=True)
        if renewal.loss:
            log.warning(
                "partition %d had lost data; the journal has restored what it could", partition.number
            )
            await self._revoke_leases()
            await self._skip_lost(renewal.generation * positions.STRIDE, everything=renewal.loss == "all")
            opening.measure(measures.RESTORED.of())
        await self._erase_again(
            lost=bool(renewal.loss), short=restored.finding == "short", doubted=renewal.loss == "all"
        )
        if renewal.loss:
            await self._write(Txn(writes=records.note(partition, loss="")))
        opening.write(*records.note(partition, primary=state.actual, verified_on=state.identity, witness=""))
        await self._write(opening)
        return await self._lease.presence.stamp(partition)

    async def _journal_continues(self, state: Continuity) -> bool:
        async with aclosing(self._pages_after(state, state.position)) as found:
            page = await anext(found, None)
        return page is None or _follows(page, state.position)

    async def _diverged(self, state: Continuity, tip: Tip) -> bool:
        """Behind a proxy, a promoted replica can take a round of writes before its promotion is noticed."""
        if min(tip.position, state.position) <= state.journalled:
            return False
        async with aclosing(self._pages_after(state, state.journalled)) as found:
            async for page in found:
                if page.after >= state.position:
                    break
                theirs = dict(page.entries)
                logged = Logged(self._partition.log, page.after, len(theirs) or 1, 2**24)
                ours = pages.as_read(await self._read(one(logged, list)))
                if any(theirs.get(position, writes) != writes for position, writes in ours):
                    return True
        return False

    async def _replay(self, state: Continuity, tip: Tip, *, across_gaps: bool) -> bool:
        """Apply the journal's pages to Redis. Returns False at a gap, unless `across_gaps`."""
        partition, latest = self._partition, positions.generation(max(tip.position, state.witness))
        # A replay that was interrupted may have crossed a gap already.
        numbers = Renumbering(partition, latest, after_gap=across_gaps)
        async with aclosing(self._pages_after(state, state.position)) as found:
            async for page in found:
                renewal = positions.generation(page.after) != positions.generation(page.last)
                if not _follows(page, self._position):
                    if not across_gaps:
                        return False
                    numbers.cross_gap()
                missing = [
                    ((position, number), write)
                    for position, writes in page.entries
                    if position > self._position
                    for number, write in enumerate(writes, 1)
                ]
                if affected := numbers.affected(missing):
                    missing = numbers.rewrite(missing, await self._read(each(affected)), self._store.now())
                # Noted with the page, so that a replica that takes over from here still knows of it.
                loss = [] if renewal else records.note(partition, finding="behind")
                marks = records.note(partition, journalled=page.last, page=page.seq)
                origins, writes = [origin for origin, _ in missing], [write for _, write in missing]
                await self._advance(page.last, [*writes, *loss, *marks], origins)
        return True

    async def _pages_after(self, state: Continuity, position: int) -> AsyncGenerator[Page, None]:
        number = self._partition.number
        # The sequence that Redis remembers is useless if the stream has been recreated since.
        async with aclosing(self._stream.pages(number, state.page or 1)) as found:
            first = await anext(found, None)
            seq = state.page if first and state.page and first.last <= position else 1
        async with aclosing(self._stream.pages(number, seq)) as found:
            async for page in found:
                if page.last > position:
                    position = page.last
                    yield page

    async def _copy_to_journal(self, tip: Tip, state: Continuity) -> Tip:
        """Redis is level with the journal or ahead of it, so append what the journal lacks."""
        partition = self._partition
        if tip.position < state.journalled:
            # Noted first, since catching the journal up hides it.
            await self._write(Txn(writes=records.note(partition, finding="short"), unlogged=True))
        while tip.position < self._position:
            entries = await self._read(one(Logged(partition.log, tip.position, _BATCH, 512 * 1024), list))
            after, last = (entries[0][0] - 1, entries[-1][0]) if entries else (self._position,) * 2
            tip = await self._stream.append(partition.number, tip, after, last, entries)
            await self._write(Txn(unlogged=True))
        return tip

    async def _revoke_leases(self) -> None:
        partition, start = self._partition, 0
        while members := await self._read(one(Ranked(partition.jobs, start, 8 * _BATCH), list)):
            leases = (job for job in map(Job.parse, members) if job.kind == "lease")
            keys = (partition.lease(job.tenant, job.owner, job.name.partition(".")[0]) for job in leases)
            # Logged, so that the guard on the position notices if Redis goes back over it.
            await self._write(Txn(writes=[Delete(key) for key in keys]))
            start += len(members)

    async def _skip_lost(self, floor: int, *, everything: bool) -> None:
        partition = self._partition
        erased = {(entry.tenant, entry.intent) async for entry in self._erasures.entries(partition.number)}
        async for tenants in self._members(partition.tenants, Span("-", "+")):
            for tenant in tenants:
                async for entries in self._members(partition.intents(tenant), intents.LISTED):
                    batch = [self._store.intent(tenant, index.name_in(entry)) for entry in entries]
                    txn, ctx, now = Txn(), system(tenant), self._store.now()
                    states = await self._read(each(list(map(_survivor, batch))))
                    for keys, found in zip(batch, states, strict=True):
                        # The head is written again, and must not take erased content back into the journal.
                        bare = found.head and (tenant, keys.id) in erased
                        left = found._replace(head=redaction.record(found.head)) if bare else found
                        txn.include(rules.skip_past_loss(keys, ctx, left, floor, everything, now))
                    await self._write(txn)

    async def _erase_again(self, *, lost: bool, short: bool, doubted: bool) -> None:
        """A backup may be older than an erasure, and a replay brings back expired answers and the outbox."""
        partition, erasures, lacked = self._partition, self._erasures, False

        async def commit(_: PartitionKeys, txn: Txn) -> bool:
            if txn.writes:
                await self._write(txn)
            return True

        if not await erasures.count():
            return
        latest = await erasures.latest(partition.number)
        if latest and not (lost or short):
            stored = await self._read(erasure.tombstone(self._store.intent(latest.tenant, latest.intent)))
            short = not (stored and stored.record.erased)
        eraser = erasing.Eraser(self._store, commit, "either")
        if lost or short:
            async for entry in erasures.entries(partition.number):
                lacked |= await erasing.again(eraser, entry, doubted=doubted)
        if lost or lacked:
            copies = erasing.Copies(erasures.has)
            await erasing.sweep(eraser, [partition], partition.key("*"), copies)
            await erasing.sweep_outbox(eraser, partition, copies)

    async def _members(self, key: str, span: Span) -> AsyncIterator[list[str]]:
        while found := await self._read(one(Members(key, [span], _BATCH), list)):
            yield found
            span = Span(f"({found[-1]}", span.high)

    async def _read(self, query: Query[T]) -> T:
        return await self._store.read(self._partition, query, "either")

    async def _advance(self, position: int, writes: Sequence[Write], origins: Sequence[Origin] = ()) -> None:
        txn = Txn(writes=[*writes, *records.note(self._partition, position=position)], unlogged=True)
        txn.origins = origins
        await self._write(txn)
        self._position = position

    async def _write(self, txn: Txn) -> None:
        """The position is guarded as well as the lock, since Redis may go back again meanwhile."""
        txn.require(self._held, *records.still(self._partition, position=self._position))
        txn.write(self._extend)
        if not await self._store.commit(self._partition, txn, when="unverified"):
            raise Unavailable("the partition changed while it was being restored")
        self._position += not txn.unlogged


def _follows(page: Page, position: int) -> bool:
    renewal = positions.generation(page.after) != positions.generation(page.last)
    return page.after == position if renewal else page.after <= position


def _survivor(keys: IntentKeys) -> Query[rules.RecoveredIntent]:
    reads = fences.along(keys, scopes.ROOT), records.doubt(keys), history.length(keys), history.skips(keys)
    return build(rules.RecoveredIntent, intents.head(keys), *reads)
