"""One heartbeat sent by the standby thread, while the event loop is blocked.

The runs belong to that loop, which may wake at any moment, so only their thread-safe parts are used here.
"""

import asyncio
import math
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Protocol

from rescind._cancellation.token import Lease, Token
from rescind._connection.calls import Caller
from rescind_fence import limits
from rescind_fence.errors import NotFound, RescindError, Unavailable
from rescind_fence.model.intents import Revocation
from rescind_fence.model.runs import (
    NO_REVOCATIONS,
    Channel,
    GetRun,
    Heartbeat,
    RunName,
    RunNews,
    TellRuns,
    Watch,
)

HEARTBEAT_BATCH = 250
# A stop window is reported again if it ends sooner than was said, by more than this.
_SOONER_SECONDS = 0.1


class Watched(Protocol):
    """What the heartbeat needs of a `RunState`."""

    intent: str
    name: RunName
    token: Token
    lease: Lease | None
    # It has heard of every revocation up to this epoch.
    heard_through: int

    def hear(self, revocation: Revocation, via: Channel) -> None: ...
    def hear_from_thread(self, revocation: Revocation) -> None: ...
    def news_from_thread(self) -> RunNews | None: ...
    def stop(self, cause: Revocation | None, via: Channel) -> None: ...


class Renewal:
    def __init__(self, session: str, lease_seconds: float, interval: float) -> None:
        self._session, self._lease_seconds, self._interval = session, lease_seconds, interval
        self._loop = asyncio.get_running_loop()
        # When each lease's latest renewal was sent, for runs whose opening the loop has yet to hear of.
        self.renewed_at: dict[str, float] = {}
        self._opening: dict[RunName, str] = {}
        # When each run's stop window was said to end.
        self._told: dict[RunName, float] = {}

    async def beat(self, caller: Caller, runs: Sequence[Watched], leaving: Sequence[Watched]) -> None:
        recent = time.monotonic() - self._lease_seconds
        self.renewed_at = {id: at for id, at in self.renewed_at.items() if at > recent}
        await asyncio.gather(self._renew_open(caller, runs, leaving), self._renew_opening(caller, runs))
        await self._report_stops(caller, [run for run in (*runs, *leaving) if run.lease])

    async def _renew_open(self, caller: Caller, runs: Sequence[Watched], leaving: Sequence[Watched]) -> None:
        listening = set(runs)
        held = [(run, lease) for run in (*runs, *leaving) if (lease := run.lease) and not lease.expired]
        epochs: dict[tuple[str, str], int] = {}
        for run, lease in held:
            heard = run.heard_through if run in listening else NO_REVOCATIONS
            epochs[run.intent, lease.id] = min(heard, epochs.get((run.intent, lease.id), heard))
        watches = [Watch(intent, lease, epoch) for (intent, lease), epoch in epochs.items()]
        missed, lost = await self._send(caller, watches, {lease for _, lease in held})
        for run, lease in held:
            # Revocations first: they say more than a lost lease does.
            for revocation in missed.get(run.intent, ()) if run in listening else ():
                run.hear_from_thread(revocation)
            if lease.id in lost and run in listening:
                run.token._fire_from_thread(None, Channel.HEARTBEAT)
        for lease in {lease for _, lease in held if lease.id in lost}:
            lease.end()
            self._loop.call_soon_threadsafe(lease.lose, Channel.HEARTBEAT)

    async def _renew_opening(self, caller: Caller, runs: Sequence[Watched]) -> None:
        """The answer that names such a run's lease is waiting for the loop, so the store is asked again."""
        names = [run.name for run in runs if run.lease is None]
        self._opening = {name: self._opening[name] for name in names if name in self._opening}

        async def look_up(name: RunName) -> None:
            with suppress(NotFound, Unavailable):
                issued = await caller.call(GetRun(name.intent, name.run), resend_after=self._interval)
                self._opening[name] = issued.lease

        await asyncio.gather(*(look_up(name) for name in names if name not in self._opening))
        watches = {lease: Watch(name.intent, lease, NO_REVOCATIONS) for name, lease in self._opening.items()}
        await self._send(caller, list(watches.values()), set())

    async def _send(
        self, caller: Caller, watches: list[Watch], leases: set[Lease]
    ) -> tuple[dict[str, list[Revocation]], set[str]]:
        """Gives each intent's missed revocations, and the ids of leases that are lost."""
        missed: dict[str, list[Revocation]] = {}
        lost: set[str] = set()

        async def send(some: list[Watch]) -> None:
            asked_at, request = time.monotonic(), Heartbeat(self._session, self._lease_seconds, some)
            with suppress(Unavailable):
                reply = await caller.call(request, resend_after=self._interval)
                for intent, revocation in reply.missed:
                    missed.setdefault(intent, []).append(revocation)
                lost.update(reply.lost_leases)
                renewed = {watch.lease for watch in some}.difference(reply.lost_leases, reply.unheard)
                self.renewed_at.update(dict.fromkeys(renewed, asked_at))
                for lease in leases:
                    if lease.id in renewed:
                        lease.renew(asked_at + self._lease_seconds)

        await asyncio.gather(
            *(send(watches[at : at + HEARTBEAT_BATCH]) for at in range(0, len(watches), HEARTBEAT_BATCH))
        )
        return missed, lost

    async def _report_stops(self, caller: Caller, runs: Sequence[Watched]) -> None:
        """Without this, a loop that never wakes would hold its stopped tasks for good."""
        self._told = {run.name: self._told[run.name] for run in runs if run.name in self._told}
        due: dict[RunName, RunNews] = {}
        ends: dict[RunName, float] = {}
        for run in runs:
            if news := run.news_from_thread():
                ends[run.name] = 0 if news.window_seconds is None else time.monotonic() + news.window_seconds
                if ends[run.name] < self._told.get(run.name, math.inf) - _SOONER_SECONDS:
                    due[run.name] = news

        async def tell(batch: list[RunNews]) -> None:
            """What is not delivered is still due at the next heartbeat."""
            try:
                await caller.call(TellRuns(batch))
            except RescindError as error:
                if len(batch) > 1 and not isinstance(error, Unavailable):
                    # One run's trouble must not cost the others their reports.
                    await asyncio.gather(*(tell([news]) for news in batch))
            else:
                self._told.update((news.name, ends[news.name]) for news in batch)

        waiting, next_heartbeat = list(due.values()), time.monotonic() + self._interval
        for at in range(0, len(waiting), limits.BATCH):
            await tell(waiting[at : at + limits.BATCH])
            if time.monotonic() > next_heartbeat:
                break
