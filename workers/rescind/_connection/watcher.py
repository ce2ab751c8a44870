"""Delivers stops to this process's runs, and renews their leases.

A stop arrives at once as a NATS event, or with the next heartbeat if the event was lost. Either way it goes
to `RunState.hear`, which fires the run's token. A heartbeat does no work for an idle run; see `LeaseWatch`.
"""

import asyncio
import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import TypeVar

from nats.aio.msg import Msg
from opentelemetry.trace import SpanKind

from rescind._cancellation.token import Lease
from rescind._connection.calls import Caller, new_id
from rescind._connection.lease_watch import LeaseWatch
from rescind._connection.renewal import HEARTBEAT_BATCH, Renewal, Watched
from rescind._connection.standby import Standby
from rescind._shared.discovery import Profile
from rescind_fence import subjects, tracing, wire
from rescind_fence.errors import RescindError, Unavailable
from rescind_fence.model.groups import GroupNotice
from rescind_fence.model.history import Notice
from rescind_fence.model.intents import Revocation
from rescind_fence.model.runs import Authority, Channel, Heartbeat, Watch
from rescind_fence.model.tokens import Hello

T = TypeVar("T")

log = logging.getLogger("rescind")

# With no runs there is no heartbeat, but the store's clock must still be heard now and then.
_IDLE_SECONDS = 30


class Watcher:
    def __init__(self, caller: Caller, profile: Profile, tenant: str, lease: float) -> None:
        self.session = new_id()
        self._caller, self._tenant = caller, tenant
        self._interval = min(1.0, lease / 5)
        # An outage may begin just before a heartbeat is due and end just after one has failed.
        self.lease_seconds = lease + 3 * self._interval
        self._runs: dict[str, set[Watched]] = {}
        # Runs that no heartbeat has seen with a lease yet; and the others, by their lease.
        self._new: set[Watched] = set()
        self._held: dict[Lease, LeaseWatch] = {}
        self._leaving: set[Watched] = set()
        self._leases: dict[str, Lease] = {}
        self._renewal = Renewal(self.session, self.lease_seconds, self._interval)
        self._standby = Standby(
            profile,
            caller.loop_clock,
            self._interval,
            lambda: bool(self._runs or self._leaving),
            self._beat_from_thread,
        )

    async def start(self) -> None:
        await self._caller.bus.listen(subjects.group_events(self._tenant), self._group_event, inline=True)

    async def add(self, run: Watched) -> None:
        """Call before the run is opened, so that no event can fall between the two."""
        self._standby.start()
        others = self._runs.setdefault(run.intent, set())
        others.add(run)
        self._new.add(run)
        if len(others) == 1:
            await self._caller.bus.listen(
                subjects.events(self._tenant, run.intent), partial(self._event, run.intent), inline=True
            )

    async def remove(self, run: Watched) -> None:
        self._new.discard(run)
        if run.lease in self._held:
            self._held[run.lease].remove(run)
        others = self._runs.get(run.intent, set())
        others.discard(run)
        if not others and self._runs.pop(run.intent, None) is not None:
            await self._caller.bus.ignore(subjects.events(self._tenant, run.intent))

    @contextmanager
    def leaving(self, run: Watched) -> Iterator[None]:
        """Keep a run's lease alive while its end is reported, or finished work could be run again."""
        self._leaving.add(run)
        try:
            yield
        finally:
            self._leaving.discard(run)

    async def confirm(self, authority: Authority, asked_at: float) -> float:
        """After a block during a run's opening: a recent time at which its lease was known to be renewed."""
        id = authority.lease
        request = Heartbeat(self.session, self.lease_seconds, [Watch(authority.intent, id, authority.epoch)])
        with suppress(Unavailable):
            while True:
                asked_at, now = max(asked_at, self._renewal.renewed_at.get(id, asked_at)), time.monotonic()
                if now - asked_at < self.lease_seconds / 2:
                    break
                stalled = self._caller.loop_clock.stalled
                reply = await self._caller.call(request, resend_after=self._interval)
                if id in (*reply.lost_leases, *reply.unheard):
                    break
                asked_at = now
                if self._caller.loop_clock.stalled == stalled:
                    break
        return asked_at

    def lease(self, id: str, asked_at: float) -> Lease:
        """The local side of a lease that the store renewed no earlier than `asked_at`."""
        until = asked_at + self.lease_seconds
        lease = self._leases.get(id)
        if lease is None or lease.expired:
            lease = self._leases[id] = Lease(id, until, self._lost)
        lease.renew(until)
        return lease

    async def run(self) -> None:
        last_heard, last_error = time.monotonic(), ""
        try:
            while True:
                started, more = time.monotonic(), False
                try:
                    if held := self._to_renew():
                        more, last_heard = await self._beat_all(held), started
                    elif started - last_heard > _IDLE_SECONDS:
                        last_heard = started
                        await self._caller.call(Hello())
                    last_error = ""
                except RescindError as error:
                    if last_error != (last_error := str(error)):
                        log.log(
                            logging.INFO if isinstance(error, Unavailable) else logging.WARNING, "%s", error
                        )
                await asyncio.sleep(0 if more else started + self._interval - time.monotonic())
        finally:
            self._standby.close()
            for lease in list(self._leases.values()):
                lease.lose(Channel.LOCAL)

    def _to_renew(self) -> list[LeaseWatch]:
        for run in list(self._new):
            if lease := run.lease:
                self._new.remove(run)
                if lease not in self._held:
                    self._held[lease] = LeaseWatch(lease)
                self._held[lease].add(run)
        self._held = {lease: held for lease, held in self._held.items() if held.runs and not lease.expired}
        return list(self._held.values())

    async def _beat_all(self, held: list[LeaseWatch]) -> bool:
        """Renew the leases and move their cursors, and then list the intents that are still due.

        In that order, since a list that was read before its cursor could miss a stop.
        """
        # A list that is sent every time is spread out, so that a large one does not arrive as a burst.
        spread = self._interval / 2 if any(each.listing for each in held) else 0
        more = await self._send([self._renewing(some) for some in _batches(held)], 0)
        due = [watch for each in held if each.heard for watch in each.watches()]
        lists = [Heartbeat(self.session, self.lease_seconds, some, renews=False) for some in _batches(due)]
        return await self._send(lists, spread) or more

    def _renewing(self, held: list[LeaseWatch]) -> Heartbeat:
        request = Heartbeat(self.session, self.lease_seconds, [])
        for each in held:
            each.add_to(request, HEARTBEAT_BATCH // len(held))
        return request

    async def _send(self, requests: list[Heartbeat], spread: float) -> bool:
        """Waits for all, even if one fails: a late answer must not be taken for one to the next heartbeat."""
        beats = (self._beat(request, n * spread / len(requests)) for n, request in enumerate(requests))
        results = await asyncio.gather(*beats, return_exceptions=True)
        for result in results:
            if isinstance(result, BaseException):
                raise result
        return any(results)

    async def _beat(self, request: Heartbeat, delay: float) -> bool:
        await asyncio.sleep(delay)
        asked_at = time.monotonic()
        leases = [self._leases[id] for id in {watch.lease for watch in request.watches} if id in self._leases]
        reply = await self._caller.call(request, resend_after=self._interval)
        # Revocations first: they say more than a lost lease does.
        for intent, revocation in reply.missed:
            self._notify(intent, revocation, Channel.HEARTBEAT)
        for lease in leases:
            if lease.id in reply.lost_leases:
                lease.lose(Channel.HEARTBEAT)
            elif lease.id not in reply.unheard:
                if request.renews:
                    lease.renew(asked_at + self.lease_seconds)
                if held := self._held.get(lease):
                    held.answered(request, reply)
        return reply.more

    async def _beat_from_thread(self, caller: Caller) -> None:
        # Each copy is made in one step, so the loop may change the original meanwhile.
        runs = [run for others in self._runs.copy().values() for run in others.copy()]
        await self._renewal.beat(caller, runs, list(self._leaving.copy()))

    async def _event(self, intent: str, message: Msg) -> None:
        notice = wire.decode("event", message.data, Notice)
        if revocation := Revocation.of(notice.event):
            self._notify_soon([intent], revocation, notice.traceparent)

    async def _group_event(self, message: Msg) -> None:
        notice = wire.decode("event", message.data, GroupNotice)
        self._notify_soon(list(self._runs), notice.stop, notice.traceparent)

    def _notify_soon(self, intents: list[str], revocation: Revocation, traceparent: str) -> None:
        def notify() -> None:
            with tracing.continuing(f"process {subjects.EVENTS}", traceparent, SpanKind.CONSUMER):
                for intent in intents:
                    self._notify(intent, revocation, Channel.EVENT)

        # Outside any task: anyio formats the task that cancels a scope, which costs more than the cancel.
        asyncio.get_running_loop().call_soon(notify)

    def _notify(self, intent: str, revocation: Revocation, via: Channel) -> None:
        for run in self._runs.get(intent, ()):
            run.hear(revocation, via)

    def _lost(self, lease: Lease, via: Channel) -> None:
        if self._leases.get(lease.id) is lease:
            del self._leases[lease.id]
        for runs in self._runs.values():
            for run in runs:
                if run.lease is lease:
                    run.stop(None, via)


def _batches(items: list[T]) -> list[list[T]]:
    return [items[at : at + HEARTBEAT_BATCH] for at in range(0, len(items), HEARTBEAT_BATCH)]
