"""Chooses which operations to check next, within each target's limits and fairly between tenants.

One replica at a time holds a target's lease. That makes a limit hold across replicas without a write for each
check.
"""

import asyncio
import random
import secrets
import time
from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable, Container
from dataclasses import dataclass

from rescind_fence.store.store import Store
from rescind_fence.transactions import PartitionKeys, Txn, keys
from rescind_fence.transactions.jobs import BAND, Lane
from rescind_fence.transactions.steps import Due, Equals, Keep, Retime
from rescind_reconciler import claims
from rescind_reconciler.checks.throttle import Candidate, Throttle, share_out
from rescind_reconciler.pacing import Pacing

# Looks into an operation, and says whether its target gave an answer; None if it was not asked.
Check = Callable[[claims.Claim], Awaitable[bool | None]]
Owner = tuple[str, str]

_LANES_LISTED = 512
_LANES_A_ROUND = 64
# How often a lease is renewed, and how soon to ask again for one that another replica has.
_RENEW_AFTER = 500


@dataclass
class _TargetLease:
    throttle: Throttle
    renewed_at: int


class CheckScheduler:
    def __init__(self, store: Store, check: Check, pacing: Pacing, claim_for: int) -> None:
        self._store, self._check, self._pacing = store, check, pacing
        self.keys = {partition.lanes for partition in store.partitions}
        # Outlasts any look that was begun under it, so a successor cannot overlap with a dead replica's.
        self._lease_lifetime = claim_for + _RENEW_AFTER
        self._id = secrets.token_hex(12)
        self._leases: dict[Owner, _TargetLease] = {}
        self._refused_at: dict[Owner, int] = {}
        self._busy: Counter[str] = Counter()
        self._lane_of: dict[str, Lane] = {}

    async def choose(self, room: int, written: Container[str]) -> list[claims.Claim]:
        lanes = await self._lanes()
        await self._give_up_idle({lane.owner for lane in lanes})
        worth_reading = [lane for lane in lanes if self._may_have_room(lane)]
        random.shuffle(worth_reading)
        worth_reading = sorted(worth_reading, key=lambda lane: self._busy[lane.tenant])[:_LANES_A_ROUND]
        found = await asyncio.gather(
            *(self._due(lane, p, room) for lane in worth_reading for p in lanes[lane])
        )
        waiting = [pair for pairs in found for pair in pairs]

        owners = list({lane.owner for lane, _ in waiting})
        held = await asyncio.gather(*map(self._take_lease, owners))
        throttles = {
            owner: self._leases[owner].throttle for owner, ours in zip(owners, held, strict=True) if ours
        }
        candidates = [
            Candidate(claim.turn(self._pacing.ageing), lane, position)
            for position, (lane, claim) in enumerate(waiting)
            if lane.owner in throttles
        ]
        chosen = [
            waiting[position] for position in share_out(candidates, throttles, self._busy, room, _now())
        ]
        self._lane_of = {claim.queue: lane for lane, claim in chosen}
        return [claim for _, claim in chosen]

    def start(self, claim: claims.Claim) -> claims.Work:
        lane = self._lane_of[claim.queue]
        throttle = self._leases[lane.owner].throttle
        throttle.start(lane.effect)
        self._busy[lane.tenant] += 1

        async def work() -> None:
            answered = None
            try:
                answered = await self._check(claim)
            finally:
                throttle.end(lane.effect, answered, _now())
                self._busy -= Counter([lane.tenant])

        return work

    async def _lanes(self) -> dict[Lane, list[PartitionKeys]]:
        partitions = self._store.partitions
        found = await asyncio.gather(
            *(claims.listed(self._store, p, Due(p.lanes, BAND, _LANES_LISTED)) for p in partitions)
        )
        lanes = defaultdict(list)
        for partition, listed in zip(partitions, found, strict=True):
            for member, _ in listed:
                lanes[Lane.parse(member)].append(partition)
        return lanes

    def _may_have_room(self, lane: Lane) -> bool:
        if lease := self._leases.get(lane.owner):
            return lease.throttle.room_for(lane.effect, _now()) > 0
        return lane.owner not in self._refused_at

    async def _due(self, lane: Lane, partition: PartitionKeys, room: int) -> list[tuple[Lane, claims.Claim]]:
        queue, most = lane.queue(partition), min(room, self._pacing.limit_of(lane.target).at_once)
        if not (found := await claims.due(self._store, partition, queue, most)):
            await self._store.commit(
                partition, Txn(writes=[Retime(partition.lanes, lane.member, queue, BAND)], unlogged=True)
            )
        return [(lane, claim) for claim in found]

    async def _take_lease(self, owner: Owner) -> bool:
        lease, asked_at = self._leases.get(owner), _now()
        if lease and asked_at - lease.renewed_at < _RENEW_AFTER:
            return True
        if not (
            await self._set_lease(owner, self._id, self._lease_lifetime)
            or await self._set_lease(owner, None, self._lease_lifetime)
        ):
            self._leases.pop(owner, None)
            self._refused_at[owner] = asked_at
            return False
        self._leases[owner] = _TargetLease(
            lease.throttle if lease else Throttle(self._pacing.limit_of(owner[1])), asked_at
        )
        return True

    async def _give_up_idle(self, wanted: set[Owner]) -> None:
        now = _now()
        self._refused_at = {owner: at for owner, at in self._refused_at.items() if now - at < _RENEW_AFTER}
        idle = [o for o, lease in self._leases.items() if o not in wanted and lease.throttle.idle(now)]
        for owner in idle:
            del self._leases[owner]
        await asyncio.gather(*(self._set_lease(owner, self._id, 1) for owner in idle))

    async def _set_lease(self, owner: Owner, held_by: str | None, lifetime: int) -> bool:
        key = keys.target_lease(*owner)
        return await self._store.commit(
            self._store.home,
            Txn([Equals(key, None, held_by)], [Keep(key, self._id, lifetime)], unlogged=True),
        )


def _now() -> int:
    return int(time.monotonic() * 1000)
