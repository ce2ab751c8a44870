"""A replica's admission lease, which keeps two primaries from being at work on one partition.

A replica renews its lease by writing to the register, and so learns of any `takeover` that came before.
"""

import asyncio
import contextlib
import logging
import random
import secrets
import time
from collections.abc import Awaitable, Callable, Mapping
from functools import partial

from rescind._shared.nats_connection import NatsConnection
from rescind_controlplane.journal import register
from rescind_controlplane.journal.jetstream import WriteConflict
from rescind_controlplane.journal.presence import Presence
from rescind_controlplane.journal.register import UNKNOWN, Member, Register
from rescind_fence import subjects
from rescind_fence.errors import RescindError, Unavailable
from rescind_fence.store.store import Store
from rescind_fence.waits import until_set

log = logging.getLogger("rescind.journal")

# Others wait this long for a lease to run out. Its holder stops a tenth sooner, since clocks differ in rate.
SECONDS = 4.0
_HELD = 0.9 * SECONDS
_RENEW, _RETRY = 1.2, 0.05

Edit = Callable[[Register], object]
# By partition, the latest stop that the replica has answered without the journal.
Unjournalled = Callable[[], Awaitable[Mapping[int, tuple[int, str]]]]

# Unlike the monotonic clock, this one goes on while the machine is suspended.
_now = partial(time.clock_gettime, getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC))


class Lease:
    def __init__(self, store: Store, bus: NatsConnection, unjournalled: Unjournalled) -> None:
        self._store, self._known, self._bus, self._unjournalled = store, store.router.known, bus, unjournalled
        self._id = secrets.token_hex(8)
        self.presence = Presence(store, self._id, SECONDS, _now, self.holds)
        # The register as last read or written, and its message (None if someone may have written since).
        self.register = Register()
        self._message: tuple[int, bytes] | None = None
        # When the lease ends, and since when it has had no gap.
        self._until = self._since = self._looked = 0.0
        # When this replica first saw each member's latest renewal, and each primary last reported reachable.
        self._renewals: dict[str, tuple[int, float]] = {}
        self._reached: dict[int, tuple[int, float]] = {}
        self._edits: dict[object, Edit] = {}
        self._lock, self._wake = asyncio.Lock(), asyncio.Event()
        # Set, and replaced, after each attempt to renew.
        self._tried = asyncio.Event()
        self._left = False
        # Why the last renewal failed, if it did.
        self.problem = "it has not been tried yet"

    async def run(self) -> None:
        async def on_renewal_request(_: object) -> None:
            self._wake.set()

        await self._bus.listen(subjects.ROLL_CALL, on_renewal_request)
        async with asyncio.TaskGroup() as loops:
            loops.create_task(self.presence.run(self._wake.set))
            while True:
                self._wake.clear()
                before = self.problem
                try:
                    await self.renew()
                    await until_set(self._wake, _RENEW)
                except RescindError as error:
                    if self.problem != before and self._bus.connected and not self._left:
                        log.warning("the admission lease was not renewed: %s", error)
                    await asyncio.sleep(2 * _RETRY)

    @property
    def fresh(self) -> bool:
        return _now() < self._until

    @property
    def renewing(self) -> bool:
        """Whether renewals are succeeding, so that this replica's copy of the register is current."""
        return self.fresh and self._bus.connected and not self.problem

    @property
    def taking_over(self) -> bool:
        """Whether a new primary is waiting for the leases on an old one to expire."""
        entries = self.register.partitions.items()
        return self.renewing and any(
            not e.alone and e.primary == self._known.primary.get(n) for n, e in entries
        )

    @property
    def is_replaced(self) -> bool:
        """Whether every partition was last answered by a primary that another has replaced."""
        known = self._known
        return all(primary in known.replaced.get(number, ()) for number, primary in known.primary.items())

    def holds(self, partition: int) -> bool:
        """Whether the primary that last answered for the partition is the only one that can be at work."""
        entry = self.register.of(partition)
        return self.fresh and entry.alone and entry.primary == self._known.primary.get(partition)

    async def wait_until_held(self, partition: int, seconds: float) -> bool:
        """Wait until `holds` is true. Give up early if NATS is disconnected or a renewal fails."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while not self.holds(partition) and self._bus.connected:
                    await self._tried.wait()
                    if self.problem:
                        break
        return self.holds(partition)

    def primary(self, partition: int) -> str:
        """The primary that has claimed the partition, or an empty string."""
        return self.register.of(partition).primary

    async def adopt(self, partition: int, primary: str) -> None:
        """Record the primary of an open partition that a new register does not know yet."""

        def adopt(found: Register) -> None:
            if not (entry := found.of(partition)).primary:
                entry.primary, entry.alone = primary, True

        await self.renew(adopt)
        await self.request_renewals()

    async def request_renewals(self) -> None:
        await self._bus.publish(subjects.ROLL_CALL, b"")

    async def refresh(self) -> None:
        """Read the register without writing: frequent writes would keep a slower replica from renewing."""
        await asyncio.sleep(_RETRY - _now() % _RETRY)
        async with self._lock:
            if _now() - self._looked > _RETRY / 2:
                found = register.parse((await register.read(self._bus))[1])
                self._looked = _now()
                if found.revision > self.register.revision:
                    self._observe(found)

    def expired(self, id: str) -> bool:
        """Whether a member's lease has expired. After an outage of NATS, it gets a full term to come back."""
        return _now() > max(self._renewals[id][1], self._since) + SECONDS

    def unreached_for(self, partition: int) -> float:
        """Seconds for which no replica has said that it reaches the partition's primary."""
        if not (self.renewing and partition in self._reached):
            return 0
        return _now() - max(self._reached[partition][1], self._since)

    async def leave(self) -> None:
        """Give up the lease, so that no takeover waits for this replica or doubts what it had reported."""

        def leave(found: Register) -> None:
            others = any(id not in (self._id, UNKNOWN) for id in found.members)
            found.members[self._id].left = True
            if others:
                del found.members[self._id]

        self._left = True
        with contextlib.suppress(RescindError, TimeoutError):
            async with asyncio.timeout(2):
                await self.presence.leave()
                await self.renew(leave, last=True)

    async def renew(self, edit: Edit = lambda _: None, *, last: bool = False) -> None:
        """Renew the lease, and apply `edit` to the register. Edits that wait together share one write."""
        self._edits[mark := object()] = edit
        try:
            async with self._lock:
                while mark in self._edits:
                    if self._left and not last:
                        raise Unavailable("this replica is shutting down")
                    try:
                        await self._write()
                    except WriteConflict:
                        self._message = None
                        await asyncio.sleep(random.uniform(0, 0.002))
                    except RescindError as error:
                        self.problem, self._message = str(error), None
                        raise
        finally:
            self._edits.pop(mark, None)
            tried, self._tried = self._tried, asyncio.Event()
            tried.set()

    async def _write(self) -> None:
        began, stops = _now(), await self._unjournalled()
        seq, message = self._message or await register.read(self._bus)
        # Before saying what this replica has seen, so that it sees no more of a replaced primary.
        self._observe(register.parse(message))
        changed, edits = register.parse(message), dict(self._edits)
        changed.revision += 1
        self._report(changed, stops)
        for edit in edits.values():
            edit(changed)
        self._message = await register.write(self._bus, seq, changed)
        self._observe(changed)
        self.problem = ""
        self._since = self._since if self.fresh else _now()
        self._until = 0 if self._left else began + _HELD
        for mark in edits:
            self._edits.pop(mark, None)

    def _observe(self, found: Register) -> None:
        self.register, now, before = found, _now(), self._renewals
        self._renewals = {
            id: before[id] if id in before and before[id][0] == member.renewed else (member.renewed, now)
            for id, member in found.members.items()
        }
        for number, entry in found.partitions.items():
            self._known.replaced[number] = entry.replaced
            if self._reached.get(number, (None,))[0] != entry.reached:
                self._reached[number] = entry.reached, now

    def _report(self, found: Register, stops: Mapping[int, tuple[int, str]]) -> None:
        presence, covered = self.presence, _now()
        for number in range(len(self._store.partitions)):
            entry, latest = found.of(number), presence.stamps.get(number)
            entry.position = max(entry.position, self._known.seen.get(number, 0))
            entry.stop = max(entry.stop, stops.get(number, entry.stop))
            if presence.reaches(number, entry.primary):
                entry.reached = found.revision
            if latest is None or latest.primary != entry.primary:
                covered = 0
                continue
            # A recent one stands even if it is lower, since Redis's clock may have been set back.
            entry.stamped = latest.stamp if presence.is_recent(latest) else max(entry.stamped, latest.stamp)
            covered = min(covered, latest.began)
        if UNKNOWN in found.members and self.expired(UNKNOWN):
            del found.members[UNKNOWN]
        # Drop a departed member once Redis has been read since it left, as all that it did is in there.
        for id, member in list(found.members.items()):
            if covered > (0 if member.left else max(self._renewals[id][1], presence.last_seen(id)) + SECONDS):
                del found.members[id]
        # Add replicas seen in Redis: one that cannot reach NATS can still acknowledge stops.
        for id in presence.newly_seen():
            found.members.setdefault(id, Member())
        found.members[self._id] = Member(found.revision)
